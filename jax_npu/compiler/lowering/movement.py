"""Ops that move data by amounts known at compile time."""

import numpy as np

from jax_npu.compiler.hlo.program import Op
from jax_npu.compiler.ir import builders
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import with_length
from jax_npu.compiler.lowering.rules import Operands, lowers


@lowers("reshape")
def _reshape(op: Op, node: Operands) -> Node:
    return builders.reshape(node(op.inputs[0]), op.shape)


@lowers("transpose")
def _transpose(op: Op, node: Operands) -> Node:
    return builders.transpose(node(op.inputs[0]), op.ints("permutation"))


@lowers("broadcast_in_dim")
def _broadcast(op: Op, node: Operands) -> Node:
    x, axes = node(op.inputs[0]), op.ints("broadcast_dimensions")
    lengths = dict(zip(axes, x.shape, strict=True))
    aligned = [lengths.get(i, 1) for i in range(len(op.shape))]
    return builders.broadcast(builders.reshape(builders.transpose(x, np.argsort(axes)), aligned), op.shape)


@lowers("slice")
def _slice(op: Op, node: Operands) -> Node:
    ranges = map(range, op.ints("start_indices"), op.ints("limit_indices"), op.ints("strides"))
    return builders.take_ranges(node(op.inputs[0]), list(ranges))


@lowers("concatenate")
def _concatenate(op: Op, node: Operands) -> Node:
    return builders.concat([node(x) for x in op.inputs], op.attribute("dimension").value)


@lowers("reverse")
def _reverse(op: Op, node: Operands) -> Node:
    return builders.reverse(node(op.inputs[0]), op.ints("dimensions"))


@lowers("pad")
def _pad(op: Op, node: Operands) -> Node:
    return padded(node(op.inputs[0]), op, node.scalar(op.inputs[1], "padding value"))


def padded(x: Node, op: Op, value: float) -> Node:
    """Pads x as the op does."""
    widths = list(zip(op.ints("edge_padding_low"), op.ints("edge_padding_high"), strict=True))
    for axis, gap in enumerate(op.ints("interior_padding")):
        if gap:  # This pads after the last element too, so the edge's padding shrinks by as much.
            shape = x.shape
            column = builders.reshape(x, (int(np.prod(shape[: axis + 1])), 1, int(np.prod(shape[axis + 1 :]))))
            spaced = builders.pad(column, [(0, 0), (0, gap), (0, 0)], value)
            x = builders.reshape(spaced, with_length(shape, axis, shape[axis] * (gap + 1)))
            widths[axis] = (widths[axis][0], widths[axis][1] - gap)
    return builders.pad(x, widths, value)
