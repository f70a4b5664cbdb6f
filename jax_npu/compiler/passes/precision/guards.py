"""Makes a plain softmax, times a number for each row, of one that guards against rows which are masked throughout.

Such guards are `maximum(peak, finfo.min)`, `sum + tiny`, `where(mask, weights, 0)` and `where(isnan(weights), 0, ...)`.
None is matched by its spelling. In a row that has a score, each part of a softmax lies in a known range, and an op that
changes nothing in that range is a guard. A row without one does not depend on the scores, so the host finds its sum by
applying the user's own ops to the peak of the mask. That is 0 or 1, or NaN, which makes the call fall back.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property

import numpy as np

from jax_npu.compiler.ir import builders, ops
from jax_npu.compiler.ir.builders import add, divide, elementwise, multiply, reduce_max, subtract
from jax_npu.compiler.ir.graph import nodes_of, rebuilt, rewrite
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import F32, HALF_MAX, Shape
from jax_npu.compiler.passes.normalise import simplify
from jax_npu.compiler.passes.normalise.algebra import is_known_beforehand
from jax_npu.compiler.passes.precision.masks import mask_of
from jax_npu.compiler.passes.recognise.attention import divide_before_values

_LOWEST_SCORE = -HALF_MAX  # The device holds no lower score, so only a mask can bring a row's peak below this.
_LARGEST_EPSILON = 1e-5  # Adding this to a sum of at least 1 changes it far less than half precision's rounding does.
_UNDERFLOW = -87.0  # The exponential of less than this is 0 in f32.
EMPTY = -1e30  # A row of this fill has the same weight for all keys.

_Visible = tuple[Node, Shape, bool]  # A mask, the shape in which it is used, and its value at a visible key.
_Respell = Callable[[Node, Node], Node]


class _Part(Enum):
    """The parts of `exp(x - max(x)) / sum(...)`, and of tests of them."""

    PEAK, MAGNITUDE, SHIFTED, POWERS, SUM, RECIPROCAL, WEIGHTS, TRUE, FALSE = range(9)


_RANGES = {
    _Part.PEAK: (_LOWEST_SCORE, HALF_MAX),
    _Part.MAGNITUDE: (0, HALF_MAX),
    _Part.POWERS: (0, 1),
    _Part.SUM: (1, 2**31),
    _Part.WEIGHTS: (0, 1),
}
_STEPS: dict[tuple[object, ...], _Part] = {
    (ops.Abs, _Part.PEAK): _Part.MAGNITUDE,
    (ops.Exp, _Part.SHIFTED): _Part.POWERS,
    (ops.ReduceSum, _Part.POWERS): _Part.SUM,
    (ops.Divide, _Part.POWERS, _Part.SUM): _Part.WEIGHTS,
    (ops.Multiply, _Part.POWERS, _Part.RECIPROCAL): _Part.WEIGHTS,
    (ops.Multiply, _Part.RECIPROCAL, _Part.POWERS): _Part.WEIGHTS,
    (ops.LogicalNot, _Part.TRUE): _Part.FALSE,
    (ops.LogicalNot, _Part.FALSE): _Part.TRUE,
}
# The answers of each comparison when x < y, x == y, x > y, and when one of them is NaN.
_ANSWERS: dict[type[Node], tuple[int, ...]] = {
    ops.Less: (1, 0, 0, 0),
    ops.LessEqual: (1, 1, 0, 0),
    ops.Equal: (0, 1, 0, 0),
    ops.NotEqual: (1, 0, 1, 1),
    ops.GreaterEqual: (0, 1, 1, 0),
    ops.Greater: (0, 0, 1, 0),
}
_LOGIC: dict[type[Node], Callable[[bool, bool], bool]] = {ops.LogicalAnd: operator.and_, ops.LogicalOr: operator.or_}


@dataclass(frozen=True)
class _Role:
    part: _Part  # What a node is in a row that has a score.
    is_guarded: bool = False
    is_unmasked: bool = False  # It comes from the scores before their mask, so it is right only at the visible keys.


def remove(outputs: list[Node], respell: _Respell = lambda total, peak: total) -> list[Node]:
    """`respell(total, peak)` may replace `total`, each row's sum of weights, which follows from the mask's `peak`."""
    if not {ops.ReduceMax, ops.Exp} <= set(map(type, nodes_of(outputs))):
        return outputs
    order = nodes_of(simple := rewrite(outputs, *simplify.RULES, divide_before_values))
    readers: dict[Node, list[Node | None]] = {node: [None] if node in simple else [] for node in order}
    for node in order:
        for x in node.inputs:
            readers[x].append(node)
    found: dict[Node, _Softmax] = {}
    for peak in (node for node in order if isinstance(node, ops.ReduceMax)):
        softmax = _Softmax(peak)
        found |= dict.fromkeys(softmax.guarded_weights(readers), softmax)
    if not found:
        return outputs
    copies: dict[Node, Node] = {}

    def make(node: Node, inputs: list[Node]) -> Node:
        copies[node] = found[node].plain(node, copies, respell) if node in found else node.on(*inputs)
        for new in nodes_of([copies[node]]) if node in found else ():
            new.origin = new.origin or (node.origin if new.inputs else None)
        return copies[node]

    return rebuilt(simple, make)


class _Softmax:
    """The nodes that follow from one maximum, as far as they are parts of a softmax."""

    def __init__(self, peak: ops.ReduceMax) -> None:
        self.peak, self.x = peak, peak.x
        self.roles: dict[Node, _Role] = {peak: _Role(_Part.PEAK)}

    def guarded_weights(self, readers: dict[Node, list[Node | None]]) -> list[Node]:
        """The guarded weights that other ops read. There are none if those read any other part too."""
        reached: list[Node] = [self.peak]
        for part in reached:  # A node is tried again for each of its operands that turns out to be a part.
            for node in readers[part]:
                if node and node not in self.roles and self._fits(node) and (role := self._role_of(node)):
                    self.roles[node] = role
                    reached.append(node)
        read = [node for node in reached if not all(reader in self.roles for reader in readers[node])]
        return read if all(self.roles[node] == _Role(_Part.WEIGHTS, is_guarded=True) for node in read) else []

    def _fits(self, node: Node) -> bool:
        """Whether the node keeps each row's values in that row."""
        if node.size == self.peak.size:
            return isinstance(node, ops.Reshape | ops.ReduceSum) or all(
                x.shape == node.shape for x in node.inputs if x in self.roles
            )
        shapes = {x.shape for x in node.inputs if x in self.roles}
        return node.shape == self.x.shape and shapes <= {self.x.shape, self.peak.shape}

    def _role_of(self, node: Node) -> _Role | None:
        roles = [self.roles.get(x) for x in node.inputs]
        parts = [role.part if role else None for role in roles]
        is_unmasked = any(role and role.is_unmasked for role in roles)
        if isinstance(node, ops.ReduceSum) and (is_unmasked or node.axes != self.peak.axes):
            return None
        if not (part := _STEPS.get((type(node), *parts))):
            match node, parts:
                case ops.Reshape(), [part] if node.size == self.peak.size:
                    pass
                case ops.Subtract(x), [None, _Part.PEAK] if x is self.x or (self.selection and x is self.selection[1]):
                    part, is_unmasked = _Part.SHIFTED, x is not self.x
                case ops.Divide(ops.Constant(scalar=1)), [None, _Part.SUM]:
                    part = _Part.RECIPROCAL
                case _:
                    return self._as_guard(node, parts)
        assert part
        return _Role(part, any(role and role.is_guarded for role in roles), is_unmasked)

    def _as_guard(self, node: Node, parts: list[_Part | None]) -> _Role | None:
        """The role of a test whose answer is known, or of an op that returns one of its operands."""
        if (answer := _answer(node, parts)) is not None:
            return _Role(_Part.TRUE if answer else _Part.FALSE)
        kept = None
        match node, parts:
            case ops.Select(_, x, y), [_Part.TRUE | _Part.FALSE as test, *_]:
                kept, other = (x, y) if test is _Part.TRUE else (y, x)
                kept = kept if other.scalar is not None and self._is_harmless(other.scalar, kept) else None
            case ops.Maximum(x, ops.Constant(scalar=float(floor))), [part, _] if part in _RANGES:
                kept = x if floor <= _RANGES[part][0] else None
            case ops.Minimum(x, ops.Constant(scalar=float(ceiling))), [part, _] if part in _RANGES:
                kept = x if ceiling >= _RANGES[part][1] else None
            case ops.Add(x, ops.Constant(scalar=float(epsilon))), [_Part.SUM, _] if 0 <= epsilon <= _LARGEST_EPSILON:
                kept = x
            case _:
                return self._as_zeroing(node)
        return replace(self.roles[kept], is_guarded=True) if kept in self.roles else None

    def _is_harmless(self, fill: float, kept: Node) -> bool:
        """Whether the fill leaves an empty row's weights equal: it is one for the row, zero, or infinite in f16."""
        return kept.size == self.peak.size or fill == 0 or abs(fill) > HALF_MAX

    def _as_zeroing(self, node: Node) -> _Role | None:
        """The role of `where(mask, x, 0)` or `x * mask`, where the mask is the softmax's own, or one for whole rows."""
        match node:
            case ops.Select(test, x, ops.Constant(scalar=0)):
                shown = _signed(test, True)
            case ops.Multiply(x, test) if isinstance(builders.unviewed(test, ops.Reshape), ops.ToFloat):
                shown = _signed(test, True)
            case ops.Multiply(test, x) if isinstance(builders.unviewed(test, ops.Reshape), ops.ToFloat):
                shown = _signed(test, True)
            case ops.Select(test, ops.Constant(scalar=0), x):
                shown = _signed(test, False)
            case _:
                return None
        if not (role := self.roles.get(x)) or role.part not in (_Part.POWERS, _Part.WEIGHTS):
            return None
        if self.selection and shown == self.selection[0]:
            return _Role(role.part, is_guarded=True)
        is_by_rows = is_known_beforehand(test) and all(test.shape[axis] == 1 for axis in self.peak.axes)
        return replace(role, is_guarded=True) if is_by_rows and role.part is _Part.WEIGHTS else None

    @cached_property
    def selection(self) -> tuple[_Visible, Node] | None:
        """For `where(mask, scores, fill)`: the visible keys, and the scores."""
        if not isinstance(self.x, ops.Select) or not is_known_beforehand(test := self.x.condition):
            return None
        is_shown = self.x.on_true.scalar is None
        scores, fill = self.x.inputs[1:] if is_shown else self.x.inputs[:0:-1]
        if fill.scalar is None or fill.scalar > _LOWEST_SCORE:
            return None
        # A second mask could bring all visible scores down to a finite fill, and the hidden keys would have weight.
        return (_signed(test, is_shown), scores) if fill.scalar == -np.inf or mask_of(scores).scalar == 0 else None

    def plain(self, weights: Node, copies: dict[Node, Node], respell: _Respell) -> Node:
        """The same value as these guarded weights. `copies` has the nodes to build on."""
        x, axes = copies[self.x], self.peak.axes
        values: dict[Node, Node] = {self.peak: reduce_max(mask_of(x), axes)}
        for node in list(self.roles)[1:]:
            values[node] = self._for_one_key(node, values, copies)
        if isinstance(total := respell(values[weights], values[self.peak]), ops.Constant) and np.ptp(total.value) == 0:
            total = builders.number(total.value.flat[0], x)
        is_empty = elementwise(ops.Equal, total, 0)
        x = x if is_empty.scalar == 0 else elementwise(ops.Select, is_empty, EMPTY, x)
        powers = ops.Exp(subtract(x, ops.ReduceMax(x, axes)))
        return multiply(divide(powers, ops.ReduceSum(powers, axes)), builders.for_host(total))

    def _for_one_key(self, node: Node, values: dict[Node, Node], copies: dict[Node, Node]) -> Node:
        """The node's value if each row had only the key at which its mask peaks. Booleans are 0 and 1 here."""

        def operand(x: Node) -> Node:
            if x in values or x.scalar is not None:
                return values.get(x, x)
            if isinstance(node, ops.Subtract):
                return values[self.peak]
            flags = copies[x] if x.dtype == F32 else elementwise(ops.ToFloat, copies[x])
            if isinstance(node, ops.Select) and node.on_true not in values:  # It is true at the hidden keys.
                return subtract(1, reduce_max(subtract(1, flags), self.peak.axes))
            return reduce_max(flags, self.peak.axes)

        return _on_floats(node, *map(operand, node.inputs))


