"""One token's sums and products get the shapes that suit the platform, and its scales cross ready for use."""

import jax
import numpy as np
import pytest

import jax_npu
from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import constant
from jax_npu.compiler.ir.graph import nodes_of
from jax_npu.compiler.plan.pipeline import passes
from jax_npu.runtime.execution import binding
from jax_npu.target import Target
from small_graphs import after, assert_unchanged, given, resident_weights
from support import assert_close, counting, into_a_dot, normal, on_cpu, on_npu

ROW, HALVES, CHANNELS = (1, 1, 128), (1, 2, 1, 64), (1, 128, 1, 1)


def dense(rows=1, outputs=128):
    return ops.Matmul(given(1, rows, 32), resident_weights(outputs, 32), (False, True))


@pytest.mark.parametrize(
    ("platform", "shapes"),
    [("4000", [HALVES, HALVES, CHANNELS]), ("5010", [ROW, ROW, ROW]), ("6010", [HALVES, ROW, ROW])],
)
def test_the_shapes_of_a_scale_a_gate_and_a_residual_sum(platform, shapes):
    scaled = ops.Multiply(dense(), resident_weights(*ROW))
    outputs = [ops.Multiply(ops.Swish(given(*ROW), 1), scaled), ops.Add(given(*ROW), scaled)]
    tuned = dict(passes(Target(platform)))["tune-vectors"](outputs)
    assert [node.shape for node in nodes_of(tuned) if isinstance(node, ops.Binary)] == shapes
    assert [node.shape for node in tuned] == [ROW, ROW]


def test_a_residual_sum_is_found_after_a_bias():
    (output,) = after("tune-vectors", ops.Add(ops.Add(dense(), constant(normal(*ROW))), given(*ROW)))
    assert [node.shape for node in nodes_of([output]) if isinstance(node, ops.Add)] == [ROW, CHANNELS]


OTHERS = {
    "beside long attention": ops.Add(
        dense(), ops.Reshape(ops.Attention(*(given(1, 1, rows, 128) for rows in (1, 4096, 4096))), ROW)
    ),
    "several tokens": ops.Add(dense(rows=4), given(1, 4, 128)),
    "an odd width": ops.Multiply(dense(outputs=129), dense(outputs=129)),
    "a constant gain": ops.Multiply(dense(), constant(normal(*ROW))),
    "a rotation's cosines": ops.Multiply(dense(), given(*ROW)),
    "no layer": ops.Add(given(*ROW), given(*ROW)),
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_sums_and_products_stay(name):
    assert_unchanged("tune-vectors", OTHERS[name])


def block(weights, x):
    gate, up, down = (w[0] * w[1] if isinstance(w, tuple) else w for w in weights)
    return into_a_dot(x + (jax.nn.silu(x @ gate) * (x @ up)) @ down)


def integers_and_scales(seed, width=128, hidden=256):
    """Each column has the level -128, so that `freeze` finds these very integers in their product."""
    random, weights = np.random.default_rng(seed), []
    for shape in (width, hidden), (width, hidden), (hidden, width):
        integers = random.integers(-127, 128, shape, np.int8)
        integers[0] = -128
        weights.append((integers, random.uniform(2e-4, 2e-3, shape[1]).astype(np.float32)))
    return weights


def frozen(weights, quantised_by):
    return jax_npu.freeze([q * s for q, s in weights], "int8") if quantised_by == "freeze" else jax_npu.freeze(weights)


@pytest.fixture
def resident(monkeypatch):
    monkeypatch.setattr(binding.Binder, "_worth_compiling_in", lambda *_: set())


@pytest.mark.parametrize("quantised_by", ["freeze", "the program"])
def test_one_model_serves_any_scales_in_half_precision(quantised_by, resident, monkeypatch):
    monkeypatch.setenv("JAX_NPU_DEVICE", "emulator-fp16")
    function, x = jax.jit(lambda weights, x: block(weights, x)), normal(1, 128)
    for seed in range(3):
        weights = integers_and_scales(seed)
        with counting() as grown:
            actual = jax.block_until_ready(function(frozen(weights, quantised_by), on_npu(x)))
        assert (grown["region_calls"], grown["host_fallbacks"]) == (1, 0)
        assert not seed or grown["device_compiles"] == 0
        assert_close(actual, on_cpu(block, weights, x), 5e-3)


def readers_of_scales(function, weights, monkeypatch):
    """The type and the rank of each op in the model that reads a port of scales."""

    def readers(model, platform, properties):
        scales = [port for port in model.get_parameters() if list(port.shape)[1:] == [1]]
        users = [user.get_node() for port in scales for user in port.output(0).get_target_inputs()]
        return [(user.get_type_name(), len(user.shape)) for user in users if user in model.get_ops()]

    monkeypatch.setattr("jax_npu.runtime.device.intel_compiler.estimate", readers)
    (found,) = jax_npu.explain(function, weights, normal(1, 128)).estimate("4000").values()
    return found


@pytest.mark.parametrize("quantised_by", ["freeze", "the program"])
def test_a_call_computes_nothing_from_the_scales_alone(quantised_by, resident, monkeypatch):
    weights = frozen(integers_and_scales(0), quantised_by)
    assert readers_of_scales(block, weights, monkeypatch) == [("Reshape", 4)] * 3


def test_scales_before_a_constant_bias_stay_a_row(resident, monkeypatch):
    def layer(weights, x):
        return into_a_dot(x @ weights + normal(256))

    assert readers_of_scales(layer, frozen(integers_and_scales(0), "freeze")[0], monkeypatch) == [("Reshape", 2)]
