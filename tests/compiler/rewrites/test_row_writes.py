"""A `where` that writes one row becomes a scatter."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rewriting import cases, compared, count
from support import normal

rewritten = partial(compared, "selects-to-scatters")

CACHE = np.where(normal(4, 4, 3) > 1, np.nan, normal(4, 4, 3))
ROW = np.where(normal(4, 1, 3) > 0, np.inf, normal(4, 1, 3))
POSITIONS = [[0, 1, 2, 3], [3, 3, 0, 0], [-1, 4, -4, 5], [4, -1, 2**31 - 1, -(2**31)], [-(2**31), 0, 0, 0]]

MASKS = {  # Each mask of the first two axes, and whether it is a write of rows.
    "one position": (lambda p: (jnp.arange(4) == p[0])[None], True),
    "a position each": (lambda p: p[:, None] == jnp.arange(4), True),
    "one hot": (lambda p: jax.nn.one_hot(p, 4) > 0, True),
    "constant counter": (lambda p: p[:, None] == np.arange(4), True),
    "positions that wrap": (lambda p: p.astype(np.uint8)[:, None] == np.arange(4, dtype=np.int32), True),
    "narrow": (lambda p: p.astype(np.int8)[:, None] == jnp.arange(4, dtype=np.int8), False),
    "unsigned": (lambda p: p.astype(np.uint32)[:, None] == jnp.arange(4, dtype=np.uint32), False),
    "shifted counter": (lambda p: p[:, None] == np.arange(1, 5), False),
    "along the same axis": (lambda p: (p == jnp.arange(4))[None], False),
    "all other rows": (lambda p: p[:, None] != jnp.arange(4), False),
    "all rows up to it": (lambda p: p[:, None] >= jnp.arange(4), False),
    "one hot above one": (lambda p: jax.nn.one_hot(p, 4) > 1, False),
    "along the rows' own axis": (lambda p: jnp.arange(4)[:, None] == p, False),
}


@cases(MASKS)
def test_row_writes(case):
    mask, is_a_write = case
    calls = [(CACHE, ROW, np.int32(positions)) for positions in POSITIONS]
    program = rewritten(lambda cache, row, p: jnp.where(mask(p)[..., None], row, cache), *calls)
    assert count(program)["scatter"] == is_a_write


@pytest.mark.parametrize("shape", [(), (4, 1, 1)])
def test_a_row_write_at_a_position_beyond_32_bits(shape):
    calls = [(CACHE, ROW, np.full(shape, position, np.int64)) for position in (1, 2**32 + 1, 1 - 2**32)]
    with jax.enable_x64():
        program = rewritten(lambda cache, row, p: jnp.where(jnp.arange(4)[:, None] == p, row, cache), *calls)
    assert count(program)["scatter"] == 1
