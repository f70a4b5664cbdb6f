"""Spells out the functions that the device lacks, once it is clear that they are no part of an activation."""

import math
from collections.abc import Sequence

from numpy.polynomial import Chebyshev, Polynomial
from scipy import special

from jax_npu.compiler.graph import Node
from jax_npu.compiler.nodes import add, divide, elementwise, multiply, subtract

_ERFC_ENDS = 10.0  # From here on it is 0 in f32.
# For z >= 0, erfc(z) is exp(-z * z) times a series in t = 2 / (2 + z). More terms gain nothing in f32.
_ERFC_SERIES = Chebyshev.interpolate(lambda t: special.erfcx(2 / t - 2) / t, 8, [2 / (2 + _ERFC_ENDS), 1])


def spell_out(node: Node) -> Node | None:
    if node.op == "add" and (tanh := node.inputs[0]).op == "tanh" and tanh.users <= 1 and node.inputs[1].scalar == 1:
        # OpenVINO would take anything around 1 + tanh for a GELU if its constants were within 1% of a GELU's.
        return multiply(elementwise("sigmoid", multiply(tanh.inputs[0], 2)), 2)
    spelling = {"erfc": _erfc, "expm1": _expm1, "log1p": _log1p}.get(node.op)
    return spelling(*node.inputs) if spelling else None


def _series(x: Node, coefficients: Sequence[float]) -> Node:
    """They are those of x, of its square, and so on."""
    total = multiply(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = multiply(add(total, coefficient), x)
    return total


def _near_zero(x: Node, series: list[float], elsewhere: Node) -> Node:
    """Uses a power series where adding or taking away 1 would lose the digits of a small `x`."""
    near = _series(elementwise("clamp", x, low=-0.25, high=0.25), series)
    return elementwise("select", elementwise("less", elementwise("abs", x), 0.25), near, elsewhere)


def _expm1(x: Node) -> Node:
    return _near_zero(x, [1 / math.factorial(n) for n in range(1, 7)], subtract(elementwise("exp", x), 1))


def _log1p(x: Node) -> Node:
    return _near_zero(x, [-((-1) ** n) / n for n in range(1, 11)], elementwise("log", add(x, 1)))


def _erfc(x: Node) -> Node:
    """As in the gradient of an exact GELU. 1 - erf would lose the digits of its tail."""
    z = elementwise("minimum", elementwise("abs", x), _ERFC_ENDS)
    series = _series(divide(2, add(z, 2)), [*map(float, _ERFC_SERIES.convert(kind=Polynomial).coef)])
    tail = multiply(series, elementwise("exp", multiply(multiply(z, z), -1)))
    return elementwise("select", elementwise("less", x, 0), subtract(2, tail), tail)
