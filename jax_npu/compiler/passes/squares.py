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

from jax_npu.compiler import nodes
from jax_npu.compiler.graph import Node, nodes_of
from jax_npu.compiler.nodes import COMPARISONS, along, divide, elementwise, multiply
from jax_npu.compiler.passes.indices import trace
from jax_npu.compiler.passes.norms import centre_of, root_mean_square, squared
from jax_npu.compiler.program import walk
from jax_npu.compiler.types import HALF_LEAST, HALF_NORMAL, Shape

_SUMS = ("reduce_mean", "reduce_sum")
_VIEWS = ("broadcast", "reshape", "transpose", "upsample")
_ON_THE_WAY_TO_A_ROOT = (*_VIEWS, "abs", "add", "maximum", "multiply", "relu", "select", "subtract")
_LARGEST_FACTOR = 2.0**12  # Of a constant that is applied in one step.


@dataclass(frozen=True)
class _Unit:
    source: Node  # One positive number for each row.
    shape: Shape  # In which it broadcasts to the value that it measures.
    rows: bytes  # For each element of that shape, an index into `source`.


@dataclass(frozen=True)
class _Measured:
    """The value `number * factor * product(unit ** power)`."""

    number: Node
    factor: float
    powers: dict[_Unit, int]
    from_squares: bool = False  # True if it comes from a sum of squares, and so must be computed in units.


def keep_in_range(outputs: list[Node]) -> list[Node]:
    order = nodes_of(outputs)
    roots = [node.inputs[0] for node in order if node.op == "sqrt"]
    under_roots = walk(roots, lambda node: node.inputs if node.op in _ON_THE_WAY_TO_A_ROOT else ())
    sums = [node for node in under_roots if node.op in _SUMS and squared(node.inputs[0])]
    if not sums:
        return outputs
    # A unit must not be below the epsilon that is added to it, and the first sweep finds those.
    epsilons = _Sweep(order, sums, {}).epsilons
    plain = _Sweep(order, sums, epsilons).plain
    return [plain[node] for node in outputs]


