"""Spells out the functions that the device lacks, once it is clear that they are no part of an activation."""

import math

from jax_npu.compiler.graph import Node, nodes_of, rewrite
from jax_npu.compiler.nodes import add, elementwise, multiply, subtract
from jax_npu.compiler.passes.algebra import scaled


def spell_out(node: Node) -> Node | None:
    return {"expm1": _expm1, "log1p": _log1p}[node.op](*node.inputs) if node.op in ("expm1", "log1p") else None


def _near_zero(x: Node, series: list[float], elsewhere: Node) -> Node:
    """Uses a power series where adding or taking away 1 would lose the digits of a small `x`."""
    small = elementwise("clamp", x, low=-0.25, high=0.25)
    total = multiply(small, series[-1])
    for coefficient in reversed(series[:-1]):
        total = multiply(add(total, coefficient), small)
    return elementwise("select", elementwise("less", elementwise("abs", x), 0.25), total, elsewhere)


def _expm1(x: Node) -> Node:
    return _near_zero(x, [1 / math.factorial(n) for n in range(1, 7)], subtract(elementwise("exp", x), 1))


def _log1p(x: Node) -> Node:
    return _near_zero(x, [-((-1) ** n) / n for n in range(1, 11)], elementwise("log", add(x, 1)))


def erfc_beside_gelu(outputs: list[Node]) -> list[Node]:
    """The gradient of a GELU multiplies by its erfc again. There, 1 - erf is as exact as the device's own GELU."""
    order = nodes_of(outputs)
    gated = {node.inputs[0] for node in order if node.op == "gelu"}
    more_than_factors = {*outputs, *(x for node in order if node.op != "multiply" for x in node.inputs)}
    origins = {x.origin for x in set(order) - more_than_factors if x.op == "erfc" and scaled(x.inputs[0])[1] in gated}

    def rule(node: Node) -> Node | None:
        return subtract(1, elementwise("erf", *node.inputs)) if node.op == "erfc" and node.origin in origins else None

    return rewrite(outputs, rule) if origins else outputs
