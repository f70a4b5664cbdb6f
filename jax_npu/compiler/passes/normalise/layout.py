"""Puts off each transpose for as long as the ops after it can do without, in the hope that another cancels it.

An NHWC network then runs in NCHW from end to end. Reshapes that only add or drop axes of length 1 are put off too,
which makes a `keepdims` reduction, or a vmapped layer, look like the plain one.
"""

from dataclasses import dataclass, replace
from typing import TypeVar

from jax_npu.compiler.ir import builders, ops
from jax_npu.compiler.ir.graph import nodes_of
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import Shape

T = TypeVar("T")


def _long_axes(shape: Shape) -> list[int]:
    return [axis for axis, length in enumerate(shape) if length != 1]


@dataclass(frozen=True)
class View:
    """A value of this shape, whose axes are those of `core` in another order."""

    core: Node
    shape: Shape
    axes: dict[int, int]  # The core's axis for each axis that is longer than 1.

    @staticmethod
    def of(node: Node) -> "View":
        return View(node, node.shape, {axis: axis for axis in _long_axes(node.shape)})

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
    views: dict[Node, View] = {}
    for node in nodes_of(outputs):
        match node:
            case ops.Reduction(x, (axis,)) if axis == x.rank - 1 and x.shape[axis] > 1:
                # A norm or a softmax wants its axis last, and the dense layers around it do too.
                if views[x].axes[axis] != max(views[x].axes.values()):
                    views[x] = View.of(views[x].plain())
        operands = [views[x] for x in node.inputs]
        views[node] = _as_view(node, operands) or View.of(node.on(*(operand.plain() for operand in operands)))
    return [views[node].plain() for node in outputs]


def _as_view(node: Node, operands: list[View]) -> View | None:
    """The node's result without a transpose, or None if it needs its operands in their plain layout."""
    match node, operands:
        case ops.Transpose(_, order), [View(core, _, axes)]:
            return View(core, node.shape, {new: axes[old] for new, old in enumerate(order) if old in axes})
        case ops.Reshape(), [View(core, shape, axes)]:
            before, after = _long_axes(shape), _long_axes(node.shape)
            if [shape[axis] for axis in before] != [node.shape[axis] for axis in after]:
                return None
            return View(core, node.shape, {new: axes[old] for old, new in zip(before, after, strict=True)})

    # Other ops follow the layout of an operand that has all their long axes. An input has no layout of its own yet.
    needed = {axis for shape in (node.shape, *(x.shape for x in operands)) for axis in _long_axes(shape)}
    leads = [x for x in operands if needed <= x.axes.keys() and not isinstance(x.core, ops.Constant)]
    lead = min(leads, key=lambda x: isinstance(x.core, ops.Input), default=None)
    if lead is None or (moved := _in_layout_of(lead, node, operands)) is None:
        return None
    return View(moved, node.shape, {axis: lead.axes[axis] for axis in _long_axes(node.shape)})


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
            if not isinstance(x, ops.Constant) and not isinstance(y, ops.Constant):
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
