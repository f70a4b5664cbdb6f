"""Splits a mask into `level + bias`, so that neither rounds the other in half precision.

The *level* is 0, a fill such as -1e9, or a sum of fills, and is kept as a table. The *bias* is an ordinary float, such
as that of ALiBi.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jax_npu.compiler.ir import builders, ops
from jax_npu.compiler.ir.builders import constant, elementwise, multiply, number
from jax_npu.compiler.ir.graph import Unsupported, nodes_of
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import BOOL, F16, F32, HALF_MAX
from jax_npu.compiler.passes.hostless.integer_floats import integer_of
from jax_npu.compiler.passes.hostless.masks.cases import Index, Table, combined, holds, largest, looked_up
from jax_npu.compiler.passes.precision.masks import ABSORBING
from jax_npu.compiler.passes.precision.ranges import LEAST_EPSILON, require_half_precision_suffices

_LEAST_GAP = 2.0**9  # Values that are nearer than this have the same level, and differ by a bias.
LEAST_FILL = 2.0**13  # In `x * fill`, x is taken for a mask. A lower factor is an ordinary scale.
_OVERFLOWED = -0.999 * HALF_MAX  # The NPU does not know how far below this an input was.
_FEW_VALUES = 4  # A constant with no more values than this is a table.
_EXACT_ENOUGH = 8  # Half precision holds a bias of up to this size to 0.002.
_SIGNS = np.array([-1, 0, 1], F32)
_FOLDS: dict[type[Node], Callable[..., Any]] = {ops.Log: np.log, ops.Minimum: np.minimum}


class Mask(NamedTuple):
    """`level + bias + rest`. The rest is what half precision rounds off a large constant bias."""

    level: Table
    bias: Node
    rest: Node

    @property
    def has_bias(self) -> bool:
        return not self.bias.scalar == self.rest.scalar == 0


def without_bias(level: Table, like: Node) -> Mask:
    return Mask(level, number(0, like), number(0, like))


def apart(mask: Mask, like: Node) -> Mask:
    """The same value, with levels that are far apart. Small differences between them go into the bias."""
    level = mask.level.map(_levels_of)
    small = combined(_difference, mask.level, level)
    return mask._replace(level=level, bias=_applied(ops.Add, mask.bias, looked_up(small, like)))


def fold_of(x: Node) -> Any:
    """The node's op as a function of NumPy, or None."""
    return _FOLDS.get(type(x), type(x).fold)


def may_hold_fills(x: Node) -> bool:
    return isinstance(x, ops.Input) and x.dtype == F32


