"""Has the host compute a few nodes for a region, in f32, before the device would round their inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo as hlo

from jax_npu.compiler.hlo.program import Op
from jax_npu.compiler.hlo.types import compare, constant, reduced, tensor_type, with_shape
from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.graph import nodes_of, rewrite
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import BOOL, F32, I32, with_length

# The elementwise ops that StableHLO does not name as the device graph does.
_SPELLINGS: dict[type[Node], Callable[..., Any]] = {
    ops.Equal: partial(compare, direction="EQ"),
    ops.Greater: partial(compare, direction="GT"),
    ops.LogicalAnd: hlo.and_,
    ops.LogicalNot: hlo.not_,
    ops.LogicalOr: hlo.or_,
}


@dataclass(frozen=True)
class _Helper:
    """The `build` of a helper op, with the graph that it computes."""

    node: Node
    write: Callable[..., ir.Value]

    def __call__(self, *arguments: ir.Value) -> ir.Value:
        return self.write(*arguments)


def are_alike(one: Op, other: Op) -> bool:
    """Whether both are helper ops that were made for the same value."""
    nodes = [op.build.node for op in (one, other) if isinstance(op.build, _Helper)]
    return len(nodes) == 2 and one.shape == other.shape and len(set(rewrite(nodes))) == 1


def move_to_host(node: Node) -> Node | None:
    return _on_host(node.x) if isinstance(node, ops.ForHost) else None


def _on_host(node: Node) -> Node:
    """An input of the region with the value of `node`, all of whose ops have the trait ON_HOST."""
    order = nodes_of([node])
    leaves = [x for x in order if isinstance(x, ops.Input)]
    if not leaves:
        return node

    def build(*arguments: ir.Value) -> ir.Value:
        given, values = dict(zip(sources, arguments, strict=True)), dict[Node, ir.Value]()
        for leaf in leaves:
            op = leaf.source
            values[leaf] = hlo.convert(_type(leaf), given[op] if op in given else op.build(*map(given.get, op.inputs)))
        for x in order:
            if x not in values:
                values[x] = _write(x, *(values[y] for y in x.inputs))
        return values[node]

    # An earlier helper like this one runs only if a region reads it, so its value is computed again from its inputs.
    reads = (leaf.source.inputs if leaf.source.name == "mask" else [leaf.source] for leaf in leaves)
    sources = tuple(dict.fromkeys(op for ops_read in reads for op in ops_read))
    types = (_type(node, sources[0].types[0].context),)
    helper = Op("mask", sources, types, node.shape, node.dtype, build=_Helper(node, build))
    return ops.Input(node.shape, helper, node.dtype)


def _write(node: Node, *operands: ir.Value) -> ir.Value:
    match node:
        case ops.Broadcast():
            return _expanded(node, *operands)
        case ops.Concat(axis=axis):
            return hlo.concatenate(list(operands), axis)
        case ops.Constant(value):
            return hlo.convert(_type(node), constant(value))
        case ops.ReduceMax(_, axes):
            return hlo.reshape(_type(node), reduced(operands[0], axes, hlo.maximum, -np.inf))
        case ops.Reshape():
            return hlo.reshape(_type(node), *operands)
        case ops.Slice(_, ranges):
            starts, stops, steps = zip(*((r[0], r[-1] + 1, r.step) for r in ranges), strict=True)
            return hlo.slice(operands[0], starts, stops, steps)
        case ops.Take():
            return _take(node, *operands)
        case ops.ToFloat():
            return hlo.convert(_type(node), *operands)
        case ops.Transpose(_, order):
            return hlo.transpose(operands[0], list(order))
        case ops.Upsample():
            return _upsample(node, *operands)
    return (_SPELLINGS.get(type(node)) or getattr(hlo, node.name))(*(_expanded(node, x) for x in operands))


def _type(node: Node, context: ir.Context | None = None) -> ir.Type:
    return tensor_type(node.shape, BOOL if node.dtype == BOOL else F32, context)


def _expanded(node: Node, value: Any) -> ir.Value:
    return hlo.broadcast_in_dim(with_shape(value.type, node.shape), value, list(range(node.rank)))


def _upsample(node: Node, x: Any) -> ir.Value:
    shape = [n for old, new in zip(x.type.shape, node.shape, strict=True) for n in (old, new // old)]
    wide = hlo.broadcast_in_dim(with_shape(x.type, shape), x, list(range(0, len(shape), 2)))
    return hlo.reshape(_type(node), wide)


def _take(node: ops.Take, x: ir.Value, positions: Any) -> ir.Value:
    indices = hlo.convert(tensor_type(positions.type.shape, I32), positions)
    numbers = hlo.GatherDimensionNumbers.get(
        offset_dims=[axis for axis in range(node.rank) if axis != node.axis],
        collapsed_slice_dims=[node.axis],
        operand_batching_dims=[],
        start_indices_batching_dims=[],
        start_index_map=[node.axis],
        index_vector_dim=1,
    )
    return hlo.gather(x, indices, numbers, list(with_length(node.shape, node.axis, 1)))
