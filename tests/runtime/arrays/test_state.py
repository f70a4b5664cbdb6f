"""A cache stays on the device, and only its new rows are copied."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_npu
from support import PORT_BYTES, assert_close, counting, normal, on_cpu, on_npu, places

LAYERS, BATCH, POSITIONS, WIDTH = 3, 2, 512, 16
W, X = normal(LAYERS, WIDTH, WIDTH, scale=0.3), normal(BATCH, 1, WIDTH)
STACK = normal(LAYERS, BATCH, POSITIONS, WIDTH)
WHOLE = PORT_BYTES * STACK.size


def attend(x, cache):
    """It has no mask, so a stale row anywhere changes its result."""
    return jax.nn.softmax(jnp.einsum("bqd,bkd->bqk", x, cache)) @ cache


WRITES = {
    "update_slice": lambda cache, rows, at: lax.dynamic_update_slice(cache, rows, (0, at, 0)),
    "at": lambda cache, rows, at: cache.at[:, at].set(rows[:, 0]),
    "three rows": lambda cache, rows, at: lax.dynamic_update_slice(
        cache, jnp.hstack([rows, -rows, rows / 2]), (0, at, 0)
    ),
    "listed rows": lambda cache, rows, at: cache.at[:, (at + jnp.array([0, 7, 2])) % POSITIONS].set(
        jnp.hstack([rows, -rows, rows / 2])
    ),
    "by sequence": lambda cache, rows, at: cache.at[jnp.arange(BATCH), at + 5 * jnp.arange(BATCH)].set(rows[:, 0]),
    "a ring, by sequence": lambda cache, rows, at: cache.at[
        jnp.arange(BATCH)[:, None], (at + jnp.arange(BATCH)[:, None] + jnp.arange(3)) % POSITIONS
    ].set(jnp.hstack([rows, -rows, rows / 2])),
    "split into heads": lambda cache, rows, at: (
        cache.reshape(BATCH, POSITIONS, 2, -1).at[:, at].set(rows.reshape(BATCH, 2, -1)).reshape(cache.shape)
    ),
    "vmap": lambda cache, rows, at: jax.vmap(lambda c, r, p: lax.dynamic_update_slice(c, r, (p, 0)))(
        cache, rows, at + jnp.arange(BATCH)
    ),
    "where": lambda cache, rows, at: jnp.where((jnp.arange(POSITIONS) == at)[:, None], rows, cache),
    "where, by sequence": lambda cache, rows, at: jnp.where(
        (at + jnp.arange(BATCH))[:, None, None] == jnp.arange(POSITIONS)[:, None], rows, cache
    ),
    "one_hot": lambda cache, rows, at: jnp.where(jax.nn.one_hot(at, POSITIONS)[None, :, None], rows, cache),
    "one_hot, by sequence": lambda cache, rows, at: jnp.where(
        jax.nn.one_hot(at + jnp.arange(BATCH), POSITIONS)[..., None] > 0, rows, cache
    ),
}
write_one = WRITES["update_slice"]


def layer(w, x, cache, at, write=write_one):
    q = x @ w
    cache = write(cache, jnp.tanh(q), at)
    return attend(q, cache), cache


def by_layer(w, x, caches, at, write=write_one):
    updated = []
    for index, cache in enumerate(caches):
        x, cache = layer(w[index], x, cache, at, write)
        updated.append(cache)
    return x, updated


def restacked(w, x, stack, at):
    x, caches = by_layer(w, x, stack, at)
    return x, jnp.stack(caches)


def put_back(w, x, stack, at):
    for index in range(LAYERS):
        x, cache = layer(w[index], x, stack[index], at)
        stack = stack.at[index].set(cache)
    return x, stack


def in_the_stack(w, x, stack, at):
    for index in range(LAYERS):
        q = x @ w[index]
        stack = stack.at[index, :, at].set(jnp.tanh(q[:, 0]))
        x = attend(q, stack[index])
    return x, stack


def stacked_twice(w, x, stack, at):
    """The stack's axes are batch, layer, key or value, position and feature."""
    layers = []
    for index in range(LAYERS):
        q = x @ w[index]
        keys, values = (write_one(stack[:, index][:, i], jnp.tanh(q + i), at) for i in range(2))
        x = jax.nn.softmax(jnp.einsum("bqd,bkd->bqk", q, keys)) @ values
        layers.append(jnp.stack([keys, values], 1))
    return x, jnp.stack(layers, 1)