class Splitter:
    """Splits each node of a mask.

    `input_fills[0]` is the value assumed for an input below f16's range. `input_fills[1]`, if given, is that for -inf.
    """

    def __init__(self, input_fills: tuple[float, ...]) -> None:
        self.input_fills, self.masks = input_fills, dict[Node, Mask]()

    def __getitem__(self, x: Node) -> Mask:
        if x not in self.masks:
            self.masks[x] = self._split(x) or _as_bias(x)
        return self.masks[x]

    def table(self, x: Node) -> Table:
        if self[x].has_bias:
            reason = "it computes with a mask's large values, which half precision cannot"
            raise Unsupported(reason, {x.origin: reason})
        return self[x].level

    def _split(self, x: Node) -> Mask | None:
        match x:
            case ops.Constant(value):
                return _of_constant(value.astype(F32), x)
            case _ if x.dtype == BOOL:
                return without_bias(_either(x, 0, 1), x)
            case _ if x.dtype != F32 or not x.inputs:
                return self._of_input(x) if may_hold_fills(x) and self.input_fills else None
            case ops.Broadcast(y):
                return self[y]
            case ops.Movement() | ops.Take():
                return self._moved(x)
        operands = [self[y] for y in x.inputs]
        if not any(y.has_bias for y in operands):
            if isinstance(x, ops.ReduceMax):
                return without_bias(largest(operands[0].level, x, x.axes), x)
            if fold := fold_of(x):
                return without_bias(combined(fold, *(y.level for y in operands)), x)
        match x:
            case ops.Add() | ops.Subtract():
                return _sum(x, *operands)
            case ops.Select(condition):
                levels, *parts = zip(*operands[1:], strict=True)
                level = combined(np.where, operands[0].level, *levels)
                return Mask(level, *(_chosen(condition, *part) for part in parts))
            case ops.Maximum() | ops.Minimum():
                return _extreme(x, *(apart(y, x) for y in operands))
            case ops.Multiply(a, b):
                return self._scaled(x, *((b, a) if _has_fill(b) and not _has_fill(a) else (a, b)))
            case ops.Divide(a, b):
                return self._scaled(x, a, b)
            case ops.Log(y):
                return _logarithm(y)
        return None

    def _of_input(self, x: Node) -> Mask:
        is_fill = elementwise(ops.Greater, _OVERFLOWED, x)
        level = _either(is_fill, 0, self.input_fills[0])
        for lowest in self.input_fills[1:]:  # In f16 this constant is -65504, so the test holds for every fill.
            level = combined(np.minimum, level, _either(elementwise(ops.Greater, x, lowest), lowest, 0))
        return Mask(level, elementwise(ops.Select, is_fill, 0, x), number(0, x))

    def _moved(self, x: Node) -> Mask:
        count = 1 if isinstance(x, ops.Take) else len(x.inputs)
        sources, positions = x.inputs[:count], x.inputs[count:]

        def move(parts: Any) -> Node:
            if all(part.scalar == 0 for part in parts):
                return number(0, x)
            return x.on(*(builders.broadcast(a, b.shape) for a, b in zip(parts, sources, strict=True)), *positions)

        levels, biases, rests = zip(*(self[y] for y in sources), strict=True)
        entries = np.unique(np.concatenate([level.entries.ravel() for level in levels]))
        ranks = [looked_up(level.map(entries.searchsorted), y) for level, y in zip(levels, sources, strict=True)]
        return Mask(Table(entries, (Index(move(ranks)),)), move(biases), move(rests))

    def _scaled(self, x: ops.Binary, y: Node, factor: Node) -> Mask | None:
        """x is `y * factor` or `y / factor`, and any fill is in y."""
        if _has_fill(factor) or not (_has_fill(y) or isinstance(factor, ops.Constant)):
            return None
        _require_in_range(factor)
        if y.scalar is not None and isinstance(x, ops.Multiply):
            if abs(y.scalar) <= HALF_MAX and not integer_of(factor):  # `0.0001 * -1e4` is an ordinary bias.
                return None
            return without_bias(_around_zero(factor, y.scalar).map(lambda times: times * y.scalar), x)
        level, *parts = apart(self[y], x)
        if self[factor].has_bias:  # A fill hides its keys at any scale, so only the factor's sign counts.
            if ((level.entries != 0) & (abs(level.entries) < LEAST_FILL)).any():
                return None
            if level.entries.any():
                level = combined(np.multiply, level, Table(_SIGNS, (Index(ops.Sign(factor), start=-1),)))
        else:
            level = combined(fold_of(x), level, self[factor].level)
        return Mask(level, *(part if part.scalar == 0 else elementwise(type(x), part, factor) for part in parts))


def _as_bias(x: Node) -> Mask:
    _require_in_range(x)
    return Mask(Table(np.zeros((), F32)), x, number(0, x))


def _require_in_range(x: Node) -> None:
    require_half_precision_suffices([x], has_host=False)


def _has_fill(x: Node) -> bool:
    constants = (y.value for y in nodes_of([x]) if isinstance(y, ops.Constant) and y.dtype == F32)
    return any(abs(value).max() >= LEAST_FILL for value in constants)


def _either(condition: Node, if_false: float, if_true: float) -> Table:
    if isinstance(condition, ops.LogicalNot):
        return _either(condition.x, if_true, if_false)
    return Table(np.array([if_false, if_true], F32), (Index(elementwise(ops.ToFloat, condition)),))


def _around_zero(x: Node, fill: float) -> Table:
    """The table of x in `x * fill`, for x of -1, 0 and 1.

    Even a tiny fraction hides its key, so fractions move most of the way to the next step, and keep their order.
    For `1 - mask` the index is the mask, which saves the subtraction.
    """
    match x:
        case ops.Subtract(ops.Constant(scalar=1), y):
            entries, start = -_SIGNS, 0
        case ops.Add(y, ops.Constant(scalar=-1)):
            entries, start = _SIGNS, 0
        case _:
            y, entries, start = x, _SIGNS, -1
    if not integer_of(y):
        towards_hidden = ops.Ceiling if entries[-1] * fill < 0 else ops.Floor
        y = builders.add(multiply(towards_hidden(y), 3 / 4), multiply(y, 1 / 4))
    return Table(entries, (Index(y, start),))


