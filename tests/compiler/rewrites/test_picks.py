"""Picking rows before the ops that follow a last dot."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_npu.compiler.hlo.program import downstream
from rewriting import cases, compared
from support import normal

rewritten = partial(compared, "pick-rows-first")


def logits_computed(program):
    """How many elements the largest op after the last dot has, but for broadcasts and the pick itself."""
    last = downstream(program.main.ops, [op for op in program.main.ops if op.is_dot][-1:])
    return max(op.size for op in last if not op.is_dot and op.name != "broadcast_in_dim")


PICKS = {  # Each, and whether the pick moves.
    "bias": (lambda y, at: (y + 1)[:, -1], True),
    "capped, at an index": (lambda y, at: (3 * jnp.tanh(y / 3))[:, at], True),
    "log-softmax": (lambda y, at: jax.nn.log_softmax(y)[:, at], True),
    "gathered": (lambda y, at: jnp.where(y > 0, y, y / 2).at[:, jnp.array([at, 2])].get(mode="clip"), True),
    "strided": (lambda y, at: jax.nn.softmax(y)[:, 1::3], True),
    "rows that a softmax mixes": (lambda y, at: jax.nn.softmax(y, 1)[:, -1], False),
    "classes of a softmax": (lambda y, at: jax.nn.softmax(y)[..., :2], False),
    "rows that are reversed": (lambda y, at: jnp.tanh(y)[:, ::-1][:, at], False),
    "rows that are read again": (lambda y, at: ((z := jnp.tanh(y))[:, -1], z), False),
    "sums that are read along another axis too": (
        lambda y, at: ((e := jnp.exp(y @ y.mT)) / (sums := e.sum(2))[..., None] / sums[:, None])[:, :2],
        False,
    ),
    "a mean over the batch": (lambda y, at: (y - y.mean(0))[1], False),
}


@cases(PICKS)
def test_rows_are_picked_before_what_treats_them_apart(case):
    pick, moves = case
    calls = [(normal(8, 5), normal(2, 6, 8), np.int32(at)) for at in (3, -1, 99)]
    program = rewritten(lambda w, x, at: pick(x @ w, at), *calls, tolerance=1e-6)
    assert (logits_computed(program) < 2 * 6 * 5) == moves


def next_step(y, w):
    return w.T[lax.top_k(jnp.tanh(y)[:, -1], 2)[1]] @ w


ROWS = {  # Each, and how many logits the first dot computes.
    "the last, for a sort": (lambda y, w, at: jnp.sort(y[:, -1]), 10),
    "before another step": (lambda y, w, at: next_step(y, w), 10),
    "twice": (lambda y, w, at: lax.slice_in_dim(lax.slice_in_dim(y, 1, 2), 2, 3, axis=1), 5),
    "reshaped": (lambda y, w, at: y.reshape(12, 5)[at], 5),
    "one for each sequence": (lambda y, w, at: (y + w[0])[jnp.arange(2), at - jnp.arange(2)], 10),
    "along an axis": (lambda y, w, at: jnp.take_along_axis(y, jnp.full((2, 1, 1), at), 1), 10),
    "some classes": (lambda y, w, at: y[:, -1, :2], 60),
    "classes by a list": (lambda y, w, at: y[:, :1, jnp.arange(5) * at % 5] + y[:, 1:2], 60),
}


@cases(ROWS)
def test_a_last_dot_computes_only_the_rows_that_are_read(case):
    pick, size = case
    calls = [(normal(8, 5), normal(2, 6, 8), np.int32(at)) for at in (3, -1, 99)]
    program = rewritten(lambda w, x, at: pick(x @ w, w, at), *calls, tolerance=1e-6)
    assert next(op.size for op in program.main.ops if op.is_dot) == size


def test_a_pick_in_a_loop_leaves_a_dot_before_the_loop():
    def function(w, x):
        table = x @ w
        return lax.fori_loop(0, 9, lambda _, h: table[jnp.argmax(w @ h)], w[0])

    program = rewritten(function, (normal(8, 5), normal(8, 8)), tolerance=1e-6)
    assert sorted(op.size for op in program.main.all_ops() if op.is_dot) == [8, 40]
