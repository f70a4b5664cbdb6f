"""Holds a value that half precision cannot, as a table of the few f32 numbers that it can be.

`where(a, 0, -1e9) + where(b, 0, -inf)` is a table of 2 by 2 numbers, which a and b index. Arithmetic on tables is done
while compiling, in f32, so it has JAX's rounding, overflow and NaN. The model holds only the indices.
"""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from jax_npu.compiler.ir import builders, ops
from jax_npu.compiler.ir.builders import add, elementwise, multiply
from jax_npu.compiler.ir.graph import Unsupported
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import F32, Axes

_MOST_ENTRIES = 4096


class Index(NamedTuple):
    """A node whose value, minus `start`, is a position along one axis of a table."""

    node: Node
    start: int = 0


class Table(NamedTuple):
    entries: np.ndarray
    indices: tuple[Index, ...] = ()  # One for each axis of the entries.

    def map(self, function: Callable[[np.ndarray], Any]) -> "Table":
        return combined(function, self)


def combined(function: Callable[..., Any], *tables: Table) -> Table:
    """Applies an elementwise function of NumPy."""
    lengths = {index: n for table in tables for index, n in zip(table.indices, table.entries.shape, strict=True)}
    if math.prod(lengths.values()) > _MOST_ENTRIES:
        raise Unsupported("its mask is made of too many parts")
    grid = dict(zip(lengths, np.indices([*lengths.values()]), strict=True))
    with np.errstate(all="ignore"):
        entries = function(*(table.entries[tuple(map(grid.get, table.indices))] for table in tables))
    return Table(np.asarray(entries, F32), tuple(lengths))


def ranked(table: Table, like: Node) -> Table:
    """The same value with one index, which rises with it. So the largest index is that of the largest value."""
    entries = np.unique(table.entries)
    ranks = table.map(entries.searchsorted)
    start = -round(line[1]) if (line := _line(ranks)) else 0  # This start saves an addition.
    return Table(entries, (Index(looked_up(ranks.map(lambda rank: rank + start), like), start),))


def largest(table: Table, like: Node, axes: Axes) -> Table:
    """The maximum along these axes."""
    entries, ((rank, start),) = ranked(table, like)
    return Table(entries, (Index(builders.reduce_max(rank, axes), start),))


def looked_up(table: Table, like: Node) -> Node:
    """The value as a node that broadcasts against `like`. Half precision must hold the entries.

    If the entries are linear in the indices, the node is that formula, which also serves indices beyond the table.
    """
    if _are_equal(table.entries, first := table.entries.flat[0]):
        return builders.number(first, like)
    if line := _line(table):
        slopes, offset = line
        terms = (x if slope == 1 else multiply(x, slope) for (x, _), slope in zip(table.indices, slopes) if slope)  # noqa: B905
        return add(reduce(add, terms), offset) if offset else reduce(add, terms)
    (x, start), *others = table.indices
    rows = [looked_up(Table(row, tuple(others)), like) for row in table.entries]
    if isinstance(x, ops.ToFloat) and (start, len(rows)) == (0, 2):
        return elementwise(ops.Select, x.x, rows[1], rows[0])
    if len(rows) == 3 and _are_equal(*table.entries[::2]):
        return elementwise(ops.Select, elementwise(ops.Equal, x, start + 1), rows[1], rows[0])
    # An index beyond the table, such as the 2 in a sum of two masks, gets the row at that end.
    result = rows[0]
    for place in range(1, len(rows)):
        if not _are_equal(table.entries[place], table.entries[place - 1]):
            result = elementwise(ops.Select, elementwise(ops.Greater, x, start + place - 0.5), rows[place], result)
    return result


def holds(flags: Table, like: Node) -> Node:
    """The booleans of a table of 0 and 1."""
    match looked_up(flags, like):
        case ops.ToFloat(test) | ops.Select(test, ops.Constant(scalar=1), ops.Constant(scalar=0)):
            return test
        case _ if len(flags.indices) == 1 and flags.entries.sum() == 1:
            ((x, start),) = flags.indices
            return elementwise(ops.Equal, x, start + int(flags.entries.argmax()))
        case found:
            return elementwise(ops.Greater, found, 0)


def _line(table: Table) -> tuple[list[float], float] | None:
    """The slope along each index, and the offset, if the entries are a linear function of the indices."""
    entries = table.entries.astype(np.float64)
    if not np.isfinite(entries).all():
        return None
    slopes = [np.diff(entries, axis=axis) for axis in range(entries.ndim)]
    if any(np.ptp(each) for each in slopes if each.size):
        return None
    steps = [float(each.flat[0]) if each.size else 0.0 for each in slopes]
    return steps, entries.flat[0] - sum(step * x.start for step, x in zip(steps, table.indices, strict=True))


def _are_equal(a: np.ndarray, b: np.ndarray) -> bool:
    return bool(((a == b) | (np.isnan(a) & np.isnan(b))).all())
