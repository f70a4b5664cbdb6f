"""Puts off each transpose for as long as the ops after it can do without, in the hope that another cancels it.

An NHWC network then runs in NCHW from end to end. Reshapes that only add or drop axes of length 1 are put off too,
which makes a `keepdims` reduction, or a vmapped layer, look like the plain one.
"""

import math
from dataclasses import dataclass, replace
from typing import TypeVar

from jax_npu.compiler.ir import builders, ops
from jax_npu.compiler.ir.graph import nodes_of
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import Axes, Shape, long_axes

T = TypeVar("T")


@dataclass(frozen=True)
class View:
    """A value of this shape, whose axes are those of `core` in another order."""

    core: Node
    shape: Shape
    axes: dict[int, int]  # The core's axis for each axis that is longer than 1.

    @staticmethod
    def of(node: Node) -> "View":
        return View(node, node.shape, {axis: axis for axis in long_axes(node.shape)})

    def arranged(self, places: dict[int, int], rank: int) -> Node:
        """The value at this rank, with each of its long axes where `places` says."""
        shape = [1] * rank
        for axis in self.axes:
            shape[places[axis]] = self.shape[axis]
        slots = sorted(self.axes.values())
        sources = [self.axes[axis] for axis in sorted(self.axes, key=places.__getitem__)]
        order = [sources[slots.index(axis)] if axis in slots else axis for axis in range(self.core.rank)]
        return builders.reshape(builders.transpose(self.core, order), shape)

    def plain(self) -> Node:
        return self.arranged({axis: axis for axis in self.axes}, len(self.shape))

    def by_core_axis(self, values: tuple[T, ...], otherwise: T) -> tuple[T, ...]:
        """Reorders one value for each axis of the view into one for each axis of the core."""
        own = {core: values[axis] for axis, core in self.axes.items()}
        return tuple(own.get(axis, otherwise) for axis in range(self.core.rank))


def sink_transposes(outputs: list[Node]) -> list[Node]:
    """Runs each op in the layout that its operands already have, and transposes only where an op needs it."""
    order, views = nodes_of(outputs), dict[Node, View]()
    # A norm or a softmax wants its axis last, and the dense layers around it do too.
    along_rows = {_first_step(node) for node in order if _reduces_rows(node)}
    for node in order:
        if node in along_rows and (view := views[x := node.inputs[0]]).axes[x.rank - 1] != max(view.axes.values()):
            views[x] = View.of(view.plain())
        operands = [views[x] for x in node.inputs]
        views[node] = as_view(node, operands) or View.of(node.on(*(operand.plain() for operand in operands)))
    return [views[node].plain() for node in outputs]


def _reduces_rows(node: Node) -> bool:
    return isinstance(node, ops.Reduction) and node.axes == (node.rank - 1,) and node.x.shape[-1] > 1


def _first_step(reduction: Node) -> Node:
    """A norm starts at the square that it sums. With a transpose between the two, it would not be recognised."""
    match reduction.inputs[0]:
        case ops.Multiply(x, y) as square if x is y:
            return x if isinstance(x, ops.Abs) else square
    return reduction


def as_view(node: Node, operands: list[View]) -> View | None:
    """The node's result without a transpose, or None if it needs its operands in their plain layout."""
    match node, operands:
        case ops.Transpose(_, order), [View(core, _, axes)]:
            return View(core, node.shape, {new: axes[old] for new, old in enumerate(order) if old in axes})
        case ops.Reshape(), [View(core, shape, axes)]:
            before, after = long_axes(shape), long_axes(node.shape)
            if [shape[axis] for axis in before] != [node.shape[axis] for axis in after]:
                return None
            return View(core, node.shape, {new: axes[old] for old, new in zip(before, after, strict=True)})

    # Other ops follow the layout of an operand that has all their long axes. An input has no layout of its own yet.
    needed = {axis for shape in (node.shape, *(x.shape for x in operands)) for axis in long_axes(shape)}
    leads = [x for x in operands if needed <= x.axes.keys() and not isinstance(x.core, ops.Stored)]
    lead = min(leads, key=lambda x: isinstance(x.core, ops.Input), default=None)
    if lead is None or (moved := _in_layout_of(lead, node, operands)) is None:
        return None
    return View(moved, node.shape, {axis: lead.axes[axis] for axis in long_axes(node.shape)})


