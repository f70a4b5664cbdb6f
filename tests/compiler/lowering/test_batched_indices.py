"""Windows and sums at indices that differ between the members of a batch."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from rewriting import cases
from support import check, normal

IDS = np.random.default_rng(0).integers(-3, 12, (3, 9), np.int32)  # Some are out of range.


def gradient(pick):
    return lambda x, ids: jax.grad(lambda x: jnp.sum(pick(x, ids) ** 2))(x)


def windows(x, ids):
    return jax.vmap(lambda x, at: lax.dynamic_slice(x, (at[0], at[1]), (4, 3)))(x, ids)


def wide(x):
    return jnp.tanh(x @ normal(8, 5000))


BETWEEN_DOTS = {
    "windows of rows": jax.vmap(lambda x, ids: lax.dynamic_slice_in_dim(x, ids[0], 4)),
    "windows along two axes": windows,
    "windows at known places": lambda x, ids: windows(x, IDS),
    "segment sums": jax.vmap(lambda x, ids: jax.ops.segment_sum(x, ids, 5)),
    "segment sums, mapped over the second axis": jax.vmap(lambda x, ids: jax.ops.segment_sum(x, ids, 5), 1),
    "the gradient of one pick": gradient(lambda x, ids: jnp.take_along_axis(x, ids[..., None] % 8, -1)),
    "of picks along the first axis": gradient(lambda x, ids: jnp.take_along_axis(x[..., 0], ids[:2] % 3, 0)),
    "of picks by arange": gradient(lambda x, ids: x[0][jnp.arange(9), ids[0] % 8]),
    "of a pick among many": gradient(lambda x, ids: jnp.take_along_axis(wide(x[0]), ids[:2].T % 9 * 600, -1)),
}


@cases(BETWEEN_DOTS)
def test_it_does_not_split_a_region(case):
    def function(x, ids):
        y = case(jnp.tanh(x @ normal(8, 8, scale=0.3)), ids)
        return y @ normal(y.shape[-1], 2)

    check(function, normal(3, 9, 8), IDS)
