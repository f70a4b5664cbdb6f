"""What no comparison could see is kept off the device by its structure. So these tests turn comparisons off."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jax_npu
from jax_npu.runtime.guard.comparison import relative_error
from support import check, counting, normal, on_cpu, on_npu

W, X, Y = normal(16, 16, scale=0.25), normal(8, 16), normal(8, 16, seed=1)
PARAMS = {"w": W, "b": normal(16)}


pytestmark = pytest.mark.usefixtures("unchecked_half_precision")


def wholly_on_the_device(function, *args):
    """Returns the result, after asserting that the device did every dot."""
    placed = on_npu(args)
    with counting() as grown:
        actual = np.asarray(jax.jit(function)(*placed))
    assert grown["device_flops"] >= 0.95 * jax_npu.explain(function, *placed).to_dict()["total_flops"] > 0
    assert not grown["host_fallbacks"]
    return actual


def gradient(w, x):
    return jax.grad(lambda w: jnp.mean((jnp.tanh(x @ w) - Y) ** 2))(w)


def sgd(w, x):
    return w - 1e-3 * gradient(w, x)


def two_adam_steps(w, x):
    state = (adam := optax.adam(1e-5)).init(w)
    for _ in range(2):
        change, state = adam.update(gradient(w, x), state)
        w = w + change
    return w


def runge_kutta(h, x):
    slope = jnp.tanh(h @ W)
    return h + 1e-5 * (slope + jnp.tanh((h + 2e-5 * slope) @ W))


UPDATES = {
    "sgd": sgd,
    "decayed": lambda w, x: (1 - 1e-5) * w + gradient(w, x) * -1e-3,
    "clipped": lambda w, x: jnp.clip(sgd(w, x), -9, 9),
    "transposed": lambda w, x: (w.T - 1e-3 * gradient(w, x).T).T,
    "rate-before-the-dot": lambda w, x: w - (1e-4 * x.T) @ (x @ w - Y) / 8,
    "read-by-later-dots": lambda w, x: sgd(sgd(sgd(w, x), x), x),
    "in-a-loop": lambda w, x: lax.fori_loop(0, 3, lambda _, w: sgd(sgd(w, x), x), w),
    "in-a-branch": lambda w, x: lax.cond(x[0, 0] > 99, lambda: w, lambda: sgd(w, x)),
    "adam": two_adam_steps,
    "euler": lambda h, x: h + 1e-5 * jnp.tanh(h @ W),
    "euler-without-a-rate": lambda h, x: (h := h + h @ (W / 1e4)) + h @ (W / 1e4),
    "as-a-factor": lambda h, x: h * (1 + 1e-4 * jnp.tanh(h @ W)),
    "as-an-exponential": lambda h, x: h * jnp.exp(1e-4 * jnp.tanh(h @ W)),
    "as-a-gate": lambda h, x: (1 - (z := 2e-4 * jax.nn.sigmoid(h @ W))) * h + z * W,
    "runge-kutta": runge_kutta,
    "packed-state": lambda h, x: jnp.concatenate([h[:8] + 1e-5 * (h[8:] @ W), h[8:] - 1e-5 * (h[:8] @ W)]),
    "running-mean": lambda mean, x: mean + (x.T @ x / 8 - mean) / 1e4,
    "moving-average": lambda mean, x: 0.9999 * mean + 1e-4 * (x.T @ x),
}


@pytest.mark.parametrize("name", UPDATES)
def test_a_small_change_is_added_in_f32(name):
    start = normal(16, 16, seed=2, scale=0.25)
    actual, expected = wholly_on_the_device(UPDATES[name], start, X), np.asarray(on_cpu(UPDATES[name], start, X))
    assert relative_error(expected, start) < 2e-3  # Half precision would lose much of this change.
    assert relative_error(actual - start, expected - start) < 0.02


def gram(x):
    return x @ x.T + 1e-3 * np.eye(8, dtype=np.float32)


FACTORISED = {
    "cholesky": lambda x: jnp.linalg.cholesky(jnp.exp(gram(x) / 16) + np.eye(8)),
    "solve": lambda x: jnp.linalg.solve(gram(x), Y),
    "right-hand side": lambda x: jax.scipy.linalg.solve_triangular(np.triu(W) + np.eye(16), (x @ W).T),
    "eigenvalues": lambda x: jnp.linalg.eigvalsh(gram(x)),
    "least squares": lambda x: jnp.linalg.lstsq(x @ W, Y)[0],
    "determinant": lambda x: jnp.linalg.slogdet(gram(x))[1],
    "summed in a loop": lambda x: jnp.linalg.inv(lax.fori_loop(0, 2, lambda i, total: total + gram(x + i), gram(Y))),
    "solved in a loop": lambda x: lax.scan(lambda a, _: (a + 1, jnp.linalg.inv(a)), gram(x), length=2)[1],
    "in a branch": lambda x: jnp.linalg.inv(lax.cond(x[0, 0] > 99, lambda: np.eye(8, dtype="f"), lambda: gram(x))),
}


def reasons_of_dots(function, *args):
    host_ops = jax_npu.explain(function, *on_npu(args)).to_dict()["host_ops"]
    return " ".join(op["reason"] for op in host_ops if op["flops"])


@pytest.mark.parametrize("name", FACTORISED)
def test_the_last_dot_before_a_factorisation_is_in_f32(name):
    check(FACTORISED[name], X, regions=0, tolerance=1e-5)
    assert "a factorisation or a solve" in reasons_of_dots(FACTORISED[name], X)


def test_earlier_and_later_dots_of_a_factorisation_stay_on_the_device():
    plan = jax_npu.explain(lambda w, x: jnp.linalg.cholesky(gram(x @ w)) @ x, W, X).to_dict()
    assert (len(plan["regions"]), sum(bool(op["flops"]) for op in plan["host_ops"])) == (2, 1)


LABELS = np.arange(5000) % 3 // 2
COUNTS = {
    "one-hot": lambda ids: jax.nn.one_hot(ids, 4).T @ jax.nn.one_hot(ids, 4),
    "masks": lambda ids: jnp.where(ids[None] == 0, 1.0, 0.0) @ (1 - (ids[:, None] > 0).astype(jnp.float32)),
    "signs": lambda ids: jnp.sign(ids[None] - 2.5) @ jnp.ones((5000, 2)),
    "looked up": lambda ids: jax.nn.one_hot(ids, 2) @ (ids[:4].reshape(2, 2) + 30001).astype(jnp.float32),
    "paths": lambda ids: jnp.linalg.matrix_power((ids[:3481].reshape(59, 59) == 0).astype(jnp.float32), 3),
}


@pytest.mark.parametrize("name", COUNTS)
def test_counts_are_exact(name):
    np.testing.assert_array_equal(jax.jit(COUNTS[name])(on_npu(LABELS)), on_cpu(COUNTS[name], LABELS))
    assert "whole numbers" in reasons_of_dots(COUNTS[name], LABELS)


def test_counts_that_f16_holds_stay_on_the_device():
    check(COUNTS["one-hot"], LABELS[:2048], tolerance=0)


BASELINE = np.linspace(1000, 3000, 16, dtype=np.float32)
CANCELLATIONS = {
    "mean": lambda x: x - x.mean(0),
    "standardised": lambda x: jax.nn.standardize(x, 0, algorithm="stable"),
    "constant": lambda x: (x - BASELINE) / 2,
    "negative-constant": lambda x: x + -BASELINE,
    "scale-and-shift": lambda x: x * 4 + BASELINE * -4,
    "differences": lambda x: jnp.diff(x, axis=0),
    "returns": lambda x: 1e3 * (x / x[:1] - 1),
    "log-returns": lambda x: 1e3 * jnp.diff(jnp.log(x), axis=0),
    "from-integers": lambda x: (x * 16).astype(jnp.int32).astype(jnp.float32) - BASELINE * 16,
}


@pytest.mark.parametrize("name", CANCELLATIONS)
def test_an_offset_is_subtracted_where_the_input_is_exact(name):
    def model(p, x):
        return jnp.tanh(CANCELLATIONS[name](x) @ p["w"] + p["b"])

    actual = wholly_on_the_device(model, PARAMS, BASELINE + X)
    assert relative_error(actual, np.asarray(on_cpu(model, PARAMS, BASELINE + X)), 0) < 0.01


def test_an_offset_is_restored_in_f32():
    def forecast(p, x):
        mean = x.mean(-1, keepdims=True)
        return (x - mean) @ p["w"] + p["b"] + mean

    actual = wholly_on_the_device(forecast, PARAMS, 2000 + X)
    assert relative_error(actual - 2000, np.asarray(on_cpu(forecast, PARAMS, 2000 + X)) - 2000) < 0.01


FREQUENCIES = (1e4 ** -(np.arange(16) / 16)).astype(np.float32)
ANGLES = {
    "product": lambda t: t[:, None] * FREQUENCIES,
    "einsum": lambda t: jnp.einsum("t,f->tf", t, FREQUENCIES),
    "matmul": lambda t: (FREQUENCIES[None, :, None] @ t[None, None]).transpose(0, 2, 1)[0],
    "doubled": lambda t: jnp.tile(t[:, None] @ FREQUENCIES[None, :8], 2) / 2,
    "two-coordinates": lambda t: jnp.stack([t, t // 7], 1) @ np.stack([FREQUENCIES, FREQUENCIES[::-1]]),
}


@pytest.mark.parametrize("name", ANGLES)
def test_rotary_angles_at_any_position(name, monkeypatch):
    monkeypatch.setenv("JAX_NPU_STRICT", "1")

    def model(p, x, positions):
        angles, y = ANGLES[name](positions.astype(jnp.float32)), x @ p["w"] + p["b"]
        return (y * jnp.cos(angles) + y[:, ::-1] * jnp.sin(angles)) @ p["w"] @ p["w"] @ p["w"]

    args = PARAMS, X, 100_000 + np.arange(8)
    with counting() as grown:
        actual = np.asarray(jax.jit(model)(*on_npu(args)))
    assert (grown["region_calls"], grown["host_fallbacks"]) == (1, 0)
    assert relative_error(actual, np.asarray(on_cpu(model, *args)), 0) < 0.02


@pytest.mark.parametrize("step", [jnp.floor, jnp.ceil, jnp.round])
def test_a_step_after_a_network_sees_its_offset_in_f32(step):
    def fraction(p, x):
        place = 1000 + np.arange(16, dtype=np.float32) + jnp.tanh(x @ p["w"] + p["b"]) / 8 + 0.25
        return place - step(place)

    assert relative_error(wholly_on_the_device(fraction, PARAMS, X), np.asarray(on_cpu(fraction, PARAMS, X))) < 0.01


TAILS = {
    "log-of-softmax": lambda y: jnp.log(jax.nn.softmax(5 * y) + 1e-12),
    "clipped": lambda y: jnp.log(jnp.clip(jax.nn.softmax(5 * y), 1e-10, 1)),
    "complement": lambda y: jnp.log(1 - jax.nn.sigmoid(2 * y) + 1e-7),
    "threshold": lambda y: jnp.where(jax.nn.sigmoid(y + 9) > 0.9999, y + 0.25, 0),
    "truncated": lambda y: (y * 100 + 30000).astype(jnp.int32) - 30000.0,
    "remainder": lambda y: (y / 16 + 3000.5) % 1,
}


@pytest.mark.parametrize("name", TAILS)
def test_the_host_magnifies_no_rounding_but_that_of_the_last_dot(name):
    def model(p, x):
        return TAILS[name](x @ p["w"] + p["b"])

    assert relative_error(wholly_on_the_device(model, PARAMS, X), np.asarray(on_cpu(model, PARAMS, X))) < 0.01


def test_the_gradient_of_a_guarded_logarithm_is_right_on_every_call():
    labels = np.eye(16, dtype=np.float32)[:8]
    gradient = jax.jit(jax.grad(lambda w, x: -(labels * jnp.log(jax.nn.softmax(6 * x @ w) + 1e-10)).sum()))
    with counting() as grown:
        for x in (normal(8, 16, seed=seed) for seed in range(3)):
            assert relative_error(np.asarray(gradient(*on_npu((W, x)))), np.asarray(gradient(W, x))) < 0.02
    assert grown["device_flops"]
