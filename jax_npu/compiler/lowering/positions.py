"""Has the host clamp indices as XLA does, since OpenVINO wraps them or reads garbage."""

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo as hlo

from jax_npu.compiler.hlo.caches.indices import picked_column
from jax_npu.compiler.hlo.program import Op
from jax_npu.compiler.hlo.types import compare, constant, tensor_type
from jax_npu.compiler.ir import builders, ops
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import BOOL, I32, Shape
from jax_npu.compiler.lowering.rules import Operands


def positions_from(start: Op, last: int, count: int, node: Operands, pick: slice = slice(None)) -> Node:
    """A vector of `count` consecutive positions from each picked element of `start`, clamped to 0..last."""
    if (known := known_starts(start, node, pick)) is not None:
        return builders.constant((np.clip(known, 0, last)[:, None] + np.arange(count)).ravel(), I32)
    picked = range(start.size)[pick]

    def build(value: ir.Value) -> ir.Value:
        first = hlo.convert(tensor_type([len(picked)], I32), _clamped(value, start, picked, last)[1])
        table = tensor_type([len(picked), count], I32)
        rows = hlo.add(hlo.broadcast_in_dim(table, first, [0]), hlo.iota(table, 1))
        return hlo.reshape(tensor_type(shape, I32), rows)

    shape = (len(picked) * count,)
    return node(node.helper("clamp", start, shape, I32, build, last, count, picked))


def in_range(start: Op, last: int, node: Operands, pick: slice) -> Op:
    """The condition that clamping changes nothing."""
    picked = range(start.size)[pick]

    def build(value: ir.Value) -> ir.Value:
        return compare(*_clamped(value, start, picked, last), "EQ")

    return node.helper("compare", start, (len(picked),), BOOL, build, last, picked)


def row_to_write(start: Op, last: int, node: Operands, pick: slice) -> Node:
    """The row to write for each picked element of `start`. It is -1, which is no row, if XLA would drop the write."""
    picked = range(start.size)[pick]

    def build(value: ir.Value) -> ir.Value:
        given, clamped = _clamped(value, start, picked, last)
        return hlo.select(compare(given, clamped, "EQ"), clamped, _repeated(-1, len(picked)))

    return node(node.helper("select", start, (len(picked),), I32, build, last, picked))


def known_starts(start: Op, node: Operands, pick: slice) -> np.ndarray | None:
    if start not in node.known:
        start, pick = picked_column(start, pick)
    return node.known[start].astype(np.float64).ravel()[pick] if start in node.known else None


def _clamped(value: ir.Value, start: Op, picked: range, last: int) -> tuple[ir.Value, ir.Value]:
    """The picked elements as 64-bit integers, before and after clamping."""
    flat = hlo.reshape(tensor_type([start.size], np.int64), hlo.convert(tensor_type(start.shape, np.int64), value))
    wide = hlo.slice(flat, [picked.start], [picked.stop], [picked.step])
    low, high = _repeated(0, len(picked)), _repeated(last, len(picked))
    if start.dtype == np.uint64:  # The conversion to int64 has made values from 2**63 up negative.
        return wide, hlo.select(compare(wide, low, "LT"), high, hlo.minimum(wide, high))
    return wide, hlo.clamp(low, wide, high)


def _repeated(number: int, count: int) -> ir.Value:
    return constant(np.full(count, number), np.int64)


def flat_positions(indices: Op, lengths: Shape, strides: Shape, offsets: np.ndarray, node: Operands) -> Node:
    """For each row of indices, the sum of its clamped entries times their strides, plus each of its offsets."""
    picks = [slice(column, None, len(lengths)) for column in range(len(lengths))]

    def build(value: ir.Value) -> ir.Value:
        total = constant(offsets, np.int64)
        for pick, length, stride in zip(picks, lengths, strides, strict=True):
            column = _clamped(value, indices, range(indices.size)[pick], length - 1)[1]
            steps = hlo.multiply(column, _repeated(stride, len(offsets)))
            total = hlo.add(total, hlo.broadcast_in_dim(total.type, steps, [0]))
        return hlo.reshape(tensor_type([offsets.size], np.int64), total)

    return node(node.helper("clamp", indices, (offsets.size,), I32, build, lengths, strides, offsets.tobytes()))


def take(x: Node, positions: Node, axis: int) -> Node:
    if (known := builders.array_of(positions)) is not None and (np.diff(known) == 1).all():
        return builders.narrow(x, axis, int(known[0]), int(known[-1]) + 1)
    return ops.Take(x, positions, axis)
