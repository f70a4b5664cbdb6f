"""An exported mask is right for padding that the example does not have, in f32 and in half precision."""

from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.nn import softmax
from jax.numpy import where

import jax_npu
from exported import assert_equal, on_cpu, run
from jax_npu.compiler.emit.half_precision import round_to_half
from jax_npu.compiler.emit.openvino_import import ov
from jax_npu.runtime.quantise.exact import run_in_f32
from support import normal

LOWEST, TINY, INF = np.finfo(np.float32).min, np.finfo(np.float32).tiny, np.inf
CAUSAL = np.tri(8, dtype=bool)
DISTANCES = np.float32(abs(np.arange(8) - np.arange(8)[:, None]))
ALIBI = -np.float32([0.5, 0.1])[:, None, None] * DISTANCES
BY_POSITION = np.float32([0.84, 0.3])[:, None, None] * np.arange(2000, 2008, dtype=np.float32)
# A batch with no padding, with some on the right, with some on the left, and with nothing else.
PADDED = np.int32([[1] * 8, [1] * 5 + [0] * 3, [0] * 3 + [1] * 5, [0] * 8])[:, None, None]


class Masks:
    """One padding in each form that a model may take."""

    def __init__(self, ints, added, mild, bias):
        self.ints, self.added, self.mild, self.bias = ints, added, mild, bias
        self.keys = ints > 0
        self.both = self.keys & CAUSAL


def total(x):
    return x.sum(-1, keepdims=True)


def floored(x):
    return jnp.exp(x - jnp.maximum(x.max(-1, keepdims=True), LOWEST))


def by_tests(x):
    peak = x.max(-1, keepdims=True)
    powers = jnp.exp(x - where(jnp.isinf(peak), 0, peak))
    return where(total(powers) > 0, powers / total(powers), 0)


def with_sink(x):
    return softmax(jnp.concatenate([x, jnp.broadcast_to(normal(2, 1, 1), (4, 2, 8, 1))], -1))[..., :8]


SPELLINGS = {
    "select": lambda s, m: softmax(where(m.both, s, -1e9)),
    "select -inf": lambda s, m: softmax(where(~m.both, -INF, s)),
    "select mild": lambda s, m: softmax(where(m.both, s, -1e4)),
    "select, then scale": lambda s, m: softmax(where(m.both, s, -1e9) / 8),
    "temperature": lambda s, m: softmax(where(m.both, s, -1e9) / (1 + abs(m.bias[0, 0, 0, 0]))),
    "product": lambda s, m: softmax(s + (1.0 - m.ints) * LOWEST),
    "product mild": lambda s, m: softmax(s + (1.0 - m.ints) * -1e4 + ALIBI),
    "product subtracted": lambda s, m: softmax(where(CAUSAL, s, -INF) - 1e9 * (1.0 - m.ints)),
    "product of floats": lambda s, m: softmax(s + ((m.mild / 1e4 + 1) * 1e9 - 1e9)),
    "count": lambda s, m: softmax(s + (2.0 - m.ints - CAUSAL) * -1e9),
    "blend": lambda s, m: softmax(s * m.both - 1e10 * (1 - m.both)),
    "sum": lambda s, m: softmax(s + where(CAUSAL, 0, -1e9) + where(m.keys, 0, -1e9)),
    "sum overflows": lambda s, m: softmax(where(CAUSAL, s, LOWEST) + (1.0 - m.ints) * LOWEST),
    "sum absorbs": lambda s, m: softmax(s + where(CAUSAL, 0, -1e9) + where(m.keys, 0, LOWEST)),
    "sum floored": lambda s, m: softmax(jnp.maximum(s + where(CAUSAL, 0, LOWEST) + m.added, LOWEST)),
    "three sizes": lambda s, m: softmax(where(CAUSAL, s + ALIBI, LOWEST) + (1.0 - m.ints) * -1e4),
    "minimum": lambda s, m: softmax(s + jnp.minimum(where(CAUSAL, 0, LOWEST), m.added)),
    "log": lambda s, m: softmax(s + jnp.log(m.both)),
    "log of integers": lambda s, m: softmax(s + jnp.log(m.ints * np.arange(1, 9))),
    "log with an epsilon": lambda s, m: softmax(s + jnp.log(m.ints + 1e-30)),
    "input": lambda s, m: softmax(s + m.added),
    "input mild": lambda s, m: softmax(s + m.mild),
    "input and causal": lambda s, m: softmax(where(CAUSAL, s, -INF) + m.added),
    "input and bias": lambda s, m: softmax(s + m.bias + m.added),
    "bias as an input": lambda s, m: softmax(s + m.bias + where(CAUSAL, 0, -1e9) + where(m.keys, 0, -1e9)),
    "alibi": lambda s, m: softmax(s + (ALIBI + where(CAUSAL, 0, LOWEST)) + where(m.keys, 0, LOWEST)),
    "t5": lambda s, m: softmax(s + jnp.array(normal(2, 9))[:, np.int32(DISTANCES) + m.ints.min()] + m.added),
    "alibi rounded": lambda s, m: softmax(s + (120 * ALIBI[:1] + where(m.keys, 0, -1e9))),
    "alibi by position": lambda s, m: softmax(where(m.both, s + BY_POSITION, LOWEST)),
    "no scores": lambda s, m: softmax(where(m.both, m.bias, -INF)) + 0 * s,
    "sink": lambda s, m: with_sink(where(m.both, s, -INF)),
    "where=": lambda s, m: softmax(s, where=m.both),
    "floor and tiny sum": lambda s, m: (e := floored(where(m.both, s, -INF))) / (total(e) + TINY),
    "floor and uniform rows": lambda s, m: (e := floored(where(m.both, s, LOWEST))) / (total(e) + TINY),
    "NaN to zero": lambda s, m: jnp.nan_to_num(softmax(s + ALIBI + where(m.both, 0, -INF))),
    "NaN by overflow": lambda s, m: jnp.nan_to_num(softmax(s + where(m.both, 0, LOWEST) + where(m.keys, 0, LOWEST))),
    "NaN from an input": lambda s, m: jnp.nan_to_num(softmax(s + 2 * m.added)),
    "times the mask": lambda s, m: (e := floored(where(m.both, s, -1e9)) * m.both) / jnp.maximum(total(e), 1e-9),
    "times a row's flag": lambda s, m: softmax(s + m.added) * m.keys.any(-1, keepdims=True),
    "tests": lambda s, m: by_tests(where(m.both, s, -INF)),
    "rows cleared": lambda s, m: softmax(where(m.both.any(-1, keepdims=True), where(m.both, s, -INF), 0)),
}


