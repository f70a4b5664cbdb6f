"""Projecting a recurrent layer's inputs before its loop."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from rewriting import cases, compared, count
from support import normal

rewritten = partial(compared, "hoist-input-projections")

CELL = normal(8, 4, scale=0.3)


def recurrence(cell=lambda w, h, x: x @ w[:4] + h @ w[4:], pick=lambda xs, i, h: xs[i]):
    def function(w, xs, order):
        return lax.scan(lambda h, i: (h := jnp.tanh(cell(w, h, pick(xs, i, h))), h), jnp.ones_like(xs[0]), order)

    return function


def is_projected(program):
    return count(program)["while"] == 1 and any(op.is_dot for op in program.main.ops)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.uint32, np.int64, np.uint64])
def test_a_recurrence_with_any_index(dtype):
    limits = np.iinfo(dtype)
    order = np.array([2, 0, limits.max, limits.min, limits.max // 2 + 2, 9], dtype)
    pick = partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
    with jax.enable_x64(limits.bits == 64):
        function = recurrence(pick=lambda xs, i, h: pick(xs, i))
        assert is_projected(rewritten(function, (CELL, normal(6, 300, 4), order), tolerance=1e-5))


RECURRENCES = {  # Each function, and whether its inputs are projected before the loop.
    "negative indices": (recurrence(), True),
    "joined": (recurrence(lambda w, h, x: jnp.concatenate([h, x], 1) @ w), True),
    "weights first": (
        recurrence(lambda w, h, x: lax.dot_general(w[:4], x, (([0], [1]), ([], []))).T + h @ w[4:]),
        True,
    ),
    "through integers": (recurrence(pick=lambda xs, i, h: xs[i].astype(np.int8).astype(np.float32)), True),
    "picked by the state": (recurrence(pick=lambda xs, i, h: xs[h.argmax() % 4]), True),
    "a changing sequence": (recurrence(pick=lambda xs, i, h: (xs + h)[i]), False),
    "changing weights": (recurrence(lambda w, h, x: x @ (w[:4] + h) + x @ h), False),
    "weights from a branch": (
        recurrence(lambda w, h, x: x @ lax.cond(h[0, 0] > 0, lambda: h, lambda: -h) + x @ h),
        False,
    ),
    "along another axis": (recurrence(pick=lambda xs, i, h: xs[:, i]), False),
    "joined along the batch": (recurrence(lambda w, h, x: (jnp.concatenate([h, x]) @ w[4:])[2:6]), False),
    "batch axes": (recurrence(lambda w, h, x: jnp.einsum("bi,bi->b", x, w[:4]) + h @ w[4:]), False),
}


@cases(RECURRENCES)
def test_recurrences(case):
    function, is_hoisted = case
    xs = normal(4, 4, 4, scale=2)
    with_nan = np.where(np.arange(4)[:, None, None] == 1, np.nan, xs)  # The order below never picks this step.
    order = np.int32([-1, 7, -9, 2])
    assert is_projected(rewritten(function, (CELL, xs, order), (CELL, with_nan, order), tolerance=1e-5)) == is_hoisted
