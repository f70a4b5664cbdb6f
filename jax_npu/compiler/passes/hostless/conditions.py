"""Shortens the conditions that JAX writes around masks and look-ups. On the NPU each step is a kernel of its own."""

from jax_npu.compiler.ir import exact_builders as exact
from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import broadcast, reshape
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import I32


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
            return reshape(exact.equal(exact.clamp(flat, int(low), int(high)), flat), node.shape)
    return None


RULES = (drop_true_operand, in_range_by_clamp)
