"""Makes graphs that differ from a given one in one place."""

from dataclasses import replace

import numpy as np

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.graph import nodes_of
from jax_npu.compiler.ir.node import Trait
from jax_npu.compiler.ir.types import F32, I32


def with_replaced(outputs, old, new):
    copies = {}
    for node in nodes_of(outputs):
        copies[node] = new if node is old else node.on(*map(copies.get, node.inputs)) if node.inputs else node
    return [copies[x] for x in outputs]


def mutants(outputs):
    """Yields a description and the outputs of each mutant. Some may mean the same as the graph."""
    for node in nodes_of(outputs):
        for change, new in _changes(node):
            if (new.shape, new.dtype) == (node.shape, node.dtype):
                yield f"{node!r} with {change}", with_replaced(outputs, node, new)


def _changes(node):
    match node:
        case ops.Binary(x, y) if not node.has(Trait.COMMUTATIVE):
            yield "swapped operands", node.on(y, x)
        case ops.Select(condition, on_true, on_false):
            yield "swapped operands", node.on(condition, on_false, on_true)
        case ops.Concat(parts):
            yield "swapped operands", node.on(*parts[::-1])
        case ops.Slice(x, ranges):
            moves = [-1 if r.start else int(r[-1] + 1 < n) for r, n in zip(ranges, x.shape, strict=True)]
            moved = (range(r.start + move, r.stop + move, r.step) for r, move in zip(ranges, moves, strict=True))
            yield "moved ranges", replace(node, ranges=tuple(moved))
        case ops.Pad(_, widths, fill):
            yield "mirrored widths", replace(node, widths=tuple(both[::-1] for both in widths))
            yield "another fill", replace(node, fill=fill - 1)
        case ops.Pool() | ops.Convolving() if any(low != high for low, high in node.pads):
            yield "mirrored pads", replace(node, pads=tuple(both[::-1] for both in node.pads))
        case ops.Norm():
            yield "another epsilon", replace(node, epsilon=0.5)
        case ops.Softmax(_, (axis,)) | ops.LogSoftmax(_, (axis,)) if node.rank > 1:
            yield "another axis", replace(node, axes=((axis - 1) % node.rank,))

    if isinstance(node, ops.Elementwise | ops.Attention | ops.Concat):
        for place, x in enumerate(node.inputs):
            if x.dtype == F32 and len(node.inputs) > 1:
                is_constant = isinstance(x, ops.Constant)
                with np.errstate(over="ignore"):
                    other = ops.Constant(x.value * np.float32(1.5) + np.float32(0.25)) if is_constant else ops.Tanh(x)
            elif x.dtype == I32 and isinstance(x, ops.Constant):
                other = ops.Constant(x.value + 1)  # In half precision, a large integer would not change.
            else:
                continue
            yield f"another operand {place}", node.on(*node.inputs[:place], other, *node.inputs[place + 1 :])

    match node:
        case ops.Elementwise(inputs=(ops.Elementwise(inputs=(x, *its_others)) as inner, *others)):
            if {each.dtype for each in (node, x, inner, *others, *its_others)} == {F32}:
                yield "its operand's op after it", inner.on(node.on(x, *others), *its_others)
