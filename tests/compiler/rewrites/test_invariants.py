"""Moving the dots that a loop does not change before the loop."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_npu.compiler.rewrites import invariants
from rewriting import cases, compared
from support import assert_close, counting, normal, on_cpu, on_npu

rewritten = partial(compared, "hoist-invariant-dots", tolerance=1e-6)
CALLS = [({"a": normal(4, 4), "b": normal(4, 4, seed=1)}, normal(4, 4, seed=2), np.int32(n)) for n in (3, 0)]


def looping(term, trips=None):
    return lambda w, x, n: lax.fori_loop(0, trips or n, lambda i, h: jnp.tanh(h @ term(w, x, i, h)), x)


def places(program):
    """How many dots the main block, its branches and its loops have."""
    inner = ([b for op in program.main.ops if op.name == name for b in op.blocks] for name in ("case", "while"))
    return [
        sum(op.is_dot for op in program.main.ops),
        *(sum(op.is_dot for block in blocks for op in block.all_ops()) for blocks in inner),
    ]


LOOPS = {
    "a known count": (looping(lambda w, x, i, h: jnp.tanh(x @ w["a"]) @ w["b"] + 1, 3), [2, 0, 1]),
    "a traced count": (looping(lambda w, x, i, h: x @ w["a"] + i * (x @ w["b"] > 0)), [0, 2, 1]),
    "weights alone": (looping(lambda w, x, i, h: w["a"] + w["a"] @ w["b"]), [1, 0, 1]),
    "weights, then data": (looping(lambda w, x, i, h: (y := w["a"] @ w["b"]) * i + x @ y), [1, 1, 1]),
    "read in a branch": (looping(lambda w, x, i, h: lax.cond(i > 0, jnp.sin, jnp.cos, x @ w["a"])), [0, 1, 1]),
    "an argmax": (looping(lambda w, x, i, h: h[(x @ w["a"]).argmax(0)]), [0, 1, 1]),
    "nested": (looping(lambda w, x, i, h: lax.fori_loop(0, 2, lambda _, y: y * (x @ w["a"]), h)), [0, 1, 1]),
    "by the counter": (looping(lambda w, x, i, h: (x + i) @ w["a"]), [0, 0, 2]),
    "inside a branch": (looping(lambda w, x, i, h: lax.cond(i > 5, lambda: x @ w["a"], lambda: x)), [0, 0, 2]),
    "from a branch": (looping(lambda w, x, i, h: lax.cond(i > 0, lambda: h, lambda: x) @ w["a"]), [0, 0, 2]),
}


@cases(LOOPS)
def test_loops(case):
    function, expected = case
    assert places(rewritten(function, *CALLS)) == expected


def attending(spell):
    """A loop that attends to keys and values of (rows, heads, features), which `spell` makes of a projection."""

    def generate(w, sound, x, count):
        early = (sound @ w).reshape(2, 96, 4, 16)

        def step(_, x):
            keys, values = spell(early, (sound @ w).reshape(2, 96, 4, 16), x)
            return jnp.einsum("hqk,khd->qhd", jax.nn.softmax(jnp.einsum("qhd,khd->hqk", x, keys)), values)

        return lax.fori_loop(0, count, step, x)

    return generate


ATTENDED = normal(32, 64, scale=0.2), normal(192, 32, seed=1), normal(1, 4, 16, seed=2)
LAID_OUT = {(4, 96, 16), (4, 16, 96)}
SPELLINGS = {
    "projected in the loop": (lambda early, late, x: (late[0], late[1]), LAID_OUT),
    "sliced in the loop": (lambda early, late, x: (early[0], early[1]), LAID_OUT),
    "keys as values": (lambda early, late, x: (late[0],) * 2, LAID_OUT),
    "values that change": (lambda early, late, x: (late[0], late[1] * x), {(4, 96, 16), (96, 4, 16)}),
}


@cases(SPELLINGS)
def test_unchanging_keys_and_values_reach_the_loop_with_the_summed_axis_last(case):
    spell, expected = case
    program = rewritten(attending(spell), *((*ATTENDED, np.int32(n)) for n in (3, 0)))
    body = next(op for op in program.main.ops if op.name == "while").blocks[1]
    assert {x.shape for x in body.reads() if x not in body.ops and x.size >= 96 * 64} == expected


def test_attention_to_unchanging_keys_and_values_on_the_device():
    generate = attending(lambda early, late, x: (early[0], late[1]))
    with counting() as grown:
        result = jax.block_until_ready(jax.jit(generate)(*on_npu(ATTENDED), 3))
    assert grown["region_calls"] >= 3
    assert_close(result, on_cpu(generate, *ATTENDED, 3))


def test_what_memory_cannot_hold_stays(monkeypatch):
    monkeypatch.setattr(invariants, "_MOST_BYTES", 100)
    assert places(rewritten(looping(lambda w, x, i, h: x @ w["a"] + i * (x @ w["b"]), 3), *CALLS)) == [1, 0, 2]


def test_a_further_trip_neither_repeats_the_projection_nor_copies_it(monkeypatch):
    monkeypatch.delenv("JAX_NPU_MIN_REGION_FLOPS")

    def generate(w, sound, x, count):
        return lax.fori_loop(0, count, lambda _, x: jax.nn.softmax(x @ (keys := sound @ w).T) @ keys, x)

    function, arguments, costs = (
        jax.jit(generate),
        (normal(256, 512, scale=0.05), normal(2048, 256), normal(1, 512)),
        [],
    )
    placed = on_npu(arguments)
    for count in (0, 2, 3):
        with counting() as grown:
            result = jax.block_until_ready(function(*placed, count))
        costs.append(np.array([grown[name] for name in ("region_calls", "device_flops", "bytes_copied")]))
    launches, flops, copied = costs[2] - costs[1]
    assert not costs[0].any() and (launches, flops) == (1, 4 * 2048 * 512) and copied < 10_000
    assert_close(result, on_cpu(generate, *arguments, 3))
