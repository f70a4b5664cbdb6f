"""Describes the device copies that a region's weights need. Equal descriptions share one copy."""

import math
from dataclasses import dataclass, replace

from jax_npu.compiler.ir.ops import Resident
from jax_npu.compiler.ir.types import NARROW, Picks, Shape


@dataclass(frozen=True)
class Compression:
    """Symmetric integers, with a scale for each run of `group` weights."""

    bits: int
    group: int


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

    @property
    def name(self) -> str:
        """What tells it from other copies of the same array. plugin/layout.h reads those that start with "view"."""
        axes = (number for axis in zip(self.dims, self.strides, strict=True) for number in axis)
        view = " ".join(map(str, ("view", float(self.scale), self.offset, *axes)))
        view = f"{self.picks!r} {view}" if self.picks else view
        if self.compression:
            return f"{'scales' if self.is_scales else 'integers'} by {self.compression} of {view}"
        return f"packed {view}" if self.stored.endswith("int4") else view

    @property
    def integers(self) -> str | None:
        """The dtype of its port, unless that is floating-point."""
        if self.compression:
            return None if self.is_scales else f"int{self.compression.bits}"
        return self.stored if self.stored in NARROW else None

    @property
    def size(self) -> int:
        return math.prod(self.dims) // (self.compression.group if self.compression and self.is_scales else 1)

    @property
    def nbytes(self) -> int:
        """Its bytes on an NPU."""
        return 2 * self.size if not self.integers else (self.size + 1) // 2 if "4" in self.integers else self.size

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
    source = node.source
    copy = Copy(source.index, source.dtype.name, dims, strides, node.offset, node.scale, node.picks, compression)
    return [copy, replace(copy, is_scales=True)] if compression else [copy]
