"""Reads a node as a product or a sum, however it was bracketed."""

from collections.abc import Collection

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import divide, multiply
from jax_npu.compiler.ir.graph import walk
from jax_npu.compiler.ir.node import Node, Trait
from jax_npu.compiler.ir.types import Axes

Factor = tuple[Node, int]  # A node with its exponent in a product, or its sign in a sum: 1 or -1.


def factors(node: Node, whole: Collection[Node] = (), depth: int = 4) -> list[Factor]:
    """The factors of a product. Nodes in `whole` are not taken apart."""
    if not isinstance(node, ops.Multiply | ops.Divide) or node in whole or not depth:
        return [] if node.scalar == 1 else [(node, 1)]
    left, right = (factors(x, whole, depth - 1) for x in node.inputs)
    return left + [(x, -power if isinstance(node, ops.Divide) else power) for x, power in right]


def terms(node: Node, depth: int = 2) -> list[Factor]:
    """The terms of a sum, each with its sign."""
    if not isinstance(node, ops.Add | ops.Subtract) or not depth:
        return [(node, 1)]
    left, right = (terms(x, depth - 1) for x in node.inputs)
    return left + [(x, -sign if isinstance(node, ops.Subtract) else sign) for x, sign in right]


def product(first: Node, rest: list[Factor]) -> Node:
    for x, power in rest:
        first = multiply(first, x) if power > 0 else divide(first, x)
    return first


def without(every: list[Factor], *some: Factor) -> list[Factor] | None:
    """The other factors, or None unless all of `some` are there."""
    rest = list(every)
    for factor in some:
        if factor not in rest:
            return None
        rest.remove(factor)
    return rest


def scaled(node: Node) -> tuple[float, Node]:
    """Splits a node into a number and what that number multiplies."""
    match node:
        case ops.Multiply(x, ops.Constant(scalar=float(scale))):
            inner, core = scaled(x)
            return scale * inner, core
    return 1.0, node


def is_reduction(node: Node, kind: type[ops.Reduction], x: Node, axes: Axes | None = None) -> bool:
    """Whether the node is this kind of reduction of x, along these axes or, if none are given, along any."""
    return isinstance(node, kind) and node.x is x and axes in (None, node.axes)


def is_shifted_exp(node: Node, axes: Axes | None = None) -> bool:
    """Whether the node is exp(x - max(x)), with the maximum along these axes or, if none are given, along any."""
    match node:
        case ops.Exp(ops.Subtract(x, peak)):
            return is_reduction(peak, ops.ReduceMax, x, axes)
    return False


def is_weights(node: Node) -> bool:
    """Whether a matmul's operand is a layer's weights. Resident ones with batch axes are more likely keys or values."""
    return isinstance(node, ops.Constant) or (isinstance(node, ops.Resident) and node.rank == 2)


def is_known_beforehand(node: Node) -> bool:
    """Whether the host could compute the node before the region starts."""
    return all(x.has(Trait.ON_HOST) for x in walk([node], lambda x: x.inputs if x.has(Trait.ON_HOST) else ()))
