"""Reads a node as a product or a sum, however it was bracketed."""

from collections.abc import Collection

from jax_npu.compiler.graph import Node
from jax_npu.compiler.nodes import divide, multiply

Factor = tuple[Node, int]  # With its exponent, 1 or -1.


def factors(node: Node, whole: Collection[Node] = (), depth: int = 4) -> list[Factor]:
    """Those in `whole` are not taken apart."""
    if node.op not in ("multiply", "divide") or node in whole or not depth:
        return [] if node.scalar == 1 else [(node, 1)]
    left, right = (factors(x, whole, depth - 1) for x in node.inputs)
    return left + [(x, -power if node.op == "divide" else power) for x, power in right]


def terms(node: Node, depth: int = 2) -> list[Factor]:
    """Each with its sign."""
    if node.op not in ("add", "subtract") or not depth:
        return [(node, 1)]
    left, right = (terms(x, depth - 1) for x in node.inputs)
    return left + [(x, -sign if node.op == "subtract" else sign) for x, sign in right]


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
    """The node as a number times something."""
    if node.op == "multiply" and (scale := node.inputs[1].scalar) is not None:
        inner, core = scaled(node.inputs[0])
        return scale * inner, core
    return 1.0, node


def offset(node: Node) -> tuple[float, Node]:
    """The node as a number plus something."""
    if node.op == "add" and (shift := node.inputs[1].scalar) is not None:
        return shift, node.inputs[0]
    return 0.0, node


def is_reduction(node: Node, kind: str, x: Node, axes: tuple[int, ...] | None = None) -> bool:
    return node.op == f"reduce_{kind}" and node.inputs[0] is x and axes in (None, node.attrs["axes"])


def is_shifted_exp(node: Node, axes: tuple[int, ...] | None = None) -> bool:
    """Whether it is exp(x - max(x)), with the maximum along these axes, or along any."""
    if node.op != "exp" or (shifted := node.inputs[0]).op != "subtract":
        return False
    return is_reduction(shifted.inputs[1], "max", shifted.inputs[0], axes)
