"""Summing a residual stream's changes apart from its input."""

from functools import partial

import jax.numpy as jnp

from rewriting import cases, compared
from support import normal

rewritten = partial(compared, "add-changes-apart")
STACK, X = normal(3, 8, 8, scale=0.3), normal(4, 8)


def stream(step, count):
    def function(w, x):
        states = [x]
        for index in range(count):
            states.append(step(states[-1], jnp.tanh(states[-1] @ w[index % 3])))
        return states[-1], states[count // 2]

    return function


STREAMS = {  # Each, and whether its changes are summed apart.
    "plain": (stream(lambda x, change: x + change, 12), True),
    "change first, with a bias": (stream(lambda x, change: change + x + X[0], 12), True),
    "short": (stream(lambda x, change: x + change, 4), False),
    "doubled": (stream(lambda x, change: (y := x + change) + y, 12), True),
    "subtracted": (stream(lambda x, change: change - x, 12), False),
    "small steps": (stream(lambda x, change: x + 1e-5 * change, 12), False),
}


@cases(STREAMS)
def test_the_changes_of_a_long_stream_are_summed_apart(case):
    function, fires = case
    program = rewritten(function, (STACK, X), (STACK, 1e3 * X), tolerance=1e-5)
    assert any(op.may_return_rounded for op in program.main.ops) == fires
