"""Has the host compute a few nodes for a region, in f32, before the device would round their inputs."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo as hlo

from jax_npu.compiler.graph import Node, nodes_of
from jax_npu.compiler.nodes import unbroadcast
from jax_npu.compiler.program import Op
from jax_npu.compiler.types import BOOL


def for_host(node: Node) -> Node:
    """Marks a value for `move_to_host`. Until then, equal ones can become one, as the masks of all layers do."""
    return node if unbroadcast(node).op == "constant" else Node("for_host", (node,), node.shape)


def move_to_host(node: Node) -> Node | None:
    return on_host(node.inputs[0], "mask") if node.op == "for_host" else None


def on_host(node: Node, name: str) -> Node:
    """An input of the region with the value of `node`, whose graph has only the ops in `HOST_OPS`."""
    order = nodes_of([node])
    leaves = [x for x in order if x.op == "input"]
    if not leaves:
        return node

    def build(*arguments: ir.Value) -> ir.Value:
        values = {leaf: hlo.convert(_type(leaf), value) for leaf, value in zip(leaves, arguments, strict=True)}
        for x in order:
            if x not in values:
                values[x] = HOST_OPS[x.op](x, *(values[y] for y in x.inputs))
        return values[node]

    sources = tuple(leaf.attrs["source"] for leaf in leaves)
    with sources[0].types[0].context, ir.Location.unknown():
        helper = Op(name, sources, (_type(node),), node.shape, node.dtype, build=build)
    return Node("input", (), node.shape, {"source": helper}, node.dtype)


def _type(node: Node) -> ir.Type:
    return ir.RankedTensorType.get(
        node.shape, ir.IntegerType.get_signless(1) if node.dtype == BOOL else ir.F32Type.get()
    )


def _constant(value: Any) -> ir.Value:
    as_floats: Any = np.array(value, np.float32, order="C")
    return hlo.constant(ir.DenseElementsAttr.get(as_floats))


def _expanded(node: Node, value: Any) -> ir.Value:
    return hlo.broadcast_in_dim(
        ir.RankedTensorType.get(node.shape, value.type.element_type), value, list(range(node.rank))
    )


def _elementwise(make: Callable[..., Any]) -> Callable[..., Any]:
    return lambda node, *operands: make(*(_expanded(node, value) for value in operands))


def _reduce_max(node: Node, x: ir.Value) -> ir.Value:
    axes, scalar = node.attrs["axes"], ir.RankedTensorType.get([], ir.F32Type.get())
    kept = ir.RankedTensorType.get([n for axis, n in enumerate(node.shape) if axis not in axes], ir.F32Type.get())
    reduce = hlo.ReduceOp([kept], [x], [_constant(-np.inf)], list(axes))
    body = reduce.regions[0].blocks.append(scalar, scalar)
    with ir.InsertionPoint(body):
        hlo.return_([hlo.maximum(*body.arguments)])
    return hlo.reshape(_type(node), reduce.result)


def _upsample(node: Node, x: Any) -> ir.Value:
    shape = [n for old, new in zip(x.type.shape, node.shape, strict=True) for n in (old, new // old)]
    wide = hlo.broadcast_in_dim(ir.RankedTensorType.get(shape, x.type.element_type), x, list(range(0, len(shape), 2)))
    return hlo.reshape(_type(node), wide)


HOST_OPS: dict[str, Callable[..., Any]] = {
    **{name: _elementwise(getattr(hlo, name)) for name in ("abs", "add", "subtract", "multiply", "divide")},
    **{name: _elementwise(getattr(hlo, name)) for name in ("maximum", "minimum", "select")},
    "broadcast": _expanded,
    "concat": lambda node, *parts: hlo.concatenate(list(parts), node.attrs["axis"]),
    "constant": lambda node: hlo.convert(_type(node), _constant(node.value)),
    "equal": _elementwise(lambda x, y: hlo.compare(x, y, hlo.ComparisonDirectionAttr.get("EQ"))),
    "greater": _elementwise(lambda x, y: hlo.compare(x, y, hlo.ComparisonDirectionAttr.get("GT"))),
    "logical_and": _elementwise(hlo.and_),
    "logical_not": _elementwise(hlo.not_),
    "logical_or": _elementwise(hlo.or_),
    "reduce_max": _reduce_max,
    "reshape": lambda node, x: hlo.reshape(_type(node), x),
    "slice": lambda node, x: hlo.slice(
        x, *zip(*((r[0], r[-1] + 1, r.step) for r in node.attrs["ranges"]), strict=True)
    ),
    "to_float": lambda node, x: hlo.convert(_type(node), x),
    "transpose": lambda node, x: hlo.transpose(x, list(node.attrs["order"])),
    "upsample": _upsample,
}
