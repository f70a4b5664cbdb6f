"""A cache that is cut apart, written to and stacked again is written in place."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_npu.compiler.hlo.groups import WRITES
from jax_npu.compiler.hlo.program import viewed
from rewriting import cases, compared
from support import normal

STACK, ROWS = normal(2, 2, 2, 5, 3), normal(2, 2, 3, seed=1)  # Batch, layer, key or value, position and feature.
CALLS = [(STACK, ROWS, np.int32(at)) for at in (0, 2, 4, 5, -1, -9, 2**31 - 1)]

LAYER_WRITES = {
    "window": lambda x, rows, at: lax.dynamic_update_slice(x, rows, (0, at, 0)),
    "part of a row": lambda x, rows, at: lax.dynamic_update_slice(x, rows[:1, :1, :2], (1, at, at)),
    "row": lambda x, rows, at: x.at[:, at].set(rows[:, 0]),
    "listed": lambda x, rows, at: x.at[:, at + jnp.array([0, 2])].set(rows),
    "ring": lambda x, rows, at: x.at[jnp.arange(2)[:, None], (at + jnp.arange(4).reshape(2, 2)) % 5].set(rows),
    "vmap": lambda x, rows, at: jax.vmap(lambda *y: lax.dynamic_update_slice(*y[:2], (y[2], 0)))(
        x, rows, at + jnp.arange(2)
    ),
    "transposed window": lambda x, rows, at: lax.dynamic_update_slice(x.T, rows.T, (0, at, 0)).T,
    "transposed row": lambda x, rows, at: x.T.at[:, at].set(rows[:, 0].T).T,
    "extra axis": lambda x, rows, at: x[None].at[0, :, at].set(rows[:, 0])[0],
    "twice": lambda x, rows, at: x.at[:, at].set(rows[:, 0]).at[:, 2].set(rows[:, 1]),
}
window = LAYER_WRITES["window"]


def nested(stack, rows, at, write=window):
    layers = ([write(stack[:, i][:, j], rows + 2 * i + j, at) for j in range(2)] for i in range(2))
    return jnp.stack([jnp.stack(pair, 1) for pair in layers], 1)


def is_in_place(function):
    program = compared("write-in-place", function, *CALLS)
    return viewed(program.main.results[0], WRITES) is program.main.arguments[0] and all(
        x.name != "concatenate" for op in program.main.ops if op.name in WRITES for x in op.inputs[:1]
    )


@cases(LAYER_WRITES)
def test_each_write_is_made_on_the_stack(case):
    assert is_in_place(lambda *arguments: nested(*arguments, case))


def keys(stack, rows, at, layer):
    """The layer, with new keys."""
    return stack[:, layer].at[:, 0, at].set(rows[:, layer])


def put_back(stack, rows, at):
    for layer in (1, 0):
        stack = stack.at[:, layer].set(keys(stack, rows, at, layer))
    return stack


def halves(stack, rows, at):
    return jnp.concatenate([stack[..., :2, :].at[..., at, :].set(1), stack[..., 2:, :]], 3)


STACKINGS = {  # Each function, and whether it can be done in place.
    "put back": (put_back, True),
    "into zeros": (lambda *x: jnp.zeros_like(x[0]).at[:, 1].set(keys(*x, 1)).at[:, 0].set(keys(*x, 0)), True),
    "concatenated": (lambda *x: jnp.concatenate([keys(*x, 0)[:, None], x[0][:, 1:]], 1), True),
    "moved axis": (lambda *x: jnp.moveaxis(jnp.stack([keys(*x, 0), keys(*x, 1)]), 0, 1), True),
    "two steps": (lambda stack, rows, at: nested(nested(stack, rows, at), -rows, at + 1), True),
    "another axis": (lambda *x: jnp.stack([keys(*x, 0), keys(*x, 1)], 2), False),
    "another order": (lambda *x: jnp.stack([keys(*x, 1), keys(*x, 0)], 1), False),
    "one layer twice": (lambda *x: jnp.zeros_like(x[0]).at[:, 0].set(keys(*x, 0)).at[:, 0].set(keys(*x, 0)), False),
    "a write that one layer lacks": (lambda x, _, at: jnp.stack([x.at[..., at, :].set(1)[:, 0], x[:, 1]], 1), False),
    "a position within a slice": (halves, False),
    "an added row": (lambda *x: nested(*x, lambda y, rows, at: y.at[:, at].add(rows[:, 0])), False),
    "a write that may not happen": (lambda *x: nested(*x, lambda *y: jnp.where(y[2] > 1, window(*y), y[0])), False),
    "a layer that may not exist": (lambda *x: nested(*x, lambda y, rows, at: y[None].at[at].set(rows[0, 0])[0]), False),
}


@cases(STACKINGS)
def test_only_the_same_stack_is_written_in_place(case):
    function, expected = case
    assert is_in_place(function) == expected


def test_a_write_that_is_undone_stays_undone():
    def undone(stack, rows, at):
        return stack.at[..., at, :].set(1).at[:, 0].set(keys(stack, rows, at, 0))

    compared("write-in-place", undone, *CALLS)
