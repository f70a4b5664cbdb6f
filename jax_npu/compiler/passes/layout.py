"""Puts off each transpose for as long as the ops after it can do without, in the hope that another cancels it.

An NHWC network so runs in NCHW from end to end. Axes of length 1 come and go for free in the same way, which makes a
`keepdims` reduction, or a vmapped layer, look like the plain one.
"""

from dataclasses import dataclass

import numpy as np

from jax_npu.compiler import nodes
from jax_npu.compiler.graph import Node, nodes_of
from jax_npu.compiler.types import Shape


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
        return nodes.reshape(nodes.transpose(self.core, order), shape)

    def plain(self) -> Node:
        return self.arranged({axis: axis for axis in self.axes}, len(self.shape))

    def with_core(self, core: Node, shape: Shape) -> "View":
        return View(core, shape, {axis: self.axes[axis] for axis in _long_axes(shape)})


def sink_transposes(outputs: list[Node]) -> list[Node]:
    views: dict[Node, View] = {}
    for node in nodes_of(outputs):
        if node.op in nodes.REDUCTIONS and node.attrs["axes"] == (node.rank - 1,):
            # A norm or a softmax wants its axis last, and the dense layers around it do too.
            view = views[x := node.inputs[0]]
            if view.axes[node.rank - 1] != max(view.axes.values()):
                views[x] = View.of(view.plain())
        operands = [views[x] for x in node.inputs]
        moved = _in_any_layout(node, operands) if operands else None
        views[node] = moved or View.of(node.on(*(operand.plain() for operand in operands)))
    return [views[node].plain() for node in outputs]


def _in_any_layout(node: Node, operands: list[View]) -> View | None:
    first = operands[0]
    if node.op == "transpose":
        moved = {axis: first.axes[old] for axis, old in enumerate(node.attrs["order"]) if old in first.axes}
        return View(first.core, node.shape, moved)
    if node.op == "reshape":
        before, after = _long_axes(first.shape), _long_axes(node.shape)
        if [first.shape[axis] for axis in before] != [node.shape[axis] for axis in after]:
            return None
        return View(first.core, node.shape, {new: first.axes[old] for old, new in zip(before, after, strict=True)})

    # The rest follow the layout of an operand that has all their long axes. An input has no layout of its own yet.
    needed = {axis for shape in (node.shape, *(x.shape for x in operands)) for axis in _long_axes(shape)}
    leads = [x for x in operands if needed <= x.axes.keys() and x.core.op != "constant"]
    lead = min(leads, key=lambda x: x.core.op == "input", default=None)
    if lead is None or (attrs := _attributes_in(lead, node)) is None:
        return None
    shape = [1] * lead.core.rank
    for axis in _long_axes(node.shape):
        shape[lead.axes[axis]] = node.shape[axis]
    inputs = (operand.arranged(lead.axes, lead.core.rank) for operand in operands)
    return lead.with_core(node.on(*inputs, shape=tuple(shape), **attrs), node.shape)


def _attributes_in(lead: View, node: Node) -> dict[str, object] | None:
    """What changes about an op that is done in the layout of `lead`, or None if it cannot be."""

    def by_core_axis(values: tuple[object, ...], otherwise: object) -> tuple[object, ...]:
        own = {core: values[axis] for axis, core in lead.axes.items()}
        return tuple(own.get(axis, otherwise) for axis in range(lead.core.rank))

    if node.op in nodes.ELEMENTWISE or node.op == "upsample":
        return {}
    if node.op in nodes.ALONG_AXES and set(node.attrs["axes"]) <= lead.axes.keys():
        return {"axes": tuple(np.sort([lead.axes[axis] for axis in node.attrs["axes"]]).tolist())}
    if node.op == "concat":
        return {"axis": lead.axes[node.attrs["axis"]]}
    if node.op == "slice":
        return {"ranges": by_core_axis(node.attrs["ranges"], range(1))}
    if node.op == "pad":
        return {"widths": by_core_axis(node.attrs["widths"], (0, 0))}
    return None


def into_outer_product(node: Node) -> Node | None:
    """A norm's 1 / deviation times its gain has no layout to follow, so its two small factors move in its place."""
    if node.op not in ("reshape", "transpose") or (product := node.inputs[0]).op != "multiply":
        return None
    x, gain = product.inputs
    if gain.op != "constant" or x.size == product.size:
        return None
    moved = [nodes.move_operand(factor, node) for factor in product.inputs]
    return nodes.multiply(*moved) if [y.size for y in moved] == [x.size, gain.size] else None


def transposed_product(node: Node) -> Node | None:
    """As in the gradient of a weight. A matmul transposes its operands for free, and not its result."""
    if node.op != "transpose" or (product := node.inputs[0]).op != "matmul" or product.users > 1:
        return None
    x, y = product.inputs
    if node.attrs["order"] != (1, 0) or "constant" in (x.op, y.op):
        return None
    return nodes.matmul(nodes.swap_last_axes(y), nodes.swap_last_axes(x))


def into_matmul(node: Node) -> Node | None:
    """A matmul swaps its operands' last axes for free. What is left to a transpose then moves whole rows."""
    if node.op != "matmul" or "swapped" in node.attrs:
        return None
    swapped = tuple(x.op == "transpose" and x.attrs["order"][-2] == x.rank - 1 for x in node.inputs)
    operands = (nodes.swap_last_axes(x) if swap else x for x, swap in zip(node.inputs, swapped, strict=True))
    return node.on(*operands, swapped=swapped)
