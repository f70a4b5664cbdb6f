"""Takes the update of a KV cache out of the dot that reads it.

Writing one row means copying the whole cache, on the slow cores. The dot can as well read the old cache, and have its
much smaller result, or its other operand, corrected for the new row.
"""

import numpy as np

from jax_npu.compiler import nodes
from jax_npu.compiler.graph import Node
from jax_npu.compiler.host_helpers import for_host
from jax_npu.compiler.nodes import add, elementwise, matmul, multiply, subtract, swap_last_axes


def _unpack(node: Node) -> tuple[Node, Node, Node, int] | None:
    """Reads a view of an update of one row as (old values, position, row, axis)."""
    if node.op == "set_row":
        old, position, row = node.inputs
        return old, position, row, node.attrs["axis"]
    if node.op not in ("reshape", "transpose") or not (inner := _unpack(node.inputs[0])):
        return None
    *parts, axis = inner
    if node.op == "transpose":
        axes = [node.attrs["order"].index(axis)]
    else:
        axes = next((new for old, new in nodes.axis_groups(parts[0].shape, node.shape) if old == [axis]), [])
    if len(axes) != 1:
        return None
    old, position, row = (nodes.move_operand(part, node) for part in parts)
    return old, position, row, axes[0]


def _here_and_elsewhere(position: Node, axis: int, length: int) -> tuple[Node, Node]:
    """Masks along `axis`, which the host computes."""
    places = nodes.constant(np.arange(length).reshape(nodes.with_length((1,) * position.rank, axis, length)))
    here = elementwise("to_float", elementwise("equal", places, position))
    return for_host(here), for_host(subtract(1, here))


def out_of_dot(node: Node) -> Node | None:
    if node.op != "matmul":
        return None
    x, y = (nodes.reshape(operand, (*[1] * (node.rank - operand.rank), *operand.shape)) for operand in node.inputs)
    if corrected := _with_old_cache(x, y):
        return corrected
    return (corrected := _with_old_cache(swap_last_axes(y), swap_last_axes(x))) and swap_last_axes(corrected)


def _with_old_cache(x: Node, cache: Node) -> Node | None:
    if not (found := _unpack(cache)):
        return None
    old, position, row, axis = found
    if axis < old.rank - 2 or position.shape[-2:] != (1, 1):
        return None
    here, elsewhere = _here_and_elsewhere(position, x.rank - 1, old.shape[axis])
    if axis == old.rank - 1:  # Keys: the row gives one column of the result.
        return add(multiply(matmul(x, old), elsewhere), multiply(matmul(x, row), here))
    weight_of_row = nodes.along("reduce_sum", multiply(x, here), [x.rank - 1])
    return add(matmul(multiply(x, elsewhere), old), multiply(weight_of_row, row))


def as_blend(node: Node) -> Node | None:
    """For an update that no dot reads."""
    if node.op != "set_row":
        return None
    (old, position, row), axis = node.inputs, node.attrs["axis"]
    here, elsewhere = _here_and_elsewhere(position, axis, old.shape[axis])
    return add(multiply(old, elsewhere), multiply(row, here))