def _signed(test: Node, value: bool) -> _Visible:
    """Where `test` has this value, in a form that is the same for `~m` being false as for `m` being true."""
    shape = test.shape
    while isinstance(test, ops.LogicalNot | ops.Reshape | ops.ToFloat):
        test, value = test.x, value != isinstance(test, ops.LogicalNot)
    return test, shape, value


def _answer(node: Node, parts: list[_Part | None]) -> bool | None:
    """What the node is in every row that has a score, if it is a test and its operands' ranges tell."""
    match node, parts:
        case ops.IfFinite(_, answer), [part] if part in _RANGES:
            return answer
        case ops.Comparison(_, ops.Constant(scalar=float(bound))), [part, _] if part in _RANGES:
            low, high = _RANGES[part]
            cases = (low < bound, low <= bound <= high, high > bound, False)
            answers = {answer for answer, occurs in zip(_ANSWERS[type(node)], cases, strict=True) if occurs}
            return bool(*answers) if len(answers) == 1 else None
        case _, [_Part.TRUE | _Part.FALSE, _Part.TRUE | _Part.FALSE] if type(node) in _LOGIC:
            return _LOGIC[type(node)](*(part is _Part.TRUE for part in parts))
    return None


def _on_floats(node: Node, x: Node, *others: Node) -> Node:
    """The node's op on a row of one key, in ops that the host has and that fold."""

    def holds(test: type[ops.Comparison], *operands: Node | float) -> Node:
        return elementwise(ops.ToFloat, elementwise(test, *operands))

    match node:
        case ops.Reshape():
            return builders.reshape_operand(x, node.x.shape, node.shape)
        case ops.ReduceSum():
            return x
        case ops.Exp():  # Its operand is 0, unless a floor under the peak has made it very low, or it is NaN.
            return elementwise(ops.Select, elementwise(ops.Greater, x, _UNDERFLOW), 1, elementwise(ops.Maximum, x, 0))
        case ops.Select():
            return elementwise(ops.Select, elementwise(ops.Greater, x, 0), *others)
        case ops.Minimum():
            return elementwise(ops.Select, elementwise(ops.Greater, x, *others), *others, x)
        case ops.IfFinite() if node.origin.name == "is_finite":
            return holds(ops.Greater, math.inf, elementwise(ops.Abs, x))
        case ops.IfFinite(_, answer):
            return holds(ops.Equal, holds(ops.Equal, x, x), answer)
        case ops.Comparison():
            *answers, for_nan = _ANSWERS[type(node)]
            cases = holds(ops.Greater, *others, x), holds(ops.Equal, x, *others), holds(ops.Greater, x, *others)
            total = builders.number(for_nan, x)
            for case, flag in zip(cases, answers, strict=True):
                total = total if flag == for_nan else add(total, multiply(case, flag - for_nan))
            return total
        case ops.LogicalNot():
            return subtract(1, x)
        case ops.LogicalAnd():
            return multiply(x, *others)
    assert isinstance(node, ops.Elementwise)
    return elementwise(ops.Maximum if isinstance(node, ops.LogicalOr) else type(node), x, *others)
