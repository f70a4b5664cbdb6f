"""Shortens the tests that JAX writes around masks and look-ups. On the NPU each step is a kernel of its own."""

from dataclasses import replace

from jax_npu.compiler.ir import integer_builders as integer
from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import add, broadcast, multiply, reshape, unviewed
from jax_npu.compiler.ir.hostless_ops import IntegerClamp
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import BOOL, I32


def drop_true_operand(node: Node) -> Node | None:
    """`jax.nn.dot_product_attention` starts its mask from a constant of ones."""
    match node:
        case ops.LogicalAnd(x, ops.Constant(scalar=1.0)) | ops.LogicalAnd(ops.Constant(scalar=1.0), x):
            return broadcast(x, node.shape)
    return None


def in_range_by_clamp(node: Node) -> Node | None:
    """Turns `(i >= low) & (i <= high)` into `clamp(i) == i`. The look-up of `jnp.take` has that clamp already."""
    match node:
        case ops.LogicalAnd(
            ops.GreaterEqual(x, ops.Constant(scalar=float(low))), ops.LessEqual(y, ops.Constant(scalar=float(high)))
        ) if x is y and x.dtype == I32 and low <= high:
            flat = reshape(x, (x.size,))
            return reshape(integer.equal(integer.clamp(flat, int(low), int(high)), flat), node.shape)
    return None


def as_clamp(node: Node) -> Node | None:
    """Makes one op of the four of `minimum(maximum(i, low), high)`. The bounds become known only after the splice."""
    match node:
        case ops.Select(
            ops.Greater(raised, ops.Constant(scalar=float(high)) as ceiling),
            on_true,
            ops.Select(ops.Greater(x, ops.Constant(scalar=float(low)) as floor), kept, on_false) as inner,
        ) if (raised, on_true, kept, on_false) == (inner, ceiling, x, floor) and x.dtype == I32:
            clamped = integer.clamp(x, int(low), int(high))
            return clamped if isinstance(clamped, IntegerClamp) else None
    return None


def drop_shift_of_mask(node: Node) -> Node | None:
    """Turns attention's mask `(seen - max(seen)) * c` into `seen * c - c`, if `max(seen)` multiplies its queries.

    Only a row that sees nothing changes. Its scores are all 0, so any constant gives it the same softmax.
    """
    if not isinstance(node, ops.Attention) or not node.bias:
        return None
    match node.bias, unviewed(node.queries, ops.Reshape):
        case (
            ops.Multiply(ops.Subtract(ops.ToFloat() as seen, ops.ReduceMax(x) as peak), ops.Constant(scalar=float(c))),
            ops.Multiply(_, flag),
        ) if x is seen and seen.x.dtype == BOOL and peak.size == 1 and unviewed(flag) is peak:
            return replace(node, bias=add(multiply(seen, c), -c))
    return None


RULES = (drop_true_operand, in_range_by_clamp, as_clamp, drop_shift_of_mask)