def inputs(padding, seed):
    added = (np.float32(np.where(padding, 0, fill)) for fill in (LOWEST, -1e4))
    return normal(len(SPELLINGS), 4, 2, 8, 8, seed=seed), padding, *added, normal(1, 2, 8, 8, seed=seed)


EXAMPLE, OTHER = inputs(np.ones_like(PADDED), 0), inputs(PADDED, 1)


def in_half(model, saturate):
    round_to_half(model, saturate)
    with np.errstate(over="ignore"):
        return run_in_f32(model, [x.clip(-65504, 65504) if saturate else x for x in OTHER])


def saved(model, folder):
    ov.save_model(model, folder / "model.xml")
    return run_in_f32(ov.Core().read_model(folder / "model.xml"), OTHER)


WAYS = {
    "f32": lambda model, folder: run_in_f32(model, OTHER),
    "f16": lambda model, folder: in_half(model, False),
    "saturating": lambda model, folder: in_half(model, True),
    "saved": saved,
}


@pytest.mark.thinned
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("part", range(len(WAYS)))
def test_each_spelling_is_right_for_any_padding(part, way, tmp_path, monkeypatch):
    names = [*SPELLINGS][part :: len(WAYS)]

    def weights(x, *masks):
        scores = jnp.tanh(x @ normal(8, 8, scale=0.3))
        return [SPELLINGS[name](s, Masks(*masks)) for name, s in zip(names, scores, strict=False)]

    monkeypatch.setattr("jax_npu.api.exporting.check", lambda *_: None)  # This test has harder inputs than it.
    actual = WAYS[way](jax_npu.to_openvino(weights, None, *EXAMPLE), tmp_path)
    for name, mine, theirs in zip(names, actual, on_cpu(weights, *OTHER), strict=True):
        # A device that saturates need not make NaN of a row of -inf, but it must not spoil the other rows.
        mine = np.where(np.isnan(theirs), np.nan, mine) if way == "saturating" else mine
        np.testing.assert_allclose(mine, theirs, 0, 1e-3 if way == "f32" else 3e-3, err_msg=name)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_decode_step_reads_only_the_rows_that_its_mask_shows(dtype):
    def step(cache, x, at, padding):
        q, k, v = (x.astype(dtype) @ normal(4, 4).astype(dtype))[:, :, None]
        pairs = zip(cache.astype(dtype), (k, v), strict=True)
        keys, values = (jax.lax.dynamic_update_slice_in_dim(old, new, at, 1) for old, new in pairs)
        seen = (jnp.arange(8) <= at) & (padding > 0)
        return jax.nn.dot_product_attention(q, keys, values, mask=seen).astype(np.float32)

    cache, x = normal(2, 4, 8, 2, 4), normal(3, 4, 2, 4)
    model = jax_npu.to_openvino(step, None, cache, x, 0, np.ones_like(PADDED))
    for at in np.int32([2, 7]):
        arguments = cache, x, at, PADDED
        assert_equal(run(model, *arguments), on_cpu(step, *arguments), 1e-4 if dtype == jnp.float32 else 2e-2)


@pytest.mark.parametrize(
    ("weigh", "steps"),
    [
        (lambda s, mask: softmax(where(mask > 0, s, -1e9)), "Greater Convert ReduceMax Subtract Multiply"),
        (lambda s, mask: softmax(s + (1.0 - mask) * LOWEST), "Convert ReduceMax Subtract Multiply Equal Select"),
    ],
)
def test_a_usual_mask_takes_few_ops_and_all_heads_share_it(weigh, steps):
    def attend(x, mask):
        return weigh(x @ x.mT, mask) @ x

    model = jax_npu.to_openvino(attend, None, normal(4, 2, 8, 4), PADDED)
    floats, found = {"x"}, Counter()
    for op in model.get_ordered_ops():
        if any(x.get_node().friendly_name in floats for x in op.input_values()):
            floats.add(op.friendly_name)
        elif op.get_type_name() not in ("Constant", "Parameter", "Reshape"):
            found[op.get_type_name()] += 1
            assert np.prod(op.shape) <= PADDED.size
    assert found == Counter(steps.split())


@pytest.mark.parametrize(
    "weigh",
    [
        lambda s, mask: jax.nn.log_softmax(where(mask > 0, s, -1e9)),
        lambda s, mask: softmax(s + -abs(where(mask > 0, 1.0 * mask, 1e9))),
    ],
)
def test_a_fill_that_has_no_form_is_refused(weigh):
    with pytest.raises(ValueError, match=rf"test_masks.py:{weigh.__code__.co_firstlineno}\b"):
        jax_npu.to_openvino(lambda x, mask: weigh(x @ x.mT, mask) @ x, None, normal(4, 2, 8, 4), np.ones_like(PADDED))
