"""Takes the update of a KV cache out of the dot that reads it.

Writing one row means copying the whole cache, on the slow cores. The dot can as well read the old cache, and have its
much smaller result, or its other operand, corrected for the new row.
"""

import numpy as np

from jax_npu.compiler.ir import builders, ops
from jax_npu.compiler.ir.builders import add, elementwise, for_host, multiply, subtract, swap_last_axes
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import with_length


def _as_update(node: Node) -> ops.SetRow | None:
    """Reads an update of one row, however it was then reshaped or transposed, as an update in the new layout."""
    match node:
        case ops.SetRow():
            return node
        case ops.Transpose(x, order) if update := _as_update(x):
            axes = [order.index(update.axis)]
        case ops.Reshape(x) if update := _as_update(x):
            axes = next((new for old, new in builders.axis_groups(x.shape, node.shape) if old == [update.axis]), [])
        case _:
            return None
    if len(axes) != 1:
        return None
    old, position, row = (builders.move_operand(operand, node) for operand in update.inputs)
    return ops.SetRow(old, position, row, axes[0])


def _here_and_elsewhere(position: Node, axis: int, length: int) -> tuple[Node, Node]:
    """A mask along `axis` that is 1 at the position, and one that is 1 elsewhere. The host computes both."""
    places = builders.constant(np.arange(length).reshape(with_length((1,) * position.rank, axis, length)))
    here = elementwise(ops.ToFloat, elementwise(ops.Equal, places, position))
    return for_host(here), for_host(subtract(1, here))


def out_of_dot(node: Node) -> Node | None:
    """Lets a matmul read the old cache, on either side, and corrects it for the new row."""
    if not isinstance(node, ops.Matmul):
        return None
    x, y = (builders.reshape(operand, (*[1] * (node.rank - operand.rank), *operand.shape)) for operand in node.inputs)
    if corrected := _with_old_cache(x, y):
        return corrected
    return (corrected := _with_old_cache(swap_last_axes(y), swap_last_axes(x))) and swap_last_axes(corrected)


def _with_old_cache(x: Node, cache: Node) -> Node | None:
    match _as_update(cache):
        case ops.SetRow(old, position, row, axis) if axis >= old.rank - 2 and position.shape[-2:] == (1, 1):
            here, elsewhere = _here_and_elsewhere(position, x.rank - 1, old.shape[axis])
            if axis == old.rank - 1:  # A new key gives one column of the result.
                return add(multiply(ops.Matmul(x, old), elsewhere), multiply(ops.Matmul(x, row), here))
            weight_of_row = ops.ReduceSum(multiply(x, here), (x.rank - 1,))
            return add(ops.Matmul(multiply(x, elsewhere), old), multiply(weight_of_row, row))
    return None


def as_blend(node: Node) -> Node | None:
    """Writes an update that no dot reads as a blend of the old values and the new row."""
    match node:
        case ops.SetRow(old, position, row, axis):
            here, elsewhere = _here_and_elsewhere(position, axis, old.shape[axis])
            return add(multiply(old, elsewhere), multiply(row, here))
    return None