def _in_layout_of(lead: View, node: Node, operands: list[View]) -> Node | None:
    """The same op in the layout of the core of `lead`, or None if it cannot be done there."""
    inputs = (operand.arranged(lead.axes, lead.core.rank) for operand in operands)
    match node:
        case ops.Elementwise():
            return node.on(*inputs)
        case ops.AlongAxes(_, axes) if set(axes) <= lead.axes.keys():
            return replace(node, x=next(inputs), axes=tuple(sorted(lead.axes[axis] for axis in axes)))
        case ops.Concat(_, axis):
            return replace(node, parts=tuple(inputs), axis=lead.axes[axis])
        case ops.Upsample(_, dims):
            return replace(node, x=next(inputs), dims=lead.by_core_axis(dims, 1))
        case ops.Slice(_, ranges):
            return replace(node, x=next(inputs), ranges=lead.by_core_axis(ranges, range(1)))
        case ops.Pad(_, widths):
            return replace(node, x=next(inputs), widths=lead.by_core_axis(widths, (0, 0)))
    return None


def into_outer_product(node: Node) -> Node | None:
    """Reshapes or transposes the two small factors of an outer product, such as a norm's 1 / deviation and its gain."""
    match node.inputs:
        case [ops.Multiply(x, ops.Constant() as gain) as product] if isinstance(node, ops.Reshape | ops.Transpose):
            if x.size < product.size:
                moved = [builders.move_operand(factor, node) for factor in (x, gain)]
                return builders.multiply(*moved) if [y.size for y in moved] == [x.size, gain.size] else None
    return None


def transposed_product(node: Node) -> Node | None:
    """Turns (x @ y).T, as in the gradient of a weight, into y.T @ x.T. A matmul transposes its operands for free."""
    match node:
        case ops.Transpose(ops.Matmul(x, y) as product, (1, 0)) if product.users <= 1:
            if not isinstance(x, ops.Stored) and not isinstance(y, ops.Stored):
                return ops.Matmul(builders.swap_last_axes(y), builders.swap_last_axes(x))
    return None


def into_matmul(node: Node) -> Node | None:
    """Lets a matmul swap its operands' last axes, which is free. What is left of a transpose then moves whole rows."""
    match node:
        case ops.Matmul(x, y, (False, False)):
            swaps = [isinstance(each, ops.Transpose) and each.order[-2] == each.rank - 1 for each in (x, y)]
            x, y = (builders.swap_last_axes(each) if swap else each for each, swap in zip((x, y), swaps, strict=True))
            return replace(node, x=x, y=y, swapped=(swaps[0], swaps[1])) if any(swaps) else None
    return None


def weights_by_rows(node: Node) -> Node | None:
    """Lays a matmul's resident weights out as (outputs, inputs), which the NPU reads without moving them."""
    match node:
        case ops.Matmul(_, y, (swaps_x, False)):
            order = (*range(y.rank - 2), y.rank - 1, y.rank - 2)
            if not isinstance(y, ops.Constant) and (moved := moved_weights(y, order)):
                return replace(node, y=moved, swapped=(swaps_x, True))
    return None


def moved_weights(node: Node, order: Axes, depth: int = 3) -> Node | None:
    """Transposes weights, and any scale and zero point of theirs, in their device copies. None for other values."""
    match node:
        case ops.Stored():
            return builders.transpose(node, order)
        case ops.Transpose(x, first):
            return moved_weights(x, tuple(first[axis] for axis in order), depth)
        case ops.Reshape(x) if order == (1, 0):
            for split in (axis for axis in range(x.rank) if math.prod(x.shape[:axis]) == node.shape[0]):
                moved = moved_weights(x, (*range(split, x.rank), *range(split)), depth)
                return moved and builders.reshape(moved, node.shape[::-1])
        case ops.Reshape(x, (count, inputs, outputs)) if order == (0, 2, 1) and x.shape[0] == count:
            for split in (axis for axis in range(1, x.rank) if math.prod(x.shape[1:axis]) == inputs):
                moved = moved_weights(x, (0, *range(split, x.rank), *range(1, split)), depth)
                return moved and builders.reshape(moved, (count, outputs, inputs))
        case ops.Multiply(x, y) | ops.Divide(x, y) | ops.Subtract(x, y) | ops.Add(x, y) if depth:
            if (left := moved_weights(x, order, depth - 1)) and (right := moved_weights(y, order, depth - 1)):
                return node.on(left, right)
    return None
