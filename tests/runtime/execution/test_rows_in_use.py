"""A busy function gets shorter models, which read only the rows of a KV cache that its masks leave open."""

import gc
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_npu
from jax_npu import _plugin
from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.graph import Unsupported
from jax_npu.compiler.passes.tune import rows_in_use
from jax_npu.runtime import background
from jax_npu.runtime.building import upgrades as building
from jax_npu.runtime.execution import upgrades
from models import llama
from support import assert_close, counting, normal, on_npu

ROWS, HEADS, WIDTH = 1024, 2, 16
MASKS = {
    "boolean": lambda scores, seen: jnp.where(seen, scores, -jnp.inf),
    "additive": lambda scores, seen: scores + (1 - seen) * -1e4,
}


def step(weights, cache, x, position, mask=MASKS["boolean"], window=ROWS):
    q, k, v = ((x @ w).reshape(len(x), HEADS, WIDTH) for w in weights[:3])
    keys, values = (
        lax.dynamic_update_slice(old, new, (position, 0, 0)) for old, new in zip(cache, (k, v), strict=True)
    )
    ahead = jnp.arange(len(keys)) - (position + jnp.arange(len(x)))[:, None]
    scores = mask(jnp.einsum("qhd,khd->hqk", q, keys) / 4, (ahead <= 0) & (ahead > -window))
    return jnp.einsum("hqk,khd->qhd", jax.nn.softmax(scores), values).reshape(x.shape) @ weights[3], (keys, values)


class Model:
    """Runs a step on the NPU and on the CPU. The cache starts full of other rows, which no call may see too early."""

    def __init__(self, function=step, tokens=1, batch=(), rows=ROWS):
        size = HEADS * WIDTH
        self.weights = [normal(size, size, seed=seed, scale=0.2) for seed in range(4)]
        self.expected = tuple(normal(*batch, rows, HEADS, WIDTH, seed=seed) for seed in range(2))
        self.placed, self.cache = on_npu((self.weights, self.expected))
        self.jitted, self.reference = jax.jit(function, donate_argnums=1), jax.jit(function)
        self.shape, self.calls = (*batch, tokens, size), 0

    def run(self, *positions):
        with counting() as grown:
            for position in positions:
                self.calls += 1
                x = normal(*self.shape, seed=self.calls)
                y, self.cache = self.jitted(self.placed, self.cache, x, position)
                with jax.default_device(jax.devices("cpu")[0]):
                    wanted, self.expected = self.reference(self.weights, self.expected, x, position)
                assert_close((y, self.cache), (wanted, self.expected))
            jax_npu.wait_for_compiles()
        assert grown["device_flops"] and not grown["host_fallbacks"]
        return grown

    def rows_at(self, position):
        x = jax.ShapeDtypeStruct(self.shape, np.float32)
        (region,) = jax_npu.explain(self.jitted, self.placed, self.cache, x, position).to_dict()["regions"]
        return region["cache_rows"]


@pytest.fixture
def soon(monkeypatch):
    monkeypatch.setattr(upgrades, "LAUNCHES_BEFORE_A_COMPILE", 1)


def test_only_a_busy_function_compiles_and_then_one_length_ahead():
    model = Model()
    assert model.run(*range(31))["device_compiles"] == 1
    assert model.run(*[500] * 3)["device_compiles"] == 0
    assert [model.run(position)["device_compiles"] for position in (31, 32, 33, 34, 200)] == [1, 0, 1, 0, 0]


