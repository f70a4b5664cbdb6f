"""Reads and writes at indices. The host clamps them as XLA does, since OpenVINO wraps them or reads garbage."""

from collections.abc import Sequence

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo as hlo

from jax_npu.compiler import nodes
from jax_npu.compiler.graph import Node, Unsupported
from jax_npu.compiler.lowering.rules import Operands, lowers, require_floats
from jax_npu.compiler.program import Op
from jax_npu.compiler.types import I32, Shape


def _positions(start: Op, last: int, count: int, node: Operands) -> Node:
    """A vector of `count` consecutive positions from each element of `start`, once that is clamped to 0..last."""
    if start in node.known:
        first = np.clip(node.known[start].astype(np.float64), 0, last).reshape(-1, 1)
        return nodes.constant((first + np.arange(count)).ravel(), I32)

    def build(value: ir.Value) -> ir.Value:
        wide = hlo.convert(_tensor(start.shape, 64), value)
        low, high = (hlo.constant(ir.Attribute.parse(f"dense<{n}> : tensor<i64>")) for n in (0, last))
        if start.dtype == np.uint64:  # Its upper half has just turned negative.
            negative = hlo.compare(wide, hlo.broadcast(low, start.shape), hlo.ComparisonDirectionAttr.get("LT"))
            wide = hlo.select(negative, hlo.broadcast(high, start.shape), wide)
        first = hlo.reshape(_tensor((start.size,)), hlo.convert(_tensor(start.shape), hlo.clamp(low, wide, high)))
        table = _tensor((start.size, count))
        return hlo.reshape(vector, hlo.add(hlo.broadcast_in_dim(table, first, [0]), hlo.iota(table, 1)))

    with start.types[0].context, ir.Location.unknown():
        vector = _tensor((start.size * count,))
    return node.shared(Op("clamp", (start,), (vector,), (start.size * count,), I32, build=build), last, count)


def _tensor(shape: Shape, bits: int = 32) -> ir.Type:
    return ir.RankedTensorType.get(shape, ir.IntegerType.get_signless(bits))


def _take(x: Node, positions: Node, axis: int) -> Node:
    if (known := nodes.array_of(positions)) is not None and (np.diff(known) == 1).all():
        return nodes.narrow(x, axis, int(known[0]), int(known[-1]) + 1)
    return Node("take", (x, positions), nodes.with_length(x.shape, axis, positions.size), {"axis": axis})


@lowers("gather")
def _gather(op: Op, node: Operands) -> Node:
    require_floats(op)
    x, indices = node(op.inputs[0]), op.inputs[1]
    numbers = hlo.GatherDimensionNumbers(op.attribute("dimension_numbers"))
    if len(numbers.start_index_map) != 1 or numbers.operand_batching_dims:
        raise Unsupported("it indexes more than one axis")
    (axis,), sizes = numbers.start_index_map, op.ints("slice_sizes")
    x = nodes.take_ranges(x, [range(x.shape[i] if i == axis else n) for i, n in enumerate(sizes)])
    taken = _take(x, _positions(indices, x.shape[axis] - sizes[axis], sizes[axis], node), axis)

    # Name each axis of `taken` by where it goes in the result.
    batch = [i for i in range(len(op.shape)) if i not in numbers.offset_dims]
    offsets = iter(numbers.offset_dims)
    order = []
    for i in range(x.rank):
        order += batch if i == axis else []
        order += [] if i in numbers.collapsed_slice_dims else [next(offsets)]
    return nodes.transpose(nodes.reshape(taken, [op.shape[i] for i in order]), np.argsort(order))


def _windows(starts: Sequence[Op], whole: Shape, part: Shape, node: Operands) -> dict[int, Node]:
    """The positions that a window covers, along each axis that it does not fill."""
    return {i: _positions(at, whole[i] - part[i], part[i], node) for i, at in enumerate(starts) if part[i] < whole[i]}


@lowers("dynamic_slice")
def _dynamic_slice(op: Op, node: Operands) -> Node:
    require_floats(op)
    x = node(op.inputs[0])
    for axis, positions in _windows(op.inputs[1:], x.shape, op.shape, node).items():
        x = _take(x, positions, axis)
    return x


@lowers("dynamic_update_slice")
def _dynamic_update_slice(op: Op, node: Operands) -> Node:
    require_floats(op)
    x, update = map(node, op.inputs[:2])
    return _update(x, update, _windows(op.inputs[2:], x.shape, update.shape, node))


def _update(x: Node, update: Node, windows: dict[int, Node]) -> Node:
    """Writes one axis at a time, those with known positions outermost, so that later slices can see through them."""
    if not windows:
        return update
    axis = min(windows, key=lambda axis: nodes.array_of(windows[axis]) is None)
    positions = windows[axis]
    part = _update(_take(x, positions, axis), update, {i: p for i, p in windows.items() if i != axis})
    if (known := nodes.array_of(positions)) is None:
        return Node("update", (x, positions, part), x.shape, {"axis": axis})
    before, after = nodes.narrow(x, axis, 0, int(known[0])), nodes.narrow(x, axis, int(known[-1]) + 1, x.shape[axis])
    return nodes.concat([before, part, after], axis)
