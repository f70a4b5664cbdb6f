"""Keeps the squares under a root, and the powers of that root, within half precision.

This is for what no norm op covers, above all the gradient of a norm, which holds a variance and the cube of its inverse
root. Each row is measured in a unit of its own, about its root mean square. Products and sums are then taken of numbers
near 1, while the powers of the unit are only counted, and most of them cancel. Any positive unit gives the same result,
so this is exact however the program is spelled.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from jax_npu.compiler.ir import builders, ops
from jax_npu.compiler.ir.builders import divide, elementwise, multiply
from jax_npu.compiler.ir.graph import nodes_of, walk
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import HALF_LEAST, HALF_NORMAL, Shape
from jax_npu.compiler.passes.recognise.norms import centre_of, root_mean_square, squared, trace

_Sum = ops.ReduceMean | ops.ReduceSum
_View = ops.ToShape | ops.Transpose
_UnderRoot = _View | ops.Abs | ops.Add | ops.Maximum | ops.Multiply | ops.Relu | ops.Select | ops.Subtract
_LARGEST_FACTOR = 2.0**12  # A constant factor beyond this is applied in several steps.


@dataclass(frozen=True)
class _Unit:
    source: Node  # It holds one positive number for each row.
    shape: Shape  # In this shape the unit broadcasts to the value that it measures.
    rows: bytes  # For each element of `shape`, its flat index in `source`, as int32.


@dataclass(frozen=True)
class _Measured:
    """The value `number * factor * product(unit ** power)`."""

    number: Node
    factor: float
    powers: dict[_Unit, int]
    from_squares: bool = False  # A value that comes from a sum of squares must be computed in units.


def keep_in_range(outputs: list[Node]) -> list[Node]:
    """Computes each sum of squares that is under a root, and what follows from it, in units."""
    order = nodes_of(outputs)
    roots = [node.x for node in order if isinstance(node, ops.Sqrt)]
    under_roots = walk(roots, lambda node: node.inputs if isinstance(node, _UnderRoot) else ())
    sums = [node for node in under_roots if isinstance(node, _Sum) and squared(node.x)]
    if not sums:
        return outputs
    # A unit must not be below the epsilon that is added to it, so a first sweep collects the epsilons.
    plain = _Sweep(order, sums, floors=_Sweep(order, sums, floors={}).epsilons).plain
    return [plain[node] for node in outputs]


class _Sweep:
    """Rebuilds the graph once. `plain` gives each node's new value, and `measured` that value in units."""

    def __init__(self, order: list[Node], sums: list[_Sum], floors: dict[Node, float]) -> None:
        self.plain: dict[Node, Node] = {}
        self.measured: dict[Node, _Measured] = {}
        self.views: dict[_Unit, Node] = {}  # Each unit has a node that holds it in its shape.
        self.sum_of: dict[Node, Node] = {}  # Each unit's source was made for one sum of squares.
        self.epsilons: dict[Node, float] = {}  # Each sum's epsilon is on the scale of its root mean square.
        self.floors, self.sums = floors, set(sums)
        self.statistics: dict[Node, _Measured] = {}  # These are the sums, in their units.
        self.bases: dict[Node, _Measured] = {}  # For each sum(x * x), its x in the sum's unit.
        measured_for = defaultdict(list)
        for total in sums:
            x = squared(total.x) or total
            # A centred value is measured as soon as its source is there, since a gradient may read either.
            measured_for[centre_of(x, total.axes) or x].append(total)
        rows = {squared(total.x): total for total in sums}

        for node in order:
            value = self._follow(node)
            as_written = node.on(*(self.plain[x] for x in node.inputs))
            self.plain[node] = self._value(value) if value and value.from_squares else as_written
            for total in measured_for[node]:
                value = self._measure(node, total)
            if node in rows:
                value = self.bases.get(rows[node], value)
            for fresh in walk([self.plain[node]], lambda x: () if x.origin else x.inputs):
                fresh.origin = fresh.origin or node.origin
            if value and value.powers:
                self.measured[node] = value

    def _measure(self, node: Node, total: _Sum) -> _Measured:
        """Makes the unit for a sum of squares, and returns `node` in it."""
        x, axes, is_centred = self.plain[node], total.axes, squared(total.x) is not node
        row = builders.subtract(x, ops.ReduceMean(x, axes)) if is_centred else x
        size = root_mean_square(row, axes)
        floor = max(self.floors.get(total, HALF_NORMAL), HALF_LEAST)
        source = ops.Maximum(size, builders.number(floor, size), may_round=True)
        self.sum_of[source] = total
        unit, ratio = self._unit(source, trace(source)[1], source), divide(size, source)
        count = x.size / total.size if isinstance(total, ops.ReduceSum) else 1
        self.statistics[total] = _Measured(multiply(ratio, ratio), count, {unit: 2}, from_squares=True)
        self.bases[total] = _Measured(divide(row, source), 1, {unit: 1})
        return _Measured(divide(x, source), 1, {unit: 1})

    def _unit(self, source: Node, rows: np.ndarray, view: Node) -> _Unit:
        """Makes a unit without its repeats, so that two views of the same rows are equal and can cancel."""
        for axis in range(rows.ndim):
            if (rows == (first := rows.take([0], axis))).all():
                rows, view = first, builders.narrow(view, axis, 0, 1)
        unit = _Unit(source, rows.shape, rows.tobytes())
        self.views.setdefault(unit, view)
        return unit

    def _moved(self, unit: _Unit, move: _View) -> _Unit:
        def moved(x: Node) -> Node:
            if not isinstance(move, ops.Upsample):
                return builders.move_operand(x, move)
            shape = tuple(n if had > 1 else 1 for n, had in zip(move.shape, x.shape, strict=True))
            return x if shape == x.shape else replace(move, x=x, dims=shape)

        _, places = trace(moved(ops.Input(unit.shape)))
        return self._unit(unit.source, np.frombuffer(unit.rows, np.int32)[places], moved(self.views[unit]))

    def _follow(self, node: Node) -> _Measured | None:
        """The node in units, if an operand is in units and the op lets them through."""
        if node in self.sums:
            return self.statistics[node]
        if not any(x in self.measured for x in node.inputs):
            return None
        operands = [self.measured.get(x) or _Measured(self.plain[x], 1, {}) for x in node.inputs]
        x = operands[0]
        match node:
            case ops.Multiply() | ops.Divide():
                return self._product(node, *operands)
            case ops.Add() | ops.Subtract() | ops.Maximum() | ops.Minimum() | ops.Select() | ops.Comparison():
                return self._in_one_unit(node, operands)
            case ops.Broadcast():
                return replace(x, number=node.on(x.number))
            case ops.Reshape() | ops.Transpose() | ops.Upsample():
                powers = {self._moved(unit, node): n for unit, n in x.powers.items()}
                return replace(x, number=node.on(x.number), powers=powers)
            case ops.ReduceMean(_, axes) | ops.ReduceSum(_, axes):
                if all(self.views[unit].shape[axis] == 1 for unit in x.powers for axis in axes):
                    count = x.number.size / node.size if isinstance(node, ops.ReduceSum) else 1
                    mean = ops.ReduceMean(x.number, axes) if x.number.size > node.size else x.number
                    return replace(x, number=mean, factor=x.factor * count)
            case ops.Abs() | ops.Relu() if x.factor > 0 or isinstance(node, ops.Abs):
                return replace(x, number=node.on(x.number), factor=abs(x.factor))
            case ops.Sqrt() if x.factor > 0 and not any(n % 2 for n in x.powers.values()):
                root = elementwise(ops.Abs, base) if (base := squared(x.number)) else node.on(x.number)
                return _Measured(root, math.sqrt(x.factor), {u: n // 2 for u, n in x.powers.items()}, x.from_squares)
            case ops.Power(_, ops.Constant(scalar=float(exponent))) if exponent and x.factor > 0:
                if all((n * exponent).is_integer() for n in x.powers.values()):
                    powers = {unit: int(n * exponent) for unit, n in x.powers.items()}
                    return _Measured(node.on(x.number, operands[1].number), x.factor**exponent, powers, x.from_squares)
        return None

    def _product(self, node: Node, x: _Measured, y: _Measured) -> _Measured:
        sign = 1 if isinstance(node, ops.Multiply) else -1
        if sign > 0 and (scale := y.number.scalar) and math.isfinite(scale):
            return replace(x, factor=x.factor * scale)
        powers = {unit: x.powers.get(unit, 0) + sign * y.powers.get(unit, 0) for unit in x.powers | y.powers}
        return _Measured(
            node.on(x.number, y.number),
            x.factor * y.factor**sign,
            {unit: n for unit, n in powers.items() if n},
            x.from_squares or y.from_squares,
        )

    def _in_one_unit(self, node: Node, operands: list[_Measured]) -> _Measured | None:
        """Gives both operands the same units, for an op that commutes with a positive scale of both."""
        *condition, x, y = operands
        lead = max((z for z in (x, y) if z.powers), key=lambda z: abs(z.factor))
        lead = replace(lead, factor=abs(lead.factor))
        left, right = (self._number_like(z, lead, node) for z in (x, y))
        if not left or not right:
            return None
        powers, factor = ({}, 1.0) if isinstance(node, ops.Comparison) else (lead.powers, lead.factor)
        number = node.on(*(z.number for z in condition), left, right)
        return _Measured(number, factor, powers, x.from_squares or y.from_squares)

    def _number_like(self, x: _Measured, lead: _Measured, user: Node) -> Node | None:
        """The number that x has under the factor and the units of `lead`."""
        if x.powers == lead.powers:
            return _times(x.number, x.factor / lead.factor)
        is_larger = not x.powers and lead.number.size < x.number.size
        if isinstance(user, ops.Subtract) and is_larger and not lead.from_squares:
            # A group norm subtracts a mean in units from a plain view of the same value, so x is divided by them.
            return self._value(_Measured(x.number, 1 / lead.factor, {u: -n for u, n in lead.powers.items()}))
        if (constant := x.number.scalar) == 0:
            return x.number
        if constant is None or not 0 < constant < math.inf or not lead.from_squares or len(lead.powers) > 1:
            return None
        ((unit, power),) = lead.powers.items()
        is_epsilon, is_threshold = isinstance(user, ops.Add | ops.Maximum), isinstance(user, ops.Comparison)
        if power not in (1, 2) or lead.number.size != unit.source.size or not (is_epsilon or is_threshold):
            return None
        epsilon = (constant / lead.factor) ** (1 / power)
        if not HALF_LEAST / 8 <= epsilon <= _LARGEST_FACTOR:
            return None
        if is_epsilon:
            total = self.sum_of[unit.source]
            self.epsilons[total] = max(epsilon, self.epsilons.get(total, 0))
        held = max(epsilon, HALF_NORMAL)
        ratio = _times(divide(held, self.views[unit]), epsilon / held)
        return multiply(ratio, ratio) if power == 2 else ratio

    def _value(self, x: _Measured) -> Node:
        """Multiplies x out. A large factor goes first and a small one last, so that small numbers keep their digits."""
        enlarges = abs(x.factor) > 1
        value = _times(x.number, x.factor) if enlarges and abs(x.factor) <= _LARGEST_FACTOR else x.number
        rest = x.factor if value is x.number else 1
        for unit, power in x.powers.items():
            for _ in range(abs(power)):
                value = (multiply if power > 0 else divide)(value, self.views[unit])
        return _times(value, rest)


def _times(x: Node, factor: float) -> Node:
    while 0 < abs(factor) < math.inf and not 1 / _LARGEST_FACTOR <= abs(factor) <= _LARGEST_FACTOR:
        step = _LARGEST_FACTOR if abs(factor) > 1 else 1 / _LARGEST_FACTOR
        x, factor = multiply(x, step), factor / step
    return x if np.float32(factor) == 1 else multiply(x, factor)
