"""A result is right to half-precision rounding, or the host computes it and the user is told."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_npu
from jax_npu import _plugin
from support import assert_close, check, counting, into_a_dot, normal, on_cpu, on_npu

W, X = normal(16, 16, scale=0.25), normal(8, 16)
PARAMS = {"w": W, "b": normal(16)}
LOWEST = np.finfo(np.float32).min


@pytest.fixture(autouse=True, params=["emulator-fp16", "emulator-fp16-saturating"])
def device(request, monkeypatch):
    monkeypatch.setenv("JAX_NPU_DEVICE", request.param)
    return request.param


def right(function, *args):
    """Calls it, holds the result to the promise, and says whether the host had to answer."""
    with counting() as grown:
        actual = function(*on_npu(args))
    assert_close(actual, on_cpu(function, *args), 2e-2)
    return bool(grown["host_fallbacks"])


def test_the_emulator_rounds_as_numpy_does(device, monkeypatch):
    monkeypatch.setenv("JAX_NPU_VERIFY", "off")
    x = (np.geomspace(1e-9, 6e4, 4096, dtype=np.float32) * np.resize([1, -1], 4096).astype(np.float32)).reshape(-1, 16)
    identity = jax_npu.freeze(np.eye(16, dtype=np.float32))
    np.testing.assert_array_equal(jax.jit(lambda w, x: x @ w)(identity, x), x.astype(np.float16))

    with counting() as grown:
        overflowed = jax.jit(lambda w, x: into_a_dot(jnp.tanh(jnp.square(x @ w) / 6e4)))(
            identity, np.full((1, 16), 1e3, np.float32)
        )
    assert not grown["host_fallbacks"]
    assert overflowed[0, 0] == pytest.approx(np.tanh(65504 / 6e4) if "saturating" in device else 1, abs=2e-3)


MASKS = {
    "select-min": lambda s, keep: jnp.where(keep, s, LOWEST),
    "select-not": lambda s, keep: jnp.where(~keep, -1e9, s),
    "add-min": lambda s, keep: s + (1.0 - keep) * LOWEST,
    "add-1e4": lambda s, keep: s + (1.0 - keep) * -1e4,
    "add-then-scale": lambda s, keep: (s + jnp.where(keep, 0, -1e9)) / 2,
    "select-then-scale": lambda s, keep: jnp.where(keep, 32 * s, -1e6) / 32,
    "select-then-add": lambda s, keep: jnp.where(keep, s, -1e5) + X[:, :8],
    "causal-too": lambda s, keep: jnp.where(np.tri(8, dtype=bool), s, LOWEST) + (1.0 - keep) * -1e9,
}


@pytest.mark.thinned
@pytest.mark.parametrize("name", MASKS)
def test_masks_stay_on_the_device_even_with_a_row_masked_throughout(name):
    def attend(p, x, keep):
        return jax.nn.softmax(MASKS[name](x @ p["w"] @ x.T / 4, keep)) @ x

    keep = normal(8, 8) > 0
    keep[3] = False
    assert check(attend, PARAMS, X, keep, tolerance=2e-2)["softmax"] == 1


@pytest.mark.thinned
@pytest.mark.parametrize("fill", [-np.inf, LOWEST])
def test_masks_as_constants_and_as_arguments(fill):
    bias = np.where(np.tri(8, dtype=bool), 0, fill).astype(np.float32)
    check(lambda p, x: jax.nn.softmax(x @ p["w"] @ x.T + bias) @ x, PARAMS, X, host_ops=[], tolerance=2e-2)
    check(lambda p, x, bias: jax.nn.softmax(x @ p["w"] @ x.T + bias) @ x, PARAMS, X, bias, tolerance=2e-2)


def test_a_row_of_nothing_but_minus_infinity_gives_nan_as_on_the_cpu():
    def attend(p, x, keep):
        return into_a_dot(jax.nn.softmax(jnp.where(keep, x @ p["w"], -np.inf)))

    check(attend, PARAMS, X, np.arange(8)[:, None] > np.zeros(16), fallbacks=1)


def norm(centres, epsilon, w, x):
    y = x @ w
    y = y - y.mean(-1, keepdims=True) if centres else y
    return into_a_dot(y * jax.lax.rsqrt(jnp.mean(y**2, -1, keepdims=True) + epsilon))


@pytest.mark.thinned
@pytest.mark.parametrize(("scale", "epsilon"), [(1000, 1e-6), (1e-3, 1e-12), (1e-2, 1e-12), (0, 1e-12)])
def test_norms_whose_squares_or_epsilon_leave_the_range(scale, epsilon):
    kinds = [False] if scale == 1e-3 else [False, True]  # The next test has the layer norm of such rows.
    check(lambda w, x: [norm(each, epsilon, w, x) for each in kinds], W, X * scale, host_ops=[], tolerance=2e-2)


def test_a_layer_norm_that_feels_the_compilers_least_epsilon_is_blamed(caplog):
    check(lambda w, x: norm(True, 1e-12, w, x), W, X * 1e-3, host_ops=[], fallbacks=1)
    assert "multiply at test_half_precision.py" in caplog.text


def test_a_residual_stream_beyond_the_range():
    def blocks(p, x):
        def norm(h):
            return h * jax.lax.rsqrt(jnp.mean(h**2, -1, keepdims=True) + 1e-6)

        for _ in range(3):
            x = x + jax.nn.relu(norm(x) @ p["up"]) @ p["down"]
        return norm(x)

    check(blocks, {"up": W * 400, "down": W * 400}, X * 100, tolerance=2e-2)


@pytest.mark.parametrize("constant", [1e6, 1e-9])
def test_a_constant_beyond_the_range_is_applied_on_the_host(constant):
    def scaled(w, x):
        return into_a_dot(abs(x @ w * constant) / constant)

    check(scaled, W, X, regions=2, host_ops=["multiply", "abs", "divide"], tolerance=2e-2)


def test_fine_for_three_calls_and_overflowing_on_the_fourth(caplog):
    def function(p, x):
        return into_a_dot(jnp.sqrt(jnp.square(x @ p["w"]) + 1))

    jitted, params = jax.jit(function), on_npu(PARAMS)
    assert [right(jitted, params, X * scale) for scale in (1, 1.1, 0.9, 1000, 1)] == [False] * 3 + [True, False]
    (warning,) = caplog.messages
    line = f"test_half_precision.py:{function.__code__.co_firstlineno + 1}"
    assert line in warning and "beyond half precision" in warning
    assert [(f["source"], f["calls"]) for f in jax_npu.explain(jitted, params, X).to_dict()["fallbacks"]] == [(line, 1)]


@pytest.mark.thinned
@pytest.mark.parametrize("verify", ["auto", "off"])
@pytest.mark.parametrize("scale", [np.nan, np.inf, 1e6, 1e-7])
def test_inputs_that_half_precision_cannot_hold(scale, verify, monkeypatch):
    monkeypatch.setenv("JAX_NPU_VERIFY", verify)
    function, w = jax.jit(lambda w, x: jax.nn.relu(x @ w)), jax_npu.freeze(W)
    assert [right(function, w, X * np.float32(s)) for s in (1, scale, 1)] == [False, True, False]


# What reaches infinity, and the one element of its input that makes it do so.
INFINITIES = {
    "exponential": (lambda y: jnp.log(2 + jnp.exp(y)), 20),
    "logarithm": (lambda y: jnp.tanh(jnp.log(y) / 1e4), 0),
    "quotient": (lambda y: jnp.tanh(-1 / y), 0),
    "isfinite": (lambda y: jnp.where(jnp.isfinite(z := 1 / y), z / 1e4, 1), 0),
}


@pytest.mark.parametrize("name", INFINITIES)
def test_an_infinity_inside_is_seen_without_a_comparison(name, monkeypatch):
    monkeypatch.setenv("JAX_NPU_VERIFY", "off")
    inner, value = INFINITIES[name]
    function, x = jax.jit(lambda x: into_a_dot(inner(into_a_dot(x)))), 1 + np.abs(X)
    odd = x.copy()
    odd[3, 5] = value
    assert [right(function, each) for each in (x, odd)] == [False, True]


OFFENDERS = {
    "overflow": (lambda y: jnp.log(jnp.exp(5 * y) + 1e3), {"exponential", "add", "log"}),
    "underflow": (lambda y: (y * 1e-4 * y * 1e-4 * y) * 1e4 * y * 1e4, {"multiply"}),
    "cancellation": (lambda y: jnp.sqrt(y * y + 4e4) - 200, {"sqrt", "subtract"}),
}


@pytest.mark.parametrize("name", OFFENDERS)
def test_a_region_that_keeps_failing_is_split_around_the_offending_ops(name, caplog):
    offender, expected = OFFENDERS[name]
    function, params = jax.jit(lambda p, x: offender(x @ p["w"]) @ p["w"]), on_npu(PARAMS)
    fallbacks = [right(function, params, X) for _ in range(8)]
    assert fallbacks[:3] == [True] * 3 and fallbacks[-2:] == [False] * 2
    plan = jax_npu.explain(function, params, X).to_dict()
    assert (len(plan["regions"]), plan["offloaded_flops_fraction"]) == (2, 1)
    assert {op["op"] for op in plan["host_ops"] if "kept failing" in op["reason"]} >= expected
    assert len(caplog.messages) == 1


def test_tiny_gradients():
    gradient = jax.jit(jax.grad(lambda w, x, scale: scale * jnp.tanh(x @ w).sum()))
    assert [right(gradient, W, X, np.float32(scale)) for scale in (1, 1e-8)] == [False, False]


def test_strict_makes_it_an_error(monkeypatch):
    monkeypatch.setenv("JAX_NPU_STRICT", "1")
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"JAX_NPU_STRICT.*test_half_precision.py.*beyond half"):
        jax.jit(lambda w, x: jnp.tanh(x @ w))(on_npu(W), X * 1e6).block_until_ready()


def test_a_device_error_inside_a_loop_with_donated_buffers(caplog):
    def steps(p, state):
        return jax.lax.fori_loop(0, 5, lambda _, h: jnp.tanh(h @ p["w"] + p["b"]), state)

    function, params, state = jax.jit(steps, donate_argnums=1), on_npu(PARAMS), on_npu(X) + 0
    _plugin.inject_device_error(3)
    with counting() as grown:
        actual = function(params, state)
    assert (grown["region_calls"], grown["host_fallbacks"], state.is_deleted()) == (5, 1, True)
    assert_close(actual, on_cpu(steps, PARAMS, X), 2e-2)
    assert "the device failed" in caplog.text


@pytest.mark.thinned
@pytest.mark.parametrize(
    "normalise",
    [
        lambda y: y / jnp.maximum(jnp.linalg.norm(y, axis=1, keepdims=True), 1e-4),
        lambda y: y / (jnp.linalg.norm(y, axis=1, keepdims=True) + 1e-4),
        lambda y: y * jax.lax.rsqrt(jnp.maximum((y * y).sum(1, keepdims=True), 1e-12)),
    ],
)
def test_the_length_of_a_tiny_or_a_huge_row(normalise):
    x = X * np.array([1e-4, 1e3, *[1] * 6], np.float32)[:, None]
    check(lambda w, x: into_a_dot(normalise(x @ w)), W, x, host_ops=[], tolerance=2e-2)
