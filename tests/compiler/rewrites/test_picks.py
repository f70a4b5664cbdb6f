"""Picking rows before the ops that follow a last dot."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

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
