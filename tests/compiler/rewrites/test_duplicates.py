"""Merging ops that compute equal values."""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_npu.compiler.hlo.read import read_program
from jax_npu.jax_bridge import tracing
from rewriting import after, cases, compared, count

REWRITE = "merge-equal-values"
rewritten = partial(compared, REWRITE)

PAIRS = {  # Each pair of values, the op that gives them, and how many of that are left.
    "equal": (lambda i: [jnp.sin(i * 0.5), jnp.sin(i * 0.5)], "sine", 1),
    "other constants": (lambda i: [jnp.sin(i * 0.5), jnp.sin(i * 0.25)], "sine", 2),
    "signed zeros": (lambda i: [1 / (i * 0.0), 1 / (i * -0.0)], "divide", 2),
    "directions": (lambda i: [i < 1, i <= 1], "compare", 2),
    "order": (lambda i: [i - i.T, i.T - i], "subtract", 2),
    "axes": (lambda i: [i + lax.broadcasted_iota(i.dtype, i.shape, axis) for axis in (0, 1)], "iota", 2),
    "slices": (lambda i: [i[:1], i[1:]], "slice", 2),
    "signedness": (lambda i: [i.astype(np.int8), i.astype(np.uint8)], "convert", 2),
    "reducers": (lambda i: [i.max(0), i.min(0)], "reduce", 2),
    "equal reducers": (lambda i: [i.max(0), i.max(0)], "reduce", 1),
    "several results": (lambda i: [*lax.top_k(i, 1), *lax.top_k(i, 1), *lax.top_k(i, 2)], "result", 4),
    "comparators": (lambda i: [i.argmax(0), i.argmin(0), i.argmax(0)], "reduce", 2),
    "dots": (lambda i: [jnp.tanh(i / 99) @ (i / 9), jnp.tanh(i / 99) @ (i / 9)], "dot_general", 1),
    "complex constants": (lambda i: [i + np.complex64(1j), i + np.complex64(2j)], "add", 2),
    "branches": (lambda i: lax.cond(i[0, 0] > 0, lambda: i * i + 1, lambda: i * i), "multiply", 2),
    "trips": (lambda i: [i * i, lax.fori_loop(0, 2, lambda _, j: j * j, i)], "multiply", 2),
}


@cases(PAIRS)
def test_merging(case):
    function, name, left = case
    assert count(rewritten(function, (np.int32([[1, -2], [200, 0]]),)))[name] == left


def test_two_random_draws_are_not_merged():
    module, _ = tracing.lower(lambda n: [lax.rng_uniform(n, n + 9, (4,)) for _ in range(2)], (np.int32(0),), {})
    assert count(after(REWRITE, module))["rng"] == count(read_program(module))["rng"] == 2