def scanned(w, x, stack, at):
    return lax.scan(lambda x, pair: layer(pair[0], x, pair[1], at), x, (w, stack))


STEPS = {name: (lambda *args, write=write: by_layer(*args, write), list(STACK)) for name, write in WRITES.items()}
STEPS |= {step.__name__: (step, STACK) for step in (restacked, put_back, in_the_stack, scanned)}
STEPS["stacked_twice"] = stacked_twice, normal(BATCH, LAYERS, 2, POSITIONS, WIDTH)


def run(step, cache, positions, donate=(2,)):
    """Compares each call with the CPU backend, and returns the bytes that it copied."""
    function, w, placed, copied = jax.jit(step, donate_argnums=donate), on_npu(W), on_npu(cache), []
    for seed, at in enumerate(positions):
        x = normal(*X.shape, seed=seed)
        with counting() as grown:
            actual, placed = function(w, x, placed, at)
        expected, cache = on_cpu(step, W, x, cache, at)
        assert grown["device_flops"] and not grown["host_fallbacks"]
        assert_close((actual, placed), (expected, cache))
        copied.append(grown["bytes_copied"])
    return copied


@pytest.mark.parametrize("name", STEPS)
def test_only_new_rows_are_copied(name):
    first, *later = run(*STEPS[name], [0, 1, 1, 7, POSITIONS - 1, POSITIONS + 4, -1, 2])
    assert first > WHOLE > 8 * max(later)


def test_a_cache_need_not_be_donated():
    assert max(run(by_layer, list(STACK), range(4), donate=())[1:]) < WHOLE / 8
    assert places(by_layer, *on_npu((W, X, list(STACK), 0)))["caches[0]"] == "resident"


NEAR_MISSES = {
    "layers that change places": lambda x, stack: (x, stack[::-1]),
    "layers that are stacked in another order": lambda x, stack: (x, jnp.stack([stack[1], stack[0], stack[2]])),
    "a layer that goes back to another place": lambda x, stack: (x, stack.at[0].set(stack[1])),
    "a layer that is added to itself": lambda x, stack: (x, stack.at[0].add(stack[0])),
    "a stack with a layer left out": lambda x, stack: (
        x,
        jnp.zeros_like(stack).at[0].set(stack[0]).at[2].set(stack[2]),
    ),
    "a window that slides": lambda x, stack: (x, jnp.concatenate([stack[:, :, 1:], stack[:, :, :1]], 2)),
    "beams that are reordered": lambda x, stack: (x, stack[:, jnp.array([1, 0])]),
    "a row of another shape": lambda x, stack: (
        x,
        stack.reshape(3, POSITIONS, 2, 16).at[:, jnp.argmax(X)].set(9).reshape(stack.shape),
    ),
    "a decay": lambda x, stack: (x, 0.5 * stack),
    "a known row that is cleared": lambda x, stack: (x, stack.at[:, :, :200].set(0)),
    "a row that a dot chooses": lambda x, stack: (
        x,
        lax.dynamic_update_slice(stack, 9 * jnp.ones((3, 2, 9, 16)), (0, 0, (x.sum() * 0).astype(int) + 40, 0)),
    ),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_any_other_change_is_copied_whole(name):
    copied = run(lambda *args: NEAR_MISSES[name](*in_the_stack(*args)), STACK, range(3))
    assert min(copied) > WHOLE


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("a decay", r"multiply at .*test_state.py:\d+ may change or move any of its rows"),
        ("a known row that is cleared", "scatter at .* writes at a fixed place"),
        ("a row that a dot chooses", "writes at a position that a dot or a loop decides"),
    ],
)
def test_explain_says_why_a_cache_is_copied_whole(name, reason):
    def step(w, x, stack, at):
        return NEAR_MISSES[name](*in_the_stack(w, x, stack, at))

    arguments = on_npu((W, X, STACK, 0))
    assert re.search(f"All of stack is copied for each launch: .*{reason}", str(jax_npu.explain(step, *arguments)))
    assert re.search(f"All of a loop's carry .*{reason}", str(jax_npu.explain(with_while(step), *arguments)))


