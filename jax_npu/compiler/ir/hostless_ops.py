"""The ops that only an exported model has. They do what the plugin leaves to the host: integers, and choices.

An integer of any width is held as int32. These are classes of their own, so that no rule for floats matches them.
"""

from typing import Literal

import numpy as np

from jax_npu.compiler.ir.node import Node, Trait
from jax_npu.compiler.ir.ops import Binary, Predicate, Unary
from jax_npu.compiler.ir.types import F32, I32, Shape


class Integer(Binary):
    """Arithmetic that is exact for all of int32, and wraps around."""


class IntegerAdd(Integer):
    fold = np.add


class IntegerSubtract(Integer):
    fold = np.subtract


class IntegerMultiply(Integer):
    fold = np.multiply


class BitwiseAnd(Integer):
    fold = np.bitwise_and


class BitwiseOr(Integer):
    fold = np.bitwise_or


class BitwiseXor(Integer):
    fold = np.bitwise_xor


class BitwiseLeftShift(Integer):
    """Shifts x by y bits, from 0 to 31."""

    fold = np.left_shift


class BitwiseRightShift(Integer):
    """Shifts x by y bits, from 0 to 31, and keeps its sign."""

    fold = np.right_shift


class IntegerDivide(Integer):
    """About x // y, for x >= 0 and y > 0. OpenVINO's CPU device divides in f32, so it is exact only for x < 2**23."""

    fold = np.floor_divide


class IntegerClamp(Unary):
    """OpenVINO clamps in f32, so the bounds must be within 2**24 of 0."""

    low: int
    high: int


class FromInteger(Unary):
    traits, fold = Trait.ON_HOST, staticmethod(np.asarray)

    def infer_dtype(self) -> np.dtype:
        return F32


class ToInteger(Unary):
    """Converts a float that is a whole number in the range of int32. A boolean becomes 0 or 1."""

    fold = staticmethod(np.asarray)

    def infer_dtype(self) -> np.dtype:
        return I32


class IsNan(Predicate, Unary): ...


class NamedUnary(Unary):
    """A function of floats that no pass needs to know."""

    kind: str  # OpenVINO's name for it, such as "atan".


class RoundAway(Unary):
    """Rounds to a whole number, and a half away from zero."""


class Mod(Binary):
    """The remainder of floats, which has the sign of x."""


class Scatter(Node):
    """Combines each element of `values` into x, at its position along axis 1. Positions may repeat."""

    x: Node
    positions: Node
    values: Node
    reduction: Literal["sum", "prod", "max", "min"]


# These work on each row of a matrix, of floats or of integers.


class CumSum(Node):
    x: Node


class TopK(Node):
    """The positions of the `count` largest elements, largest first. Equal ones come in any order, and none is NaN."""

    x: Node
    count: int

    def infer_shape(self) -> Shape:
        return self.x.shape[0], self.count

    def infer_dtype(self) -> np.dtype:
        return I32


class TakeAlongAxis(Node):
    """`take_along_axis(x, positions, axis=1)`"""

    x: Node
    positions: Node

    def infer_shape(self) -> Shape:
        return self.positions.shape
