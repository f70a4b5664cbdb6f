"""The ops of the device graph, which are close to OpenVINO's. Each declares its fields, shape rule and traits once."""

import math
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from jax_npu.compiler.ir.integers import Integers
from jax_npu.compiler.ir.levels import LEVELS, signed
from jax_npu.compiler.ir.node import Node, Trait
from jax_npu.compiler.ir.types import (
    BOOL,
    F32,
    Axes,
    Derivation,
    Pairs,
    Picks,
    Shape,
    broadcast_shapes,
    with_length,
)


def _keeps_sign(self: Node, *operands: int) -> int:
    """The `least_sign` of an op such as a quotient, which is positive if its operands are, and 0 only if one is."""
    return min(operands)


# Leaves


class Input(Node):
    """A value from the host. `lowest_fill` and `epsilons` tell what the host's ops are known to have put into it."""

    traits = Trait.ON_HOST
    dims: Shape
    source: Any = None  # The program's op whose value it is.
    element: np.dtype = F32
    lowest_fill: float = 0  # The lowest constant that the value may hold, such as a mask's -1e9.
    epsilons: tuple[float, ...] = ()  # The constants that were added to it, or that it was clamped by.
    is_state: bool = False  # True if it has a device copy that is patched by rows, as a KV cache does.
    order: Axes = ()  # The device copy is `source.transpose(order)`. Empty if it is not transposed.
    is_seed: bool = False  # True if a backward pass starts from it. It then arrives times a power of two.

    def infer_shape(self) -> Shape:
        return self.dims

    def infer_dtype(self) -> np.dtype:
        return self.element


class Stored(Node):
    """A value that stays on the device from call to call, such as a layer's weights."""


@dataclass(eq=False)
class Magnitude:
    """A rough measure of resident weights. Any other value from `low` up to `high` would have given the same plan."""

    value: float
    low: float = field(default=0, repr=False)
    high: float = field(default=math.inf, repr=False)

    def reaches(self, threshold: float) -> bool:
        """Whether the value is at least `threshold`. It narrows the range to the values that give the same answer."""
        if self.value >= threshold:
            self.low = max(self.low, threshold)
            return True
        self.high = min(self.high, threshold)
        return False


class Magnitudes(NamedTuple):
    typical: Magnitude
    largest: Magnitude


class Resident(Stored):
    """Weights in a device copy: a strided view of an argument, times a number. Strides and offset count elements."""

    dims: Shape
    strides: Shape
    offset: int = 0
    scale: float = 1.0
    picks: Picks | None = None  # If set, the view is of `picks.from_array(argument)` instead.
    derivation: Derivation | None = None  # If set, this array takes the place of an argument.
    source: Any = field(default=None, repr=False)  # The program's op that is the argument, or the derived weight.
    # Passes may choose scales by these, through `reaches`. They come from a sample, so nothing may be proved from them.
    magnitudes: Magnitudes = field(kw_only=True, repr=False)

    def infer_shape(self) -> Shape:
        return self.dims

    @property
    def stored(self) -> str:
        """The name of its array's type."""
        if not self.derivation or self.derivation.part == "whole":
            return str(self.source.dtype.name)
        return signed(self.derivation.kind) if self.derivation.part == "levels" else F32.name

    @property
    def has_floats(self) -> bool:
        return self.stored not in LEVELS


class Constant(Stored):
    traits = Trait.ON_HOST
    value: np.ndarray
    integers: Integers | None = None  # The same weights as the program stores them, if it dequantises them itself.

    def infer_shape(self) -> Shape:
        return self.value.shape

    def infer_dtype(self) -> np.dtype:
        return self.value.dtype

    def least_sign(self, *operands: int) -> int:
        least = self.value.min() if self.size <= 4096 else -1  # Weights are not worth a search.
        return 1 if least > 0 else 0 if least == 0 else -1

    @property
    def scalar(self) -> float | None:
        return float(self.value.item()) if self.value.size == 1 else None


# Elementwise ops


class Elementwise(Node):
    def infer_shape(self) -> Shape:
        return broadcast_shapes(*(x.shape for x in self.inputs))