class _Sweep:
    def __init__(self, order: list[Node], sums: list[Node], floors: dict[Node, float]) -> None:
        self.plain: dict[Node, Node] = {}
        self.measured: dict[Node, _Measured] = {}
        self.views: dict[_Unit, Node] = {}
        self.sum_of: dict[Node, Node] = {}  # The sum of squares that each unit was made for.
        self.epsilons: dict[Node, float] = {}  # For each sum, in terms of a root mean square.
        self.floors, self.sums = floors, set(sums)
        self.statistics: dict[Node, _Measured] = {}
        self.bases: dict[Node, _Measured] = {}  # For each sum, the value that it squares.
        measured_for = defaultdict(list)
        for total in sums:
            x = squared(total.inputs[0]) or total
            # A centred value is measured as soon as its source is there, since a gradient may read either.
            measured_for[centre_of(x, total.attrs["axes"]) or x].append(total)
        rows = {squared(total.inputs[0]): total for total in sums}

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

    def _measure(self, node: Node, total: Node) -> _Measured:
        """Makes the unit for a sum of squares, and returns `node` in it."""
        x, axes = self.plain[node], total.attrs["axes"]
        is_centred = squared(total.inputs[0]) is not node
        row = nodes.subtract(x, along("reduce_mean", x, axes)) if is_centred else x
        size = root_mean_square(row, axes)
        source = elementwise("maximum", size, max(self.floors.get(total, HALF_NORMAL), HALF_LEAST), may_round=True)
        self.sum_of[source] = total
        unit, ratio = self._unit(source, trace(source)[1], source), divide(size, source)
        count = x.size / total.size if total.op == "reduce_sum" else 1
        self.statistics[total] = _Measured(multiply(ratio, ratio), count, {unit: 2}, from_squares=True)
        self.bases[total] = _Measured(divide(row, source), 1, {unit: 1})
        return _Measured(divide(x, source), 1, {unit: 1})

    def _unit(self, source: Node, rows: np.ndarray, view: Node) -> _Unit:
        for axis in range(rows.ndim):
            if (rows == (first := rows.take([0], axis))).all():
                rows, view = first, nodes.narrow(view, axis, 0, 1)
        unit = _Unit(source, rows.shape, rows.tobytes())
        self.views.setdefault(unit, view)
        return unit

    def _moved(self, unit: _Unit, move: Node) -> _Unit:
        def moved(x: Node) -> Node:
            if move.op != "upsample":
                return nodes.move_operand(x, move)
            shape = tuple(n if had > 1 else 1 for n, had in zip(move.shape, x.shape, strict=True))
            return x if shape == x.shape else move.on(x, shape=shape)

        _, places = trace(moved(Node("input", (), unit.shape)))
        return self._unit(unit.source, np.frombuffer(unit.rows, np.int32)[places], moved(self.views[unit]))

    def _follow(self, node: Node) -> _Measured | None:
        if node in self.sums:
            return self.statistics[node]
        if not any(x in self.measured for x in node.inputs):
            return None
        operands = [self._operand(x) for x in node.inputs]
        x = operands[0]
        if node.op in ("multiply", "divide"):
            return self._product(node, *operands)
        if node.op in ("add", "subtract", "maximum", "minimum", "select", *COMPARISONS):
            return self._in_one_unit(node, operands)
        if node.op == "broadcast":
            return replace(x, number=node.on(x.number))
        if node.op in _VIEWS:
            powers = {self._moved(unit, node): n for unit, n in x.powers.items()}
            return replace(x, number=node.on(x.number), powers=powers)
        if node.op in _SUMS and all(self.views[u].shape[axis] == 1 for u in x.powers for axis in node.attrs["axes"]):
            count = x.number.size / node.size if node.op == "reduce_sum" else 1
            mean = along("reduce_mean", x.number, node.attrs["axes"]) if x.number.size > node.size else x.number
            return replace(x, number=mean, factor=x.factor * count)
        if node.op == "abs" or (node.op == "relu" and x.factor > 0):
            return replace(x, number=node.on(x.number), factor=abs(x.factor))
        if node.op == "sqrt" and x.factor > 0 and not any(n % 2 for n in x.powers.values()):
            root = elementwise("abs", base) if (base := squared(x.number)) else node.on(x.number)
            return _Measured(root, math.sqrt(x.factor), {u: n // 2 for u, n in x.powers.items()}, x.from_squares)
        exponent = node.inputs[1].scalar if node.op == "power" else None
        if exponent and x.factor > 0 and all((n * exponent).is_integer() for n in x.powers.values()):
            powers = {unit: int(n * exponent) for unit, n in x.powers.items()}
            return _Measured(node.on(x.number, operands[1].number), x.factor**exponent, powers, x.from_squares)
        return None

    def _operand(self, node: Node) -> _Measured:
        return self.measured.get(node) or _Measured(self.plain[node], 1, {})

    def _product(self, node: Node, x: _Measured, y: _Measured) -> _Measured:
        if node.op == "multiply" and (scale := y.number.scalar) and math.isfinite(scale):
            return replace(x, factor=x.factor * scale)
        sign = 1 if node.op == "multiply" else -1
        powers = {unit: x.powers.get(unit, 0) + sign * y.powers.get(unit, 0) for unit in x.powers | y.powers}
        return _Measured(
            node.on(x.number, y.number),
            x.factor * y.factor**sign,
            {unit: n for unit, n in powers.items() if n},
            x.from_squares or y.from_squares,
        )

    def _in_one_unit(self, node: Node, operands: list[_Measured]) -> _Measured | None:
        """For ops that commute with a positive scale of both operands."""
        *condition, x, y = operands
        lead = max((z for z in (x, y) if z.powers), key=lambda z: abs(z.factor))
        lead = replace(lead, factor=abs(lead.factor))
        left, right = (self._number_like(z, lead, node) for z in (x, y))
        if not left or not right:
            return None
        powers, factor = ({}, 1.0) if node.op in COMPARISONS else (lead.powers, lead.factor)
        number = node.on(*(z.number for z in condition), left, right)
        return _Measured(number, factor, powers, x.from_squares or y.from_squares)

    def _number_like(self, x: _Measured, lead: _Measured, user: Node) -> Node | None:
        """The number that x has under the factor and the units of `lead`."""
        if x.powers == lead.powers:
            return _times(x.number, x.factor / lead.factor)
        if user.op == "subtract" and not x.powers and not lead.from_squares and lead.number.size < x.number.size:
            # A mean is taken from another view of the value that it is the mean of, as in a group norm.
            return self._value(_Measured(x.number, 1 / lead.factor, {u: -n for u, n in lead.powers.items()}))
        constant = x.number.scalar
        if constant == 0:
            return x.number
        if constant is None or not 0 < constant < math.inf or not lead.from_squares or len(lead.powers) > 1:
            return None
        ((unit, power),) = lead.powers.items()
        is_epsilon = user.op in ("add", "maximum")
        if power not in (1, 2) or lead.number.size != unit.source.size or not (is_epsilon or user.op in COMPARISONS):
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
        """A factor that enlarges goes first and one that shrinks goes last, so that small numbers keep their digits."""
        enlarges = abs(x.factor) > 1
        value = _times(x.number, x.factor) if enlarges and abs(x.factor) <= _LARGEST_FACTOR else x.number
        rest = x.factor if value is x.number else 1
        for unit, power in x.powers.items():
            for _ in range(abs(power)):
                value = (multiply if power > 0 else divide)(value, self.views[unit])
        return _times(value, rest)


def _times(x: Node, factor: float) -> Node:
    while not 1 / _LARGEST_FACTOR <= abs(factor) <= _LARGEST_FACTOR:
        step = _LARGEST_FACTOR if abs(factor) > 1 else 1 / _LARGEST_FACTOR
        x, factor = multiply(x, step), factor / step
    return x if np.float32(factor) == 1 else multiply(x, factor)
