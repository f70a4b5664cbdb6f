"""Unrolling loops over layers."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_npu.jax_bridge import tracing
from rewriting import after, cases, compared, count
from support import normal, on_the_host

REWRITE = "unroll-layers"
rewritten = partial(compared, REWRITE)

STACK, X = normal(3, 8, 8, scale=0.3), normal(4, 8)


def layers(start, test, step=lambda i: i + 1):
    def function(w, x):
        return lax.while_loop(lambda c: test(c[0]), lambda c: (step(c[0]), jnp.tanh(c[1] @ w[c[0] % 3])), (start, x))

    return function


def with_noise(w, x):
    def layer(carry, weights):
        key, own = jax.random.split(carry[0])
        return (key, carry[1] @ weights + jax.random.uniform(own, x.shape)), None

    return lax.scan(layer, (jax.random.key(0, impl="rbg"), x), w)[0][1]


LOOPS = {  # Each function, and how many dots it has afterwards.
    "scan": (lambda w, x: lax.scan(lambda h, a: (h @ a, h), x, w, reverse=True), 3),
    "nested": (lambda w, x: lax.scan(lambda h, _: (lax.scan(lambda g, a: (g @ a, None), h, w)[0], h), x, length=2), 3),
    "beyond the stack": (lambda w, x: lax.fori_loop(-5, 5, lambda i, h: h @ w[i], x), 10),
    "up to the largest int8": (layers(np.int8(123), lambda i: i < 127), 4),
    "past the sign bit": (layers(np.uint32(2**31 - 2), lambda i: i < np.uint32(2**31 + 2)), 4),
    "a uint8 above 127": (layers(np.uint8(126), lambda i: i < 130), 4),
    "random": (with_noise, 3),
    "on the host": (on_the_host(jax.jit(layers(np.int32(0), lambda i: i < 3))), 0),
    "no trip": (layers(np.int32(3), lambda i: i < -1), 1),
    "inclusive": (layers(np.int32(0), lambda i: i <= 2), 1),
    "until it wraps": (layers(np.int8(125), lambda i: i > 0), 1),
    "bound on the left": (layers(np.int8(125), lambda i: lax.lt(np.int8(0), i)), 1),
    "in twos": (layers(np.int32(0), lambda i: i < 5, lambda i: i + 2), 1),
    "downwards": (layers(np.uint8(2), lambda i: i < 5, lambda i: i - 1), 1),
    "a second test": (layers(np.int32(0), lambda i: (i < 5) & (i != 2)), 1),
}


@cases(LOOPS)
def test_unrolling(case):
    function, dots = case
    assert count(rewritten(function, (STACK, X), tolerance=1e-6))["dot_general"] == dots


def test_a_loop_with_an_effect_is_not_unrolled():
    def function(w, x):
        return lax.scan(lambda h, a: (h @ a + lax.rng_uniform(0.0, 1.0, ()), None), x, w)[0]

    assert count(after(REWRITE, tracing.lower(function, (STACK, X), {})[0]))["while"] == 1
