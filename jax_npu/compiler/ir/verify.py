"""Checks that a graph is well formed. The tests do so after every pass."""

from collections.abc import Iterable

from jax_npu.compiler.ir import hostless_ops, ops
from jax_npu.compiler.ir.graph import nodes_of
from jax_npu.compiler.ir.node import Node, Trait
from jax_npu.compiler.ir.types import BOOL, F32, I32, with_length


def verify(outputs: Iterable[Node], is_final: bool = False) -> None:
    """Raises ValueError for a malformed node. A final graph, which is about to be emitted, has no temporary op."""
    for node in nodes_of(outputs):
        if fault := _fault_of(node) or (is_final and node.has(Trait.TEMPORARY) and "no pass has replaced it"):
            raise ValueError(f"{node!r} of {list(node.inputs)}: {fault}")


def _fault_of(node: Node) -> str | None:
    if node.inputs != node.operands():
        return "its inputs are not its operands"
    if (node.shape, node.dtype) != (node.infer_shape(), node.infer_dtype()):
        return "its type is not the one that its rule gives"
    if not _shapes_fit(node):
        return "the shapes of its operands do not fit"
    return None if _dtypes_fit(node) else "an operand has the wrong dtype"


def _shapes_fit(node: Node) -> bool:
    match node:
        case ops.Elementwise():
            return all(x.rank == node.rank and _repeats_to(x, node, only_ones=True) for x in node.inputs)
        case ops.Reshape(x):
            return x.size == node.size
        case ops.Broadcast(x) | ops.Upsample(x):
            return x.rank == node.rank and _repeats_to(x, node, only_ones=isinstance(node, ops.Broadcast))
        case ops.Transpose(x, order):
            return sorted(order) == list(range(x.rank))
        case ops.Softmax(_, axes) | ops.LogSoftmax(_, axes) if len(axes) != 1:
            return False
        case ops.Pad(_, widths):
            return all(min(both) >= 0 for both in widths)
        case ops.Update(x, positions, rows, axis):
            return axis in range(x.rank) and rows.shape == with_length(x.shape, axis, positions.size)
        case ops.AlongAxes(x, axes):
            return list(axes) == sorted(set(axes) & set(range(x.rank)))
        case ops.Slice(x, ranges):
            return len(ranges) == x.rank and all(
                r and 0 <= r[0] <= r[-1] < n for r, n in zip(ranges, x.shape, strict=True)
            )
        case ops.Concat(parts, axis):
            return len({with_length(part.shape, axis, 0) for part in parts}) == 1
        case ops.Matmul(x, y, (swaps_x, swaps_y)):
            return x.shape[-2 if swaps_x else -1] == y.shape[-1 if swaps_y else -2]
        case ops.Convolving(x, y, groups):
            return x.rank == y.rank and x.shape[1] == groups * y.shape[1]
        case ops.Attention(queries, keys, values):
            return queries.rank == 4 and queries.shape[-1] == keys.shape[-1] and keys.shape[-2] == values.shape[-2]
    return True


def _repeats_to(x: Node, node: Node, only_ones: bool) -> bool:
    pairs = zip(x.shape, node.shape, strict=True)
    return all(old in (1, new) if only_ones else new % old == 0 for old, new in pairs)


def _dtypes_fit(node: Node) -> bool:
    dtypes = [x.dtype for x in node.inputs]
    match node:
        case ops.Select():
            return dtypes[0] == BOOL and dtypes[1] == dtypes[2]
        case ops.ToFloat() | ops.LogicalAnd() | ops.LogicalOr() | ops.LogicalXor() | ops.LogicalNot():
            return set(dtypes) == {BOOL}
        case ops.Take() | ops.Update() | ops.SetRow() | hostless_ops.TakeAlongAxis() | hostless_ops.Scatter():
            return dtypes[1] == I32 and set(dtypes[2:]) <= {dtypes[0]}
        case ops.Movement() | ops.Pad() | ops.Note():
            return len(set(dtypes)) == 1
        case ops.Comparison() | hostless_ops.TopK() | hostless_ops.CumSum():
            return set(dtypes) in ({F32}, {I32})
        case hostless_ops.Integer() | hostless_ops.IntegerClamp() | hostless_ops.FromInteger():
            return set(dtypes) == {I32}
        case hostless_ops.ToInteger():
            return dtypes[0] in (F32, BOOL)
    return set(dtypes) <= {F32}
