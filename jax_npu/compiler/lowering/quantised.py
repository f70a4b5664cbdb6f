"""Reads a quantisation that is undone at once, such as (clip(round(x / s) + z, 0, 255) - z) * s, as one node."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jax_npu.compiler.hlo.groups import CLIPS, SCALINGS, SUMS
from jax_npu.compiler.hlo.program import Op, upstream
from jax_npu.compiler.ir import builders, ops
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import BF16, FLOATS, without_repeats
from jax_npu.compiler.lowering.rules import Operands

_STEPS = SUMS | SCALINGS | CLIPS | {"convert", "round_nearest_even"}
_MOST_STEPS = 14


@dataclass(frozen=True)
class _Levels:
    """clip(scale * x + shift, low, high) + offset, where the clipped value may have been rounded."""

    scale: np.ndarray
    shift: Any = 0.0
    low: Any = -np.inf
    high: Any = np.inf
    offset: Any = 0.0
    is_rounded: bool = False

    def after(self, op: Op, others: list[np.ndarray]) -> "_Levels | None":
        match op.name:
            case "add" | "subtract":
                result = self.plus(others[0] if op.name == "add" else -others[0])
            case "clamp":
                result = self.within(*others)
            case "maximum":
                result = self.within(others[0], np.inf)
            case "minimum":
                result = self.within(-np.inf, others[0])
            case "round_nearest_even" if not self.is_rounded:
                result = replace(self, is_rounded=True)
            case "convert":
                result = self
            case _:
                return None
        return result if op.dtype in FLOATS else result.as_integers(op)

    def plus(self, amount: np.ndarray) -> "_Levels":
        if self.is_rounded:
            return replace(self, offset=self.offset + amount)
        return replace(self, shift=self.shift + amount, low=self.low + amount, high=self.high + amount)

    def within(self, low: Any, high: Any) -> "_Levels":
        return replace(
            self, low=np.maximum(self.low, low - self.offset), high=np.minimum(self.high, high - self.offset)
        )

    def as_integers(self, op: Op) -> "_Levels | None":
        """The levels after a conversion to integers, or None. XLA clips a float to fit, but wraps an integer."""
        if op.dtype.kind not in "iu" or not self.is_rounded or np.any(self.offset % 1):
            return None
        clipped = self.within(np.iinfo(op.dtype).min, np.iinfo(op.dtype).max)
        is_in_range = np.all(clipped.low == self.low) and np.all(clipped.high == self.high)
        return clipped if is_in_range or op.inputs[0].dtype in FLOATS else None

    @property
    def count(self) -> int | None:
        """How many levels there are, or None if the device's int8 format cannot hold them."""
        counts = np.unique(self.high - self.low + 1)
        if not self.is_rounded or len(counts) > 1 or not 2 <= counts[0] <= 256:
            return None
        return None if np.any(self.low % 1) or np.any(self.high % 1) or np.any(self.scale <= 0) else int(counts[0])

    @property
    def keeps_ties(self) -> bool:
        """Whether FakeQuantize rounds a value that is exactly halfway between two levels as the program does.

        It multiplies by the scale, and rounds to an even number of levels above the lowest. If neither the scale nor
        its inverse is a short binary number, only a rounding of the input can make a tie.
        """
        is_right = _is_short(self.scale) & (self.low % 2 == 0)
        return bool(np.all(is_right | ~(_is_short(self.scale) | _is_short(1 / self.scale))))


def _is_short(x: np.ndarray) -> np.ndarray:
    return np.isclose(x.astype(BF16).astype(np.float64), x, rtol=1e-12, atol=0)


def fake_quantize(last: Op, node: Operands) -> Node | None:
    """One node for the ops that end in `last`, the product with the scale, or None. It `covers` the earlier ops."""
    if not (chain := _chain(last, node)):
        return None
    (first, x), *middle, _ = chain
    (factor,), (step,) = _known_operands(first, node), _known_operands(last, node)
    if not factor.all():
        return None
    levels: _Levels | None = _Levels(factor if first.name == "multiply" else 1 / factor)
    for op, _ in middle:
        levels = levels and levels.after(op, _known_operands(op, node))
    if not levels or not levels.count or not levels.keeps_ties:
        return None
    ends = levels.low, levels.high
    ranges = [*((end - levels.shift) / levels.scale for end in ends), *((end + levels.offset) * step for end in ends)]
    low, high, output_low, output_high = (builders.constant(end.copy()) for end in np.broadcast_arrays(*ranges))
    covers = (first, *(op for op, _ in middle))
    return ops.Covers(ops.FakeQuantize(node(x), low, high, output_low, output_high, levels.count), covers)


def _known_operands(op: Op, node: Operands) -> list[np.ndarray]:
    arrays = (np.broadcast_to(node.known[x], op.shape) for x in op.inputs if x in node.known)
    return [without_repeats(array).astype(np.float64) for array in arrays]


def _chain(last: Op, node: Operands) -> list[tuple[Op, Op]]:
    """The ops from the first scaling to `last`, each with its one input that is not known. Empty if there are none."""
    chain: list[tuple[Op, Op]] = []
    op = last
    while op.name in _STEPS and len(chain) < _MOST_STEPS:
        varying = [x for x in op.inputs if x not in node.known]
        place = {"clamp": 1, "divide": 0, "subtract": 0}.get(op.name)
        is_misplaced = place is not None and op.inputs[place] in node.known  # As in `1 / x`.
        if len(varying) != 1 or varying[0].shape != last.shape or is_misplaced:
            break
        chain.insert(0, (op, varying[0]))
        if op is not last and op.name in SCALINGS:
            return chain if op.dtype in FLOATS else []
        op = varying[0]
    return []


def int8_as_floats(integers: Op, node: Operands) -> Node | None:
    """Lowers a round trip from floats to int8 and back as a clamp, if the floats are whole already."""
    if integers.name != "convert" or integers.dtype.name not in ("int8", "uint8"):
        return None
    if integers.inputs[0].dtype not in FLOATS or not _is_whole(integers.inputs[0]):
        return None
    # Before any dot, the host computes `round(x / s)`, which is NaN for a row of zeros until it is converted.
    if not any(op.is_dot for op in upstream([integers], lambda op: op.is_dot)):
        return None
    limits = np.iinfo(integers.dtype)  # XLA clips a float to fit.
    clamp = ops.Clamp(node(integers.inputs[0]), float(limits.min), float(limits.max), converts=True)
    return ops.Covers(clamp, (integers,))


def _is_whole(op: Op) -> bool:
    if op.dtype not in FLOATS:
        return op.dtype.kind in "iu" and op.name in ("broadcast_in_dim", "constant")
    if op.name in ("broadcast_in_dim", "convert", *CLIPS):
        return all(map(_is_whole, op.inputs))
    value = op.literal()
    return op.name == "round_nearest_even" or (value is not None and not np.any(without_repeats(value) % 1))
