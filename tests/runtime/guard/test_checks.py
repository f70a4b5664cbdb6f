"""How results are compared with the host, what a failure moves there, and for how long."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_npu
from jax_npu.compiler.checks.samples import sample_axes
from jax_npu.runtime.guard.comparison import relative_error, sizes_together
from support import assert_close, counting, normal, on_cpu, on_npu

W, X = normal(16, 16, scale=0.25), normal(8, 16)
PARAMS = {"w": W, "b": normal(16)}


@pytest.fixture(autouse=True)
def half_precision(monkeypatch):
    monkeypatch.setenv("JAX_NPU_DEVICE", "emulator-fp16")


def call(function, *args):
    with counting() as grown:
        jax.block_until_ready(function(*on_npu(args)))
    return grown


def evicted(function, *args):
    host_ops = jax_npu.explain(function, *args).to_dict()["host_ops"]
    return [op["op"] for op in host_ops if "kept failing" in op["reason"]]


def test_the_rule():
    expected = normal(2048, 256)
    one_sample, one_element, near_zero = expected.copy(), expected.copy(), expected.copy()
    one_sample[3] *= 1.05
    one_element[3, 0] += 0.25
    assert relative_error(one_element, expected, 0) < 0.02 < relative_error(one_sample, expected, 0)
    expected[5], near_zero[5] = 1e-6, 1e-3
    assert relative_error(near_zero, expected, 0) < 0.02


def test_many_results_of_one_shape_are_neighbours():
    layers = [np.full((1, 4), size, np.float32) for size in (0.01, *[1] * 7)]
    assert (sizes_together(layers)[0], sizes_together(layers[:2])[0]) == pytest.approx((2, 0.02))


ACTIVATIONS = {"none": lambda y: y, "selu": jax.nn.selu, "log1p": lambda y: jnp.log1p(y * y), "erfc": lax.erfc}


@pytest.mark.parametrize("shape", [(512, 16), (1, 512, 16)], ids=str)
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_one_wrong_sample_fails_a_large_batch(name, shape):
    def model(p, x):
        y = x @ p["w"]
        return ACTIVATIONS[name](y - y.mean(-1, keepdims=True) + p["b"]) @ p["w"]

    x, params = normal(512, 16), {"w": np.eye(16, dtype=np.float32), "b": PARAMS["b"]}
    assert not call(jax.jit(model), params, x.reshape(shape))["host_fallbacks"]
    x[3] += 700
    grown = call(jax.jit(lambda p, x: model(p, x)), params, x.reshape(shape))
    assert (grown["host_checks"], grown["host_fallbacks"]) == (1, 1)


def test_a_step_widens_the_limit_only_for_what_depends_on_it():
    def model(p, x, offset):
        y = x @ p["w"] + p["b"]
        return (y > 0).astype(y.dtype) @ p["w"], (jnp.sqrt(y * y + offset**2) - offset) @ p["w"]

    x = normal(2048, 16)
    assert [call(jax.jit(model), PARAMS, x, offset)["host_fallbacks"] for offset in (0.5, 30.0)] == [0, 1]


def test_gradients_with_steps_and_with_nothing_but_noise_stay_on_the_device():
    class Network(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.max_pool(nn.relu(nn.Conv(16, (3, 3))(x)), (2, 2), (2, 2)).reshape(len(x), -1, 16)
            return nn.Dense(4)(
                nn.relu(nn.MultiHeadDotProductAttention(2)(x)).max(1)
            )  # The gradient of the keys' bias is 0.

    x = normal(16, 8, 8, 3)
    params = Network().init(jax.random.key(0), x)
    gradient = jax.jit(jax.grad(lambda p, x: (Network().apply(p, x) ** 2).sum(), (0, 1)))
    grown = call(gradient, params, x)
    assert grown["host_checks"] and grown["device_flops"] and not grown["host_fallbacks"]


MAGNIFIERS = {
    "sine": lambda y: jnp.sin(500 * y),
    "before a later region": lambda y: jnp.sin(jnp.cumsum(300 * y, 1)) @ W,
    "difference": lambda y: ((y - 1.0001 * (X @ W)) ** 2).sum(),
    "root of nearly nothing": lambda y: jnp.sqrt(y - (X @ W) + 1e-5),
}


@pytest.mark.parametrize("name", MAGNIFIERS)
@pytest.mark.parametrize("in_a_loop", [False, True])
def test_an_error_that_the_host_magnifies_moves_its_dot(name, in_a_loop):
    def model(w, x):
        return lax.map(lambda x: MAGNIFIERS[name](x @ w), x[None]) if in_a_loop else MAGNIFIERS[name](x @ w)

    function, w = jax.jit(model), on_npu(W)
    assert [call(function, w, X)["host_fallbacks"] for _ in range(4)] == [1, 1, 1, 0]
    assert evicted(function, w, X).count("dot_general") == 1
    assert_close(function(w, X), on_cpu(model, W, X), 2e-2)


HARMLESS = {
    "argmax": lambda y: y.argmax(1),
    "step": lambda y: jnp.where(y > 0, 1.0, 0.0),
    "guarded root": lambda y: jnp.where(y > 0, jnp.sqrt(y), 0),
    "masked": lambda y: jax.nn.log_softmax(jnp.where(np.arange(16) < 9, y + 1, -jnp.inf)),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_choices_and_infinities_on_the_host_fail_no_check(name):
    grown = call(jax.jit(lambda w, x: HARMLESS[name](x @ w)), W, normal(2048, 16))
    assert (grown["host_checks"], grown["host_fallbacks"]) == (1, 0)


def test_rows_that_underflow_before_a_logarithm_are_checked_in_a_later_call():
    function, w = jax.jit(lambda w, x: jnp.log((x @ w) ** 2 @ jnp.abs(w) + 1e-12)), on_npu(W)
    quiet = X * np.array([1e-5, *[1] * 7], np.float32)[:, None]
    counts = [call(function, w, x) for x in (X, X[::-1], quiet)]
    assert [(grown["host_checks"], grown["host_fallbacks"]) for grown in counts] == [(1, 0), (0, 0), (1, 1)]


def test_an_underflow_that_a_logarithm_shrinks_to_one_per_cent_is_still_a_fault():
    function = jax.jit(lambda w, x: jnp.log(jnp.exp(-x) @ jnp.abs(w)))
    outlier = np.where(np.arange(8)[:, None] == 0, 16.5 + X / 100, X)
    assert [call(function, W, x)["host_fallbacks"] for x in (X, outlier)] == [0, 1]


def test_counts_that_only_the_data_shows_are_exact():
    function, w = jax.jit(lambda w, x: x @ w), on_npu(np.ones((16, 16), np.float32))
    rows = [np.array([[total - 15, *[1] * 15]], np.float32) for total in (2001, 2051)]
    assert [call(function, w, x)["host_fallbacks"] for x in rows] == [0, 1]


def test_a_count_that_divides_a_sum_is_checked_as_it_grows():
    def pooled(p, ids):
        keep = (ids > 0)[:, None]
        return (jnp.tanh(p["w"][ids] @ p["w"]) * keep).sum(0) / keep.sum() @ p["w"]

    function, params = jax.jit(pooled), on_npu(PARAMS)
    ids = [(1 + np.arange(64) % 15) * (np.arange(64) < n) for n in (16, 16, 64, 40)]
    assert [call(function, params, each)["host_checks"] for each in ids] == [1, 0, 1, 0]


def test_a_bf16_program_is_compared_with_f32():
    def model(p, x):
        y = x @ p["w"] + 40
        return (y - 40 + p["b"]) @ p["w"] * jnp.sin(y)

    args = jax.tree.map(lambda x: x.astype(jnp.bfloat16), (PARAMS, X))
    exact = np.asarray(on_cpu(model, *jax.tree.map(lambda x: x.astype(np.float32), args)))
    assert relative_error(np.asarray(on_cpu(model, *args)), exact, 0) > 0.05
    grown = call(jax.jit(model), *args)
    assert (grown["host_checks"], grown["host_fallbacks"]) == (1, 0)


@pytest.mark.parametrize(("tolerance", "fallbacks"), [("1e-5", 1), ("0.01", 0), ("1%", 0), ("0.001 %", 1)])
def test_the_tolerance_is_an_option(tolerance, fallbacks, monkeypatch):
    monkeypatch.setenv("JAX_NPU_TOLERANCE", tolerance)
    assert call(jax.jit(lambda p, x: jnp.tanh(x @ p["w"] + p["b"])), PARAMS, X)["host_fallbacks"] == fallbacks


def test_a_new_scale_or_offset_is_checked_and_a_steady_input_is_not():
    function, params = jax.jit(lambda p, x: x @ p["w"] + p["b"]), on_npu(PARAMS)
    inputs = (X, X[::-1], 3 * X, 2 * X, 1000 + 50 * X, 1100 + 50 * X, 1100 + X)
    assert [call(function, params, x)["host_checks"] for x in inputs] == [1, 0, 1, 0, 1, 0, 1]


def test_a_large_error_of_compression_is_told_once_and_is_no_fault(caplog):
    w = normal(128, 128)
    w[0] = 100  # It sets the scale of every group, so the other weights round to 0.
    function, frozen, x = jax.jit(lambda w, x: x @ w), jax_npu.freeze(w, "int4"), normal(8, 128)
    x[:, 0] = 0
    counts = [call(function, frozen, x * scale) for scale in (1, 2, 4, 8, 16)]
    assert all(grown["device_flops"] and grown["host_checks"] for grown in counts)
    (warning,) = caplog.messages
    assert "compressed weights change the results" in warning


def test_a_dot_goes_too_if_its_own_rounding_is_what_is_magnified():
    def model(p, x):
        return jnp.sin(300 * (x @ p["w"])) @ p["w"] + p["b"]

    function, params = jax.jit(model), on_npu(PARAMS)
    assert [call(function, params, X)["host_fallbacks"] for _ in range(5)] == [1, 1, 1, 0, 0]
    assert evicted(function, params, X).count("dot_general") == 1
    assert_close(function(params, X), on_cpu(model, PARAMS, X), 2e-2)


def test_a_nan_that_the_program_discards_moves_only_its_own_ops():
    function, params = (
        jax.jit(lambda p, x: jnp.where((y := x @ p["w"] + p["b"]) > 0, jnp.log(y), 0) @ p["w"]),
        on_npu(PARAMS),
    )
    assert [call(function, params, X)["host_fallbacks"] for _ in range(5)] == [1, 1, 1, 0, 0]
    assert "log" in (ops := evicted(function, params, X)) and "dot_general" not in ops


def test_the_trips_of_a_loop_are_one_failure():
    function = jax.jit(lambda p, x: lax.fori_loop(0, 6, lambda _, h: jnp.square(h @ p["w"]) / (1 + h * h) + p["b"], x))
    params = on_npu(PARAMS)
    counts = [call(function, params, X * scale) for scale in (1e6, 1e6, 0.1)]
    assert counts[0]["host_fallbacks"] and not evicted(function, params, X)
    assert counts[-1]["device_compiles"] == 0 and counts[-1]["device_flops"]


def test_the_host_finishes_a_long_loop_that_keeps_failing():
    function = jax.jit(lambda w, xs: lax.map(lambda x: jnp.sin(500 * (x @ w)), xs))
    grown = call(function, W, normal(200, 2, 16))
    assert (grown["region_calls"], grown["host_fallbacks"]) == (64, 200)


def test_a_run_of_odd_inputs_does_not_cost_a_dot_that_has_worked():
    function, params = jax.jit(lambda p, x: jnp.tanh(x @ p["w"] + p["b"])), on_npu(PARAMS)
    counts = [call(function, params, X * scale) for scale in (1, *[1e6] * 6, 1)]
    assert counts[-1]["device_flops"] == counts[0]["device_flops"]
    assert sum(grown["device_compiles"] for grown in counts) == 1


def test_a_dot_is_tried_again_when_the_data_may_have_changed():
    function, params = jax.jit(lambda p, x: jnp.tanh(x @ p["w"] + p["b"])), on_npu(PARAMS)
    flops = [call(function, params, X * scale)["device_flops"] for scale in [1e6] * 3 + [1] * 34]
    assert not any(flops[:35]) and all(flops[35:])


def test_an_exclusion_ends_with_the_weights_that_caused_it():
    function = jax.jit(lambda p, x: jnp.log(1 + jnp.square(x @ p["w"])) @ p["w"] + p["b"])
    bad, good = jax_npu.freeze(PARAMS | {"w": W * 1e3}), jax_npu.freeze(PARAMS)
    assert [call(function, bad, X)["host_fallbacks"] for _ in range(4)] == [1, 1, 1, 0]
    assert call(function, good, X)["region_calls"] == 1
    assert evicted(function, bad, X) and not evicted(function, good, X)


def attend(w, x):
    return jax.nn.softmax(x @ w @ x.swapaxes(-1, -2)) @ x


@pytest.mark.parametrize(
    ("function", "shape", "axis"),
    [
        (attend, (8, 8, 16), 0),
        (attend, (8, 16), None),
        (lambda w, x: (x.reshape(-1, 16) @ w).reshape(x.shape).swapaxes(0, 1), (4, 8, 16), 1),
        (lambda w, x: (x @ w).sum(-1), (8, 16), 0),
        (lambda w, x: x @ w, (16,), None),
        (jax.grad(lambda w, x: jnp.tanh(x @ w).sum()), (16, 16), None),
    ],
)
def test_samples_lie_along_the_batch(function, shape, axis):
    plan = jax_npu.explain(function, jax_npu.freeze(W), normal(*shape))._plan  # It owns the ops' MLIR module.
    (region,) = plan.regions
    assert sample_axes(region.operands, region.results) == [axis]


def test_a_loop_is_diagnosed_once(monkeypatch):
    diagnoses = []
    monkeypatch.setattr("jax_npu.runtime.guard.diagnosis.diagnose", lambda *args: diagnoses.append(1))
    function, params = jax.jit(lambda p, xs: lax.map(lambda x: x @ p["w"] + p["b"], xs)), on_npu(PARAMS)
    assert [call(function, params, normal(12, 4, 16) * 1e6)["host_fallbacks"] for _ in range(4)] == [12, 12, 12, 0]
    assert diagnoses == [1]
