"""Summing the gradients that come from dots before any other."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest

from jax_npu.compiler.hlo.program import downstream
from rewriting import compared
from support import normal

rewritten = partial(compared, "add-gradients-apart")
STACK, X = normal(3, 8, 8, scale=0.3), normal(4, 8)


@pytest.mark.parametrize(("uses", "is_regrouped"), [(1, False), (3, True)])
def test_the_gradients_from_dots_are_summed_before_any_other(uses, is_regrouped):
    def loss(x, w, c):
        return sum(jnp.tanh(x @ w[i]).sum() for i in range(uses)) + (x * c).sum()

    program = rewritten(jax.grad(loss), (X, STACK, X[::-1]), tolerance=1e-6)
    after_a_dot = downstream(program.main.ops, [op for op in program.main.ops if op.is_dot])
    (total,) = program.main.results
    assert [x.name == "add" for x in total.inputs if x in after_a_dot] == [is_regrouped]
