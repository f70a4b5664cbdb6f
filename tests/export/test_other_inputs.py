"""Inputs that differ in kind from the examples, which the check of an export therefore never sees."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from exported import assert_equal, exported_like_jax, on_cpu, run

RANDOM = np.random.default_rng(0)
X, W = RANDOM.standard_normal((8, 16), np.float32), RANDOM.standard_normal((16, 16), np.float32) / 4
MASK = (RANDOM.random((8, 16)) < 0.5).astype(np.float32)


def test_a_float_mask_may_hold_other_values_than_0_and_1():
    def fn(x, hidden, allowed):
        mild, hard = x @ W + hidden * -1e4, x @ W + hidden * -1e9
        return [jax.nn.softmax(y) for y in (mild, hard, jnp.where(allowed, hard, -jnp.inf))]

    others = ((X, hidden, X > -1) for hidden in (2 * MASK, 1e-4 * MASK))
    exported_like_jax(fn, (X, MASK, X > -2), *others)


def test_masked_logits_may_be_sorted_and_returned():
    def fn(x, allowed):
        masked, logits = jnp.where(allowed, x @ W, -jnp.inf), x @ W
        filtered = jnp.where(logits < lax.top_k(logits, 4)[0][:, -1:], -jnp.inf, logits)
        mild = jax.nn.log_softmax(jnp.where(allowed, logits, -1e4))
        return lax.top_k(masked, 3), masked.argmax(-1), jax.nn.softmax(masked), jax.nn.softmax(filtered), filtered, mild

    other = X[::-1], MASK > 0
    model = exported_like_jax(fn, (X, X > -1), other)
    assert_equal(run(model, *other, rounded=True)[3:4], on_cpu(fn, *other)[3:4], 2e-3)


def test_a_low_temperature_does_not_outweigh_a_mask():
    def fn(x, allowed, temperature):
        logits = x @ W - 60
        masked = jnp.where(allowed, logits, -jnp.inf), logits + (1.0 - allowed) * -1e9
        return [jax.nn.softmax(y / temperature) for y in masked], jax.nn.softmax(logits / temperature, where=allowed)

    model = exported_like_jax(fn, (X / 4, X > -1, 4.0))
    for temperature in np.float32([2e-3, 1e-5]):
        assert_equal(run(model, X, MASK > 0, temperature), on_cpu(fn, X, MASK > 0, temperature), 2e-2)


def test_floats_made_of_integers_do_not_wrap():
    def fn(a, b):
        total = a.astype(np.float32) + b.astype(np.float32)
        return total > a.astype(np.float32), total.astype(np.int32)

    large = np.int32([2 * 10**9, -17 * 10**8])
    exported_like_jax(fn, (np.int32([1, 2]), np.int32([3, -4])), (large, large))


def test_an_epsilon_keeps_its_value_in_f32_and_its_effect_in_f16():
    def fn(x):
        return x / jnp.maximum(jnp.abs(x).max(-1, keepdims=True), 1e-12)

    model = exported_like_jax(fn, (X,), (X * 1e-9,))
    assert_equal(run(model, 0 * X, rounded=True), on_cpu(fn, 0 * X))


def test_a_huge_bound_holds_when_it_and_a_fill_are_both_clamped():
    def fn(x, mask):
        peak = jnp.where(mask, x @ W, -1e9).max(-1)
        return peak < -1e8, peak >= -1e8

    empty = X > 9
    model = exported_like_jax(fn, (X, X > -1), (X, empty))
    assert_equal(run(model, X, empty, rounded=True), on_cpu(fn, X, empty))


def test_only_the_test_for_nan_in_a_softplus_is_dropped():
    def fn(a, b):
        return jnp.where(jnp.isnan(a), a, b), jnp.logaddexp(a, b), jax.nn.softplus(a)

    exported_like_jax(fn, (X[0, :3], X[1, :3]), (np.float32([np.nan, -np.inf, 1]), np.float32([1, -np.inf, 2])))


def test_small_angles_keep_their_digits():
    model = exported_like_jax(lambda p: jnp.sin(p * 3e-5), (np.int32([20_000, 30_000]),))
    assert_equal(run(model, np.int32([5, 90])), [np.sin(np.float32([5, 90]) * np.float32(3e-5))], 1e-3)


def test_a_sine_after_a_long_loop():
    def fn(x):
        x, _ = lax.fori_loop(0, 24, lambda _, s: (s[0] + s[1] / 64, s[1] - s[0] / 64), (x, x))
        return jnp.sin(x)

    exported_like_jax(fn, (X[0],), (X[1],))
