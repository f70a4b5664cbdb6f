"""Takes the update of a KV cache out of the dot that reads it.

Writing one row means copying the whole cache, on the slow cores. The dot can as well read the old cache, and have its
much smaller result, or its other operand, corrected for the new row.
"""

import numpy as np

from jax_npu.compiler import nodes
from jax_npu.compiler.graph import Node
from jax_npu.compiler.host_helpers import for_host
from jax_npu.compiler.nodes import add, elementwise, matmul, multiply, subtract


def _unpack(node: Node) -> tuple[Node, Node, Node, int] | None:
    """Reads a view of an update of one row as (old values, position, row, axis)."""
    if node.op == "update":
        old, position, row = node.inputs
        return (old, position, row, node.attrs["axis"]) if position.size == 1 else None
    if node.op not in ("reshape", "transpose") or not (inner := _unpack(node.inputs[0])):
        return None
    old, position, row, axis = inner
    if node.op == "transpose":
        order = node.attrs["order"]
        return nodes.transpose(old, order), position, nodes.transpose(row, order), order.index(axis)
    for before, after in nodes.axis_groups(old.shape, node.shape):
        if before == [axis] and len(after) == 1:
            row_shape = nodes.with_length(node.shape, after[0], 1)
            return nodes.reshape(old, node.shape), position, nodes.reshape(row, row_shape), after[0]
    return None


def out_of_dot(node: Node) -> Node | None:
    if node.op != "matmul" or not (found := _unpack(node.inputs[1])):
        return None
    x, (old, position, row, axis) = node.inputs[0], found
    if axis < old.rank - 2:
        return None
    shape = (*[1] * (node.rank - 1), old.shape[axis])
    places = nodes.constant(np.arange(shape[-1]).reshape(shape))
    here = elementwise("to_float", elementwise("equal", places, nodes.reshape(position, [1] * node.rank)))
    here, elsewhere = for_host(here), for_host(subtract(1, here))
    if axis == old.rank - 1:  # Keys: the row gives one column of the result.
        return add(multiply(matmul(x, old), elsewhere), multiply(matmul(x, row), here))
    weight_of_row = nodes.along("reduce_sum", multiply(x, here), [x.rank - 1])
    return add(
        matmul(multiply(x, elsewhere), old),
        multiply(weight_of_row, nodes.reshape(row, (*[1] * (node.rank - row.rank), *row.shape))),
    )