class Unary(Elementwise):
    x: Node


class Binary(Elementwise):
    x: Node
    y: Node


class Add(Binary):
    traits, fold = Trait.COMMUTATIVE | Trait.KEEPS_NAN | Trait.ON_HOST, np.add
    is_mask: bool = False  # True if `y` is the mask of a softmax, and is already in f16's range.

    def least_sign(self, *operands: int) -> int:
        return max(operands) if min(operands) >= 0 else -1


class Subtract(Binary):
    traits, fold = Trait.KEEPS_NAN | Trait.ON_HOST, np.subtract


class Multiply(Binary):
    traits, fold = Trait.COMMUTATIVE | Trait.KEEPS_NAN | Trait.ON_HOST, np.multiply

    def least_sign(self, *operands: int) -> int:
        return max(operands[0], 0) if self.x is self.y else min(operands)


class Divide(Binary):
    traits, fold = Trait.KEEPS_NAN | Trait.MAKES_NAN | Trait.ON_HOST, np.divide
    least_sign = _keeps_sign


class Maximum(Binary):
    traits, fold = Trait.COMMUTATIVE | Trait.ON_HOST, np.maximum
    may_round: bool = False  # True if `y` is a floor that a pass chose, whose exact value does not matter.

    def least_sign(self, *operands: int) -> int:
        return max(operands)


class Minimum(Binary):
    traits = Trait.COMMUTATIVE | Trait.ON_HOST


class Power(Binary):
    traits = Trait.MAKES_NAN


class Select(Elementwise):
    traits, fold = Trait.ON_HOST, staticmethod(np.where)
    condition: Node
    on_true: Node
    on_false: Node

    def infer_dtype(self) -> np.dtype:
        return self.on_true.dtype


class FakeQuantize(Elementwise):
    """Rounds x to `levels` even steps over the input range, and maps them to the output range."""

    x: Node
    input_low: Node
    input_high: Node
    output_low: Node
    output_high: Node
    levels: int


class ToFloat(Unary):
    traits, fold = Trait.NEVER_NEGATIVE | Trait.ON_HOST, staticmethod(np.asarray)

    def infer_dtype(self) -> np.dtype:
        return F32


class Abs(Unary):
    traits, fold = Trait.NEVER_NEGATIVE | Trait.ON_HOST, np.abs


class Exp(Unary):
    traits = Trait.NEVER_NEGATIVE | Trait.MAKES_NAN


class Sqrt(Unary):
    traits = Trait.KEEPS_NAN | Trait.MAKES_NAN
    least_sign = _keeps_sign


class Ceiling(Unary): ...


class Cos(Unary): ...


class Erf(Unary): ...


class Floor(Unary): ...


class Log(Unary):
    traits = Trait.MAKES_NAN | Trait.ON_HOST


class Round(Unary): ...


class Sign(Unary): ...


class Sin(Unary): ...


class Tanh(Unary): ...


class Compound(Unary):
    """A function that the device lacks. It stays whole while activations are recognised, and is then spelled out."""

    traits = Trait.TEMPORARY


class Erfc(Compound): ...


class Expm1(Compound): ...


class Log1p(Compound): ...


# Activations


class Clamp(Unary):
    low: float
    high: float
    converts: bool = False  # True if it stands for a conversion to int8, which makes 0 of NaN.


class Gelu(Unary):
    mode: Literal["erf", "tanh"]


class LeakyRelu(Unary):
    slope: float


class Swish(Unary):
    beta: float


class Relu(Unary):
    traits = Trait.NEVER_NEGATIVE


class Sigmoid(Unary):
    traits = Trait.NEVER_NEGATIVE


class Softplus(Unary):
    traits = Trait.NEVER_NEGATIVE


class Elu(Unary): ...


class Hsigmoid(Unary): ...


class Hswish(Unary): ...


class Mish(Unary): ...


# Comparisons and logic


class Predicate(Elementwise):
    def infer_dtype(self) -> np.dtype:
        return BOOL


class Comparison(Predicate, Binary): ...


