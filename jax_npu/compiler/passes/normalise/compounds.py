"""Spells out the functions that the device lacks, once it is clear that they are no part of an activation."""

import math
from collections.abc import Sequence

from numpy.polynomial import Chebyshev, Polynomial
from scipy import special

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import add, divide, elementwise, multiply, subtract
from jax_npu.compiler.ir.node import Node

_ERFC_ENDS = 10.0  # From here on, erfc is 0 in f32.
# For z >= 0, erfc(z) is exp(-z * z) times a series in t = 2 / (2 + z). More terms gain nothing in f32.
_ERFC_SERIES = Chebyshev.interpolate(lambda t: special.erfcx(2 / t - 2) / t, 8, [2 / (2 + _ERFC_ENDS), 1])


def spell_out(node: Node) -> Node | None:
    """Writes erfc, expm1 and log1p in ops that the device has, and tanh(x) + 1 as a sigmoid."""
    match node:
        case ops.Erfc(x):
            return _erfc(x)
        case ops.Expm1(x):
            return _near_zero(x, [1 / math.factorial(n) for n in range(1, 7)], subtract(ops.Exp(x), 1))
        case ops.Log1p(x):
            return _near_zero(x, [-((-1) ** n) / n for n in range(1, 11)], ops.Log(add(x, 1)))
        case ops.Add(ops.Tanh(x) as tanh, ops.Constant(scalar=1.0)) if tanh.users <= 1:
            # OpenVINO would take anything around 1 + tanh for a GELU if its constants were within 1% of a GELU's.
            return multiply(ops.Sigmoid(multiply(x, 2)), 2)
    return None


def _series(x: Node, coefficients: Sequence[float]) -> Node:
    """A polynomial with no constant term. The coefficients are those of x, of its square, and so on."""
    total = multiply(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = multiply(add(total, coefficient), x)
    return total


def _near_zero(x: Node, series: list[float], elsewhere: Node) -> Node:
    """Uses a power series where adding or taking away 1 would lose the digits of a small `x`."""
    is_small = elementwise(ops.Less, elementwise(ops.Abs, x), 0.25)
    return ops.Select(is_small, _series(ops.Clamp(x, -0.25, 0.25), series), elsewhere)


def _erfc(x: Node) -> Node:
    """Computes erfc, which the gradient of an exact GELU has, by a series. 1 - erf would lose the tail's digits."""
    z = elementwise(ops.Minimum, elementwise(ops.Abs, x), _ERFC_ENDS)
    series = _series(divide(2, add(z, 2)), [*map(float, _ERFC_SERIES.convert(kind=Polynomial).coef)])
    tail = multiply(series, ops.Exp(multiply(multiply(z, z), -1)))
    return ops.Select(elementwise(ops.Less, x, 0), subtract(2, tail), tail)