def test_explain_gives_no_reason_for_a_cache_that_is_patched():
    assert "All of" not in str(jax_npu.explain(restacked, *on_npu((W, X, STACK, 0))))


@pytest.mark.parametrize("name", ["update_slice", "by sequence"])
def test_an_int8_cache_takes_one_launch_and_copies_only_new_rows(name):
    def step(w, x, cache, at):
        updated = []
        for index, (levels, scales) in enumerate(zip(*cache, strict=True)):
            q = x @ w[index]
            scale = abs(q).max(-1, keepdims=True) / 127
            levels = WRITES[name](levels, jnp.round(q / scale).astype(np.int8), at)
            scales = WRITES[name](scales, scale, at)
            x = attend(q, levels * scales)
            updated.append((levels, scales))
        return x, tuple(map(jnp.stack, zip(*updated, strict=True)))

    cache = np.int8(STACK * 20), np.full((*STACK.shape[:-1], 1), 1 / 20, np.float32)
    function, w, placed = jax.jit(step, donate_argnums=2), on_npu(W), on_npu(cache)
    for at, x in enumerate([X / 2, -X / 2, X / 4]):  # With these, no value is within 0.001 of a tie between levels.
        with counting() as grown:
            actual, placed = function(w, x, placed, at)
        assert (grown["region_calls"], grown["host_fallbacks"]) == (1, 0)
        assert (grown["bytes_copied"] > STACK.size) == (at == 0)
        expected, cache = on_cpu(step, W, x, cache, at)
        assert_close((actual, placed[1]), (expected, cache[1]))
        np.testing.assert_array_equal(placed[0], cache[0])


OTHER_SELECTS = {
    "every row from there on": lambda at: jnp.arange(POSITIONS) >= at,
    "every other row": lambda at: jnp.arange(POSITIONS) != at,
    "two rows": lambda at: np.arange(POSITIONS) // 2 == at,
    "all but a one-hot": lambda at: jax.nn.one_hot(at, POSITIONS) > -1,
}


@pytest.mark.parametrize("name", OTHER_SELECTS)
def test_a_select_of_several_rows_is_copied_whole(name):
    def write(cache, rows, at):
        return jnp.where(OTHER_SELECTS[name](at)[:, None], rows, cache)

    assert min(run(lambda *args: by_layer(*args, write), list(STACK), [5, 3])) > WHOLE


def test_a_branch_from_an_old_cache_is_right():
    function, w = jax.jit(by_layer), on_npu(W)
    _, trunk = function(w, X, on_npu(list(STACK)), 0)
    plain = jax.device_get(trunk)
    for at in (1, 2, 1):
        with counting() as grown:
            _, branch = function(w, at * X, trunk, at)
            actual = function(w, X, branch, 3)
        assert (grown["region_calls"], grown["host_fallbacks"]) == (2, 0)
        assert_close(actual, on_cpu(by_layer, W, X, on_cpu(by_layer, W, at * X, plain, at)[1], 3))


def test_a_prompt_and_then_tokens_share_the_copy():
    w, prefill = on_npu(W), jax.jit(STEPS["three rows"][0], donate_argnums=2)
    _, cache = prefill(w, X, on_npu(list(STACK)), 0)
    plain = jax.device_get(cache)
    with counting() as grown:
        actual = jax.jit(by_layer, donate_argnums=2)(w, X, cache, 3)
    assert (grown["region_calls"], grown["host_fallbacks"]) == (1, 0)
    assert grown["bytes_copied"] < WHOLE / 8
    assert_close(actual, on_cpu(by_layer, W, X, plain, 3))