def _of_constant(value: np.ndarray, like: Node) -> Mask:
    entries = np.unique(value)
    level = value if len(entries) <= _FEW_VALUES else _levels_of(value)
    entries, bias = np.unique(level), _difference(value, level)
    rounded = bias.clip(-HALF_MAX, HALF_MAX).astype(F16).astype(F32) if abs(bias).max() > _EXACT_ENOUGH else bias
    table = Table(entries, (Index(constant(entries.searchsorted(level))),)) if len(entries) > 1 else Table(entries[0])
    return Mask(table, *(constant(part) if part.any() else number(0, like) for part in (rounded, bias - rounded)))


def _levels_of(values: np.ndarray) -> np.ndarray:
    """Sorts values into runs without a gap. The level of a run is its value that is nearest to 0, or 0 itself."""
    ordered = np.union1d(values, [0]).astype(F32)
    with np.errstate(all="ignore"):
        runs = np.split(ordered, 1 + np.flatnonzero(~(np.diff(ordered) < _LEAST_GAP)))
    levels = np.concatenate([np.full_like(run, run[abs(run).argmin()]) for run in runs])
    return levels[ordered.searchsorted(values)]


def _difference(values: np.ndarray, levels: np.ndarray) -> np.ndarray:
    return np.subtract(values, levels, np.zeros_like(values), where=np.isfinite(levels))


def _sum(x: ops.Binary, a: Mask, b: Mask) -> Mask:
    """In f32, adding a fill rounds a bias: -1e9 to a multiple of 64, and `finfo.min` to nothing."""
    level = combined(fold_of(x), a.level, b.level)
    bias, rest = _applied(type(x), a.bias, b.bias), _applied(type(x), a.rest, b.rest)
    absorbs = level.map(lambda entries: abs(entries) >= ABSORBING)
    if not absorbs.entries.any():
        return Mask(level, bias, rest)
    # f32's spacing at each fill. From 2**38 up it is 2**15 or more, so a bias rounds to 0.
    units = level.map(lambda entries: np.where(abs(entries) < 2**38, np.spacing(abs(entries)), 0) * absorbs.entries)
    rounded = number(0, x)
    if units.entries.any():
        count = multiply(bias, looked_up(units.map(lambda unit: np.where(unit, 1 / unit, 0)), x))
        rounded = multiply(ops.Round(count), looked_up(units, x))
    choose = partial(_chosen, holds(absorbs, x))
    return Mask(level, choose(rounded, bias), choose(number(0, x), rest))


def _extreme(x: ops.Binary, a: Mask, b: Mask) -> Mask:
    level = combined(fold_of(x), a.level, b.level)
    first, second = (_applied(ops.Add, y.bias, y.rest) for y in (a, b))
    bias: Node = x.on(first, second)
    for own, other in (first, b), (second, a):
        bias = _chosen(holds(combined(np.not_equal, other.level, level), x), own, bias)
    return Mask(level, bias, number(0, x))


def _logarithm(x: Node) -> Mask:
    """`log(mask)` has a fill where the mask is 0: -inf, or the logarithm of an epsilon that half precision lacks."""
    epsilon = 0.0
    match x:
        case ops.Add(y, ops.Constant(scalar=float(tiny))) | ops.Maximum(y, ops.Constant(scalar=float(tiny))):
            x, epsilon = (y, tiny) if 0 < tiny < LEAST_EPSILON else (x, 0)
    is_zero = elementwise(ops.Equal, x, 0)
    return _as_bias(ops.Log(elementwise(ops.Select, is_zero, 1, x)))._replace(
        level=combined(np.log, _either(is_zero, 1, epsilon))
    )


def _applied(op: type[ops.Binary], a: Node, b: Node) -> Node:
    """The sum or the difference."""
    return a if b.scalar == 0 else b if a.scalar == 0 and op is ops.Add else elementwise(op, a, b)


def _chosen(condition: Node, a: Node, b: Node) -> Node:
    return a if a.scalar == b.scalar == 0 else elementwise(ops.Select, condition, a, b)
