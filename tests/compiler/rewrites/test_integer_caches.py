"""An int8 cache is converted to floats before its new rows are written."""

import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_npu.compiler.hlo.groups import WRITES
from rewriting import cases, compared
from support import normal

CACHE, X = np.int8(normal(2, 5, 3) * 40), normal(3, 3) * 9

READS = {  # What is converted, and how many writes of floats that makes.
    "window": (lambda cache, row, at: lax.dynamic_update_slice(cache, row[None, :1], (1, at, 0)), 1),
    "layer of a stack": (lambda cache, row, at: cache[1].at[at].set(row[0]).T, 1),
    "two writes": (lambda cache, row, at: cache.at[0, at].set(row[0]).at[1, at].set(row[1])[1], 2),
    "a sum that wraps": (lambda cache, row, at: cache.at[0, at].add(row[0]), 0),
    "a row that no dot makes": (lambda cache, row, at: cache.at[0, at].set(7), 0),
}


@cases(READS)
def test_integer_caches(case):
    read, writes = case

    def step(cache, x, at):
        levels = read(cache, jnp.round(x @ x).astype(np.int8), at)
        return levels, levels.astype(np.float32), levels.astype(jnp.bfloat16)

    calls = [(CACHE, x, np.int32(at)) for x, at in ((X, 0), (X, 4), (X, 5), (X, -9), (X * np.nan, 1))]
    program = compared("convert-before-writes", step, *calls)
    assert sum(op.name in WRITES and op.dtype == np.float32 for op in program.main.ops) == writes
