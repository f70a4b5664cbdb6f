"""A scaled int8 dot becomes a float one."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_npu.compiler.ir.types import FLOATS
from rewriting import cases, compared
from support import normal, on_the_host

rewritten = partial(compared, "scale-before-integer-dots")

SIGNS = [np.sign(normal(*shape)).astype(np.int8) for shape in ((8, 30), (30, 8))]  # Many sums tie, and many are 0.
W = normal(8, 8)
ODD_SCALES = np.float32([0, -0.0, np.inf, -np.inf, np.nan, 2.0**-100, 2.0**120, 0.3])


def int_dot(a, b, **options):
    return lax.dot(a, b, preferred_element_type=jnp.int32, **options)


def float_dots(program):
    return sum(op.is_dot and op.inputs[0].dtype in FLOATS for op in program.main.all_ops())


def elements(results):
    return list(results[0].ravel())


SCALINGS = {
    "columns": lambda y, s: y * s,
    "divided": lambda y, s: y / s,
    "rows": lambda y, s: y / s[:, None],
    "constants": lambda y, s: y / ODD_SCALES,
    "zero": lambda y, s: y / s[0],
    "both": lambda y, s: y.T / (s[:, None] * jnp.where(s < 1, 0.5, s)[::-1].clip(1)),
    "guarded": lambda y, s: y / jnp.maximum(s, np.finfo(np.float32).tiny),
}


@cases(SCALINGS)
def test_any_scale_of_an_int8_dot_gives_what_it_gave(case):
    def function(a, b, s):
        return case(int_dot(a, b), s)

    assert float_dots(rewritten(function, (*SIGNS, ODD_SCALES), tolerance=1e-6, parts=elements)) == 1


def by_a_step(x, largest):
    return jnp.round(x / (step := largest / 127)), lambda y: y * step


def by_a_gain(x, largest):
    return jnp.round(x * (gain := 127 / largest)).clip(-127, 127), lambda y: y / gain


def by_a_guarded_gain(x, largest):
    return jnp.round(x * (gain := jnp.where(largest > 0, 127 / largest, 1))), lambda y: y / gain


def scaled_twice(x, largest):
    return jnp.round(x / largest), lambda y: y / largest


def along_the_other_axis(x, largest):
    return jnp.round(x / largest.T), lambda y: y * largest


@pytest.mark.parametrize("quantise", [by_a_step, by_a_gain, by_a_guarded_gain, scaled_twice, along_the_other_axis])
def test_rows_of_zeros_infinities_and_nans_through_a_quantised_layer(quantise):
    def function(x, w, s):
        integers, restore = quantise(x, abs(x).max(1, keepdims=True))
        return restore(int_dot(integers.astype(jnp.int8), w)) * s

    x = normal(8, 8) * np.float32([1, 0, 1e-20, 1e20, 1, 1, 1, 1])[:, None]
    x[4:6, 0] = np.inf, np.nan
    assert float_dots(rewritten(function, (x, SIGNS[1][:8], normal(8)), tolerance=1e-5, parts=lambda ys: [*ys[0]])) == 1


def test_any_scale_of_an_int8_convolution():
    def function(x, kernel, s):
        return lax.conv(x, kernel, (1,), "SAME", preferred_element_type=jnp.int32) / s[:, None]

    arguments = SIGNS[0].reshape(2, 4, 30), SIGNS[1].reshape(-1, 4, 2)[:8], ODD_SCALES
    assert float_dots(rewritten(function, arguments, tolerance=1e-6, parts=elements)) == 1


def requantised(y):
    return int_dot(jnp.round(y * 100).astype(jnp.int8), SIGNS[1][:8]) * 0.01


ENDINGS = {  # What follows a scaled int8 dot, and how many float dots there are afterwards.
    "threshold": (lambda y: y > 0.2, 0),
    "equality": (lambda y: y == y.T, 0),
    "argmax": (lambda y: jax.nn.softmax(y).argmax(1), 0),
    "top_k": (lambda y: lax.top_k(y, 3), 0),
    "argsort": (jnp.argsort, 0),
    "round": (lambda y: jnp.round(y * 7.5), 0),
    "sign": (lambda y: jnp.sign(y - 0.2), 0),
    "remainder": (lambda y: y % 0.2, 0),
    "integers": (lambda y: (y * 15).astype(int), 0),
    "kept above a threshold": (lambda y: jnp.where(y > 0.2, y, 0), 0),
    "a choice for a later dot": (lambda y: jnp.asarray(W)[y.argmax(1)] @ W, 1),
    "matches for a later dot": (lambda y: jnp.where(y > 0.2, 1.0, 0) @ W, 1),
    "in a branch": (lambda y: lax.cond(SIGNS[0][0, 0] > 0, lambda: y > 0.2, lambda: y < 0.2), 0),
    "in a loop": (lambda y: lax.fori_loop(0, 2, lambda _, z: jnp.floor(z * 5), y), 0),
    "in a later trip": (lambda y: lax.fori_loop(0, 3, lambda _, c: (c[1], jnp.floor(c[0] * 5)), (W, y)), 0),
    "after a branch": (lambda y: lax.cond(SIGNS[0][0, 0] > 0, lambda: (W, -W), lambda: (-W, y))[1] > 0.2, 0),
    "beside a carry that decides": (
        lambda y: lax.fori_loop(0, 2, lambda _, c: (c[0] + y, jnp.floor(c[1] * 5)), (y, W)),
        1,
    ),
    "beside a result that decides": (
        lambda y: ((z := lax.cond(SIGNS[0][0, 0] > 0, lambda: (y, W), lambda: (-y, -W)))[0], z[1] > 0),
        1,
    ),
    "smooth": (lambda y: jax.nn.log_softmax(jax.nn.softplus(y)), 1),
    "an activation": (lambda y: jax.nn.leaky_relu(y) @ W, 2),
    "another layer": (requantised, 2),
    "a classifier": (lambda y: requantised(y).argmax(1), 2),
}


@cases(ENDINGS)
def test_an_int8_dot_before_a_decision_stays_exact(case):
    ending, dots = case
    assert float_dots(rewritten(lambda a, b: ending(int_dot(a, b) / 30), SIGNS, tolerance=1e-6)) == dots


KEPT = {
    "mapped, then ranked": lambda a, b: lax.map(lambda row: int_dot(row, b) / 30, a).argmax(1),
    "highest": lambda a, b: int_dot(a, b, precision="highest") / 30,
    "on the host": on_the_host(jax.jit(lambda a, b: int_dot(a, b) / 30)),
    "wrapping": lambda a, b: lax.dot(a * 100, b) / 30,
    "overflowing f16": lambda a, b: int_dot(a * 127, b * 127).astype(np.float16) / 30,
}


@cases(KEPT)
def test_other_int8_dots_are_kept(case):
    assert not float_dots(rewritten(case, SIGNS))