def test_a_nan_that_is_overwritten_is_forgotten():
    function, w = jax.jit(by_layer, donate_argnums=2), on_npu(W)
    cache = on_npu(list(STACK))
    for x, at in ((X, 0), (X * np.nan, 1), (X, 1)):
        _, cache = function(w, x, cache, at)
    with counting() as grown:
        assert np.isfinite(function(w, X, cache, 2)[0]).all()
    assert grown["device_flops"]


def with_while(step):
    def generate(w, x, cache, at):
        def trip(carry):
            x, cache = step(w, X + carry[0] / 4, *carry[1:])
            return x, cache, carry[2] + 1

        return lax.while_loop(lambda carry: carry[2] < at + 12, trip, (x, cache, at))[:2]

    return generate


def with_scan(step):
    def generate(w, x, cache, at):
        return lax.scan(
            lambda carry, at: (step(w, X + carry[0] / 4, carry[1], at), None), (x, cache), at + jnp.arange(12)
        )[0]

    return generate


@pytest.mark.thinned
@pytest.mark.parametrize("loop", [with_while, with_scan])
@pytest.mark.parametrize("name", ["update_slice", "by sequence", "in_the_stack", "scanned"])
def test_a_loop_copies_its_cache_once(loop, name):
    step, cache = STEPS[name]
    first, *later = run(loop(step), cache, [0, 12, 5])
    assert first < 2 * WHOLE and max(later) < WHOLE


def test_a_loop_inside_a_loop_starts_from_a_new_cache_each_time():
    def twice(w, x, cache, at):
        return lax.fori_loop(
            0, 2, lambda i, carry: with_while(by_layer)(w, carry[0], [-c for c in carry[1]], at), (x, cache)
        )

    assert all(2 * WHOLE < copied < 4 * WHOLE for copied in run(twice, list(STACK), [0, 3]))


NESTS = {
    "loop": lambda inner, x, cache, at: lax.fori_loop(0, 2, lambda i, carry: inner(*carry, at + 3 * i), (x, cache)),
    "cond": lambda inner, x, cache, at: lax.cond(at >= 0, inner, lambda x, cache, _: (x, cache), x, cache, at),
}


@pytest.mark.parametrize("name", NESTS)
def test_an_inner_loop_keeps_the_copy_of_its_cache(name):
    first, later = run(lambda w, *rest: NESTS[name](partial(with_while(by_layer), w), *rest), list(STACK), [0, 20])
    assert first < 2 * WHOLE and later < WHOLE


def test_a_branch_between_two_loops_may_change_the_cache():
    def generate(w, x, cache, at):
        def trip(i, carry):
            return lax.cond(i == 1, lambda x, c, _: (x, [-y for y in c]), partial(with_while(by_layer), w), *carry, at)

        return lax.fori_loop(0, 3, trip, (x, cache))

    assert max(run(generate, list(STACK), [0])) < 4 * WHOLE


def test_a_trip_that_the_host_answers_leaves_no_stale_row():
    def generate(w, x, cache, at):
        def trip(index, carry):
            row = jnp.take(carry[0] @ w[0], jnp.array([index == 2]) * 9, axis=1)  # One trip's index is out of range.
            return by_layer(w, jnp.where(index == 2, x, row), carry[1], at + index)

        return lax.fori_loop(0, at + 5, trip, (x, cache))

    with counting() as grown:
        actual = jax.jit(generate)(*on_npu((W, X, list(STACK), 0)))
    assert grown["host_fallbacks"] and grown["device_flops"]
    assert_close(actual, on_cpu(generate, W, X, list(STACK), 0))


def test_what_a_loop_does_not_change_is_copied_once():
    def generate(w, x, memory, at):
        memory = jnp.sort(memory[0], 1)
        return lax.fori_loop(0, 200, lambda _, x: attend(x @ w[0], memory) + at, x), memory[None]

    assert max(run(generate, STACK[:1], [0, 1], donate=())) < WHOLE