@pytest.mark.parametrize(
    ("options", "rows"),
    [({}, ROWS), ({"mask": MASKS["additive"]}, 1100), ({"window": 40}, ROWS)],
    ids=["boolean", "additive", "window"],
)
def test_a_token_at_each_boundary_and_after_a_rollback(soon, options, rows):
    model, (short, long) = Model(lambda *args: step(*args, **options), rows=rows), (rows // 16, rows // 4)
    assert model.run(short)["device_compiles"] == 3
    positions = [0, short, short + 1, long, long + 1, rows - 1, 3, long - 1]
    assert [*map(model.rows_at, positions[1:5])] == [short, long, long, None]
    model.run(*positions)


def powers(scores, seen):
    return jnp.exp((masked := jnp.where(seen, scores, -jnp.inf)) - masked.max(-1, keepdims=True))


def by_logsumexp(x):
    return jnp.exp(x - jax.nn.logsumexp(x, -1, keepdims=True))


SPELLINGS = {
    "a mild fill": lambda q, k, v, seen: jax.nn.softmax(jnp.where(seen, q @ k.mT, -1e4)) @ v,
    "a blend": lambda q, k, v, seen: jax.nn.softmax(q @ k.mT * seen - 1e10 * (1 - seen)) @ v,
    "a logarithm": lambda q, k, v, seen: jax.nn.softmax(q @ k.mT + jnp.log(seen * 1.0)) @ v,
    "scaled keys": lambda q, k, v, seen: jax.nn.softmax(jnp.where(seen, (q * 0.5) @ (k * 0.5).mT, -1e9)) @ v,
    "divided late": lambda q, k, v, seen: (e := powers(q @ k.mT, seen)) @ v / e.sum(-1, keepdims=True),
    "a late reciprocal": lambda q, k, v, seen: (e := powers(q @ k.mT, seen)) @ v * (1 / e.sum(-1))[..., None],
    "logsumexp": lambda q, k, v, seen: by_logsumexp(jnp.where(seen, q @ k.mT, -1e9)) @ v,
}


@pytest.mark.parametrize("attend", SPELLINGS.values(), ids=SPELLINGS)
def test_other_spellings_of_attention_get_shorter_models(attend):
    def grouped(weights, cache, x, position):
        q, k, v = ((x @ w).reshape(1, 1, HEADS, WIDTH) for w in weights[:3])
        cache = tuple(
            lax.dynamic_update_slice_in_dim(old, new, position, 1) for old, new in zip(cache, (k, v), strict=True)
        )
        keys, values = (jnp.repeat(each.swapaxes(1, 2), 2, axis=1) for each in cache)
        y = attend(jnp.concatenate([q, -q], 2).swapaxes(1, 2) / 4, keys, values, jnp.arange(256) <= position)
        return y.reshape(2, -1) @ weights[3], cache

    model = Model(grouped, batch=(1,), rows=256)
    assert model.rows_at(20) == 64
    model.run(20)


def test_a_first_chunk_reads_no_old_row_and_its_rows_are_kept(soon):
    model = Model(tokens=32)
    assert (model.rows_at(0), model.rows_at(1), model.run(0)["device_compiles"]) == (0, 64, 2)
    model.run(0, 32, 64, 96, 0, 0, 32, ROWS - 32)


def test_a_batch_takes_the_length_of_its_longest_sequence(soon):
    model = Model(jax.vmap(step, (None, 0, 0, 0)), batch=(2,))
    positions = np.int32([[3, 64], [65, 4], [5, 257], [6, 7]])
    assert [*map(model.rows_at, positions)] == [64, 256, None, 64]
    assert model.run(positions[0])["device_compiles"] == 3
    model.run(*positions)


def test_the_trips_of_a_loop_change_their_length(soon):
    def generate(weights, cache, x, start):
        def body(carry):
            y, cache = step(weights, carry[1], x + carry[0], carry[2])
            return y, cache, carry[2] + 1

        return lax.while_loop(lambda carry: carry[2] < start + 6, body, (x, cache, start))[:2]

    model = Model(generate)
    assert model.run(62)["device_compiles"] == 3
    model.run(62, 254, 0)


@pytest.mark.parametrize("is_finite", [True, False])
def test_calls_take_a_shorter_model_which_is_checked_and_dropped_if_it_is_wrong(soon, monkeypatch, is_finite):
    monkeypatch.setenv("JAX_NPU_VERIFY", "on")
    cut = rows_in_use.cut

    def wrong(outputs, rows):
        return cut(outputs, 0) if is_finite else [ops.Sqrt(x) for x in cut(outputs, rows)]

    monkeypatch.setattr(rows_in_use, "cut", wrong)
    model = Model()
    model.run(20)
    with counting() as grown:
        y, _ = model.jitted(model.placed, on_npu(model.expected), x := normal(*model.shape, seed=1), 20)
    assert grown["host_fallbacks"] == 1
    assert_close(y, model.reference(model.weights, model.expected, x, 20)[0])
    model.run(20, 21)


def test_no_call_waits_and_a_refusal_costs_only_speed(soon, monkeypatch, caplog):
    def refuse(*args):
        raise Unsupported("refused")

    monkeypatch.setattr(building, "build", refuse)
    model, release = Model(), threading.Event()
    background.submit(release.wait)
    try:
        jax.block_until_ready(model.jitted(model.placed, on_npu(model.expected), normal(*model.shape), 0))
    finally:
        release.set()
    assert not model.run(0, 1)["device_compiles"] and not caplog.records


def test_a_call_is_answered_if_no_thread_can_start(soon, monkeypatch):
    def refuse():
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr(background, "_start", refuse)
    assert Model().run(0, 1)["device_compiles"] == 1


def test_a_nan_in_a_row_that_is_not_read_spreads_as_on_the_cpu(soon):
    model, x = Model(), normal(1, HEADS * WIDTH)
    assert model.run(3)["device_compiles"] == 2
    keys, values = map(np.array, model.expected)
    values[900, 0, 0] = np.nan  # Its weight is 0, and 0 * NaN is NaN.
    y, _ = model.jitted(model.placed, on_npu((keys, values)), x, 4)
    assert np.isnan(y).all()


def test_a_second_start_neither_compiles_nor_checks(soon, cache_folder, monkeypatch):
    monkeypatch.setenv("JAX_NPU_VERIFY", "on")

    def start():
        model = Model()
        return [model.run(3), model.run(3)]

    assert [(each["device_compiles"], each["host_checks"]) for each in start()] == [(2, 1), (0, 1)]
    jax.clear_caches()
    monkeypatch.setattr(upgrades, "LAUNCHES_BEFORE_A_COMPILE", 32)
    again = [(each["cache_hits"], each["device_compiles"], each["host_checks"]) for each in start()]
    assert again == [(2, 0, 0), (0, 0, 0)]


def test_the_lengths_share_their_device_copies_and_die_with_their_function(soon):
    gc.collect()
    before, model = _plugin.live_objects(), Model()
    model.run(500, 3)
    copies = _plugin.live_objects()
    assert model.run(4)["bytes_copied"] < 2 * 4 * ROWS and _plugin.live_objects() == copies
    del model
    jax.clear_caches()
    gc.collect()
    _plugin.release_queued_objects()
    assert all(count <= before[name] for name, count in _plugin.live_objects().items())


@pytest.mark.emulator
def test_greedy_text_equals_the_cpus_across_each_length(soon):
    def matrix(*shape, seed):
        return {"weight": normal(*shape, seed=seed, scale=0.2)}

    norm = {"weight": np.ones(128, np.float32)}
    attention = {f"{name}_proj": matrix(64 if name in "kv" else 128, 128, seed=ord(name)) for name in "qkvo"}
    mlp = {f"{name}_proj": matrix(128, 128, seed=len(name) + ord(name[0])) for name in ("gate", "up", "down")}
    layer = {"input_layernorm": norm, "post_attention_layernorm": norm, "self_attn": attention, "mlp": mlp}
    params = {"config": llama.SMOLLM2, "embed_tokens": matrix(256, 128, seed=0), "layers": {"0": layer}, "norm": norm}

    def text(device):
        placed, cache = jax.device_put((params, llama.empty_cache(params, ROWS)), device)
        jitted, tokens = jax.jit(llama.step, donate_argnums=1), [1]
        for position in range(270):
            logits, cache = jitted(placed, cache, np.int32([tokens[-1:]]), position)
            tokens.append(int(np.asarray(logits).argmax()))
            jax_npu.wait_for_compiles()
        return tokens

    with counting() as grown:
        actual = text(jax.devices("npu")[0])
    assert (grown["device_compiles"], grown["region_calls"], grown["host_fallbacks"]) == (3, 270, 0)
    assert actual == text(jax.devices("cpu")[0]) and len(set(actual)) > 20
