"""Describes the device copies that a region's weights need. Equal descriptions share one copy."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from jax_npu.compiler.ir.levels import LEVELS, bits_of
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.ops import Resident
from jax_npu.compiler.ir.types import Derivation, Picks, Shape


@dataclass(frozen=True)
class Compression:
    """Weights as `level * scale`, with a scale for each run of `group`. `kind` is the levels' type, such as "int4"."""

    kind: str
    group: int

    @property
    def bits(self) -> int:
        return bits_of(self.kind)

    @property
    def is_by_channel(self) -> bool:
        """Whether the format has one scale for all the weights of an output."""
        return self.kind != "int4"


Compressions = Mapping[Node, Compression]  # A key is a resident weight, or a layer whose weights are constant.


@dataclass(frozen=True)
class Copy:
    """A strided view of an argument, times a scale, laid out densely. Strides and the offset count elements."""

    argument: int
    stored: str  # The argument's dtype.
    dims: Shape
    strides: Shape
    offset: int
    scale: float
    picks: Picks | None  # If it has these, it is a view of the elements that they pick from the argument.
    compression: Compression | None = None
    is_scales: bool = False  # A compressed weight has two copies: its integers, and their scales.
    derivation: Derivation | None = None  # If set, this array takes the place of the argument, which is its first.

    @property
    def arguments(self) -> tuple[int, ...]:
        return self.derivation.arguments if self.derivation else (self.argument,)

    @property
    def name(self) -> str:
        """What tells it from other copies of the same array. plugin/layout.h reads those that start with "view"."""
        axes = (number for axis in zip(self.dims, self.strides, strict=True) for number in axis)
        view = " ".join(map(str, ("view", float(self.scale), self.offset, *axes)))
        view = f"{self.picks!r} {view}" if self.picks else view
        view = f"{self.derivation!r} {view}" if self.derivation else view
        if self.compression:
            return f"{'scales' if self.is_scales else 'integers'} by {self.compression} of {view}"
        return f"packed {view}" if self.stored.endswith("int4") else view

    @property
    def integers(self) -> str | None:
        """The type of its port if that is one of LEVELS, which cross as bytes."""
        if self.compression:
            return None if self.is_scales else self.compression.kind
        return self.stored if self.stored in LEVELS else None

    @property
    def size(self) -> int:
        return math.prod(self.dims) // (self.compression.group if self.compression and self.is_scales else 1)

    @property
    def nbytes(self) -> int:
        """Its bytes on an NPU."""
        return 2 * self.size if not self.integers else (self.size * bits_of(self.integers) + 7) // 8

    # The plugin gets the values as an array of this dtype and shape, and converts those that are floating-point.

    @property
    def dtype(self) -> str:
        return "uint8" if self.integers else "float32" if self.is_scales or self.scale != 1 else self.stored

    @property
    def shape(self) -> Shape:
        return (self.nbytes if self.integers else self.size,)


def copies_of(node: Resident, compression: Compression | None = None) -> list[Copy]:
    axes = [axis for axis, length in enumerate(node.dims) if length > 1]
    dims, strides = (tuple(values[axis] for axis in axes) for values in (node.dims, node.strides))
    argument = node.derivation.arguments[0] if node.derivation else node.source.index
    view = dims, strides, node.offset, node.scale, node.picks
    copy = Copy(argument, node.stored, *view, compression, derivation=node.derivation)
    if not compression:
        return [copy]
    return [copy, replace(copy, is_scales=True, scale=node.scale * factor_of_scales(node, compression))]


def factor_of_scales(node: Resident, compression: Compression) -> float:
    """The device copy holds the scales times this: `span_of_levels` if a matrix has a scale for each row, else 1."""
    return span_of_levels(compression.bits) if node.shape[1:] == (compression.group,) else 1.0


def span_of_levels(bits: int) -> float:
    """The 256 in `(x @ (q / 256)) * (256 * s)`, the form in which an int8 layer's sums stay in f16's range."""
    return 2.0**bits