class Equal(Comparison):
    traits, fold = Trait.ON_HOST, np.equal


class Greater(Comparison):
    traits, fold = Trait.ON_HOST, np.greater


class GreaterEqual(Comparison): ...


class Less(Comparison): ...


class LessEqual(Comparison): ...


class NotEqual(Comparison): ...


class LogicalAnd(Predicate, Binary):
    traits = Trait.ON_HOST


class LogicalOr(Predicate, Binary):
    traits = Trait.ON_HOST


class LogicalXor(Predicate, Binary): ...


class LogicalNot(Predicate, Unary):
    traits = Trait.ON_HOST


# Ops along axes


class AlongAxes(Node):
    x: Node
    axes: Axes  # In rising order.


class Reduction(AlongAxes):
    """A reduction that keeps the reduced axes, at length 1."""

    least_sign = _keeps_sign

    def infer_shape(self) -> Shape:
        return tuple(1 if axis in self.axes else length for axis, length in enumerate(self.x.shape))


class ReduceSum(Reduction):
    traits = Trait.KEEPS_NAN


class ReduceMean(Reduction):
    traits = Trait.KEEPS_NAN


class ReduceMax(Reduction):
    traits = Trait.ON_HOST


class ReduceMin(Reduction): ...


class Softmax(AlongAxes):
    traits = Trait.NEVER_NEGATIVE


class LogSoftmax(AlongAxes): ...


class Norm(AlongAxes):
    epsilon: float  # It is added under the root. Intel's compiler would move any other there.

    @property
    def length(self) -> int:
        """How many elements are normalised together."""
        return math.prod(self.shape[axis] for axis in self.axes)


class LayerNorm(Norm): ...


class RmsNorm(Norm): ...


# Moving data


class Movement(Node):
    """An op that only moves the elements of its operands, to places that are known at compile time."""

    traits = Trait.KEEPS_NAN | Trait.ON_HOST
    least_sign = _keeps_sign


class ToShape(Movement):
    x: Node
    dims: Shape

    def infer_shape(self) -> Shape:
        return self.dims


class Broadcast(ToShape): ...


class Reshape(ToShape): ...


class Upsample(ToShape):
    """Repeats each element as often as it takes to fill `dims`."""


class Transpose(Movement):
    x: Node
    order: Axes

    def infer_shape(self) -> Shape:
        return tuple(self.x.shape[axis] for axis in self.order)


class Slice(Movement):
    x: Node
    ranges: tuple[range, ...]

    def infer_shape(self) -> Shape:
        return tuple(map(len, self.ranges))

    @property
    def cut_axes(self) -> list[int]:
        return [axis for axis, length in enumerate(self.shape) if length < self.x.shape[axis]]


class Reverse(Movement, AlongAxes):
    traits = Trait.KEEPS_NAN


Reordering = Reshape | Reverse | Transpose  # These keep each element of x exactly once.


class Concat(Movement):
    parts: tuple[Node, ...]
    axis: int

    def operands(self) -> tuple[Node, ...]:
        return self.parts

    def set_operands(self, inputs: tuple[Node, ...]) -> None:
        self.parts = inputs

    def infer_shape(self) -> Shape:
        return with_length(self.parts[0].shape, self.axis, sum(part.shape[self.axis] for part in self.parts))


class Opaque(Movement):
    """The value x, written as arithmetic that Intel's compiler does not see through. passes/meaning says why."""

    traits, fold = Trait.KEEPS_NAN, staticmethod(np.asarray)
    x: Node


class Fence(Opaque):
    """Keeps the ops before and after it from being fused or reordered."""


class Unclamped(Opaque):
    """Keeps a divisor from being clamped."""


class Pad(Node):
    traits = Trait.KEEPS_NAN
    x: Node
    widths: Pairs  # No width is negative.
    fill: float

    def infer_shape(self) -> Shape:
        return tuple(length + sum(both) for length, both in zip(self.x.shape, self.widths, strict=True))


# Reading and writing at positions that the host has clamped


