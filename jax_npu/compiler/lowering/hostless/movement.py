"""Moves the data that a region does not, in an exported model: integers, booleans, and the parts beside empty ones."""

from collections.abc import Callable

import numpy as np

from jax_npu.compiler.hlo.groups import LAYOUTS
from jax_npu.compiler.hlo.program import Op
from jax_npu.compiler.ir import builders, ops
from jax_npu.compiler.ir import integer_builders as integer
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import BOOL, F32, FLOATS
from jax_npu.compiler.lowering.hostless.rules import lowers_without_host
from jax_npu.compiler.lowering.movement import padded
from jax_npu.compiler.lowering.rules import RULES, Operands


@lowers_without_host(*LAYOUTS, "gather")
def _movement(op: Op, node: Operands) -> Node | None:
    if not op.is_integer and op.dtype not in (BOOL, *FLOATS):
        return None
    if op.name == "pad":
        x, fill = map(node, op.inputs)
        return filled(lambda y, value: padded(y, op, value), x, fill) if x.size else spread(fill, op.shape)
    if op.name == "dynamic_update_slice" and not op.inputs[1].size:
        return node(op.inputs[0])
    return RULES[op.name](op, node)  # The rules for floats serve any type.


def spread(scalar: Node, shape: tuple[int, ...]) -> Node:
    return builders.broadcast(builders.with_rank(scalar, len(shape)), shape)


def filled(pad: Callable[[Node, float], Node], x: Node, fill: Node) -> Node:
    """Pads x with a scalar node. OpenVINO's own padding is a constant, which it holds as a float."""
    if x.dtype == BOOL:  # Intel's compiler for 5010 refuses some pads of booleans.
        return integer.greater(filled(pad, integer.as_integers(x), integer.as_integers(fill)), 0)
    if fill.scalar is not None and (x.dtype == F32 or abs(fill.scalar) <= 1):
        return pad(x, fill.scalar)
    ones = pad(builders.constant(np.broadcast_to(1, x.shape)), 0)
    is_inside = builders.elementwise(ops.Less, 0, ones)
    return ops.Select(is_inside, pad(x, 0), builders.with_rank(fill, x.rank))