class Take(Node):
    traits = Trait.ON_HOST
    x: Node
    positions: Node
    axis: int

    def infer_shape(self) -> Shape:
        return with_length(self.x.shape, self.axis, self.positions.size)


class Update(Node):
    x: Node
    positions: Node
    rows: Node
    axis: int


class SetRow(Node):
    """An update of one row. `position` broadcasts against x, so each member of a batch may have its own."""

    traits = Trait.TEMPORARY
    x: Node
    position: Node
    row: Node
    axis: int


# Dots, convolutions and pooling


class Layer(Node):
    """A product of x and y, where y is the weights if there are any."""

    x: Node
    y: Node


class Matmul(Layer):
    """NumPy's matmul, for operands of rank 2 and up. Unlike the operands of other ops, they may differ in rank."""

    traits = Trait.KEEPS_NAN
    swapped: tuple[bool, bool] = (False, False)  # Whether it swaps the last two axes of each operand first.

    def infer_shape(self) -> Shape:
        rows, columns = self.x.shape[-1 if self.swapped[0] else -2], self.y.shape[-2 if self.swapped[1] else -1]
        return (*broadcast_shapes(self.x.shape[:-2], self.y.shape[:-2]), rows, columns)


class Convolving(Layer):
    """A kind of convolution. x is (batch, channels, *pixels), and y is (outputs, inputs of a group, *window)."""

    groups: int
    pads: Pairs
    strides: Shape
    dilations: Shape

    def along_pixels(self) -> list[tuple[int, int, int, int]]:
        """For each axis of pixels: its length, the span of the dilated window, its padding in all, and the stride."""
        spans = ((n - 1) * dilation + 1 for n, dilation in zip(self.y.shape[2:], self.dilations, strict=True))
        return list(zip(self.x.shape[2:], spans, map(sum, self.pads), self.strides, strict=True))


class Convolution(Convolving):
    traits = Trait.KEEPS_NAN

    def infer_shape(self) -> Shape:
        pixels = ((length + pad - span) // stride + 1 for length, span, pad, stride in self.along_pixels())
        return (self.x.shape[0], self.y.shape[0], *pixels)


class TransposedConvolution(Convolving):
    """A transposed convolution, whose `pads` are cropped from the result."""

    def infer_shape(self) -> Shape:
        pixels = ((length - 1) * stride + span - crop for length, span, crop, stride in self.along_pixels())
        return (self.x.shape[0], self.y.shape[0], *pixels)


class Pool(Node):
    x: Node
    window: Shape
    strides: Shape
    pads: Pairs

    def infer_shape(self) -> Shape:
        axes = zip(self.x.shape[2:], self.window, map(sum, self.pads), self.strides, strict=True)
        return (*self.x.shape[:2], *((length + pad - span) // stride + 1 for length, span, pad, stride in axes))


class AveragePool(Pool): ...


class MaxPool(Pool): ...


class Attention(Node):
    """softmax(queries @ keys.T + bias) @ values, with axes of (batch, heads, tokens, features)."""

    queries: Node
    keys: Node
    values: Node
    bias: Node | None = None
    is_mask: bool = False  # True if `bias` is a mask, and is already in f16's range.

    def infer_shape(self) -> Shape:
        return (*self.queries.shape[:-1], self.values.shape[-1])


# Notes to later passes


class Note(Node):
    traits: ClassVar[Trait] = Trait.TEMPORARY
    x: Node


class Assume(Note):
    """The value x, which is right only if the host finds `condition` all true. Otherwise the call falls back."""

    condition: Any  # A boolean op that the host computes.


class Covers(Note):
    """The value x, which also replaces `steps`: earlier ops of the program, such as those that round it to int8."""

    steps: tuple[Any, ...]


class ForHost(Note):
    """The value x, which the host is to compute before the region starts."""


class InUnits(Note):
    """A result of the region, as a multiple x of `unit`. The plugin multiplies it out, in f32."""

    traits = Trait.KEEPS_NAN
    unit: float = 1.0


class IfFinite(Note):
    """A test of x whose answer is known if x is finite, such as `isnan`."""

    answer: bool

    def infer_dtype(self) -> np.dtype:
        return BOOL
