"""Weights that a program keeps as integers or other narrow levels, and dequantises itself."""

from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from jax_npu.compiler.hlo.groups import CLIPS, EXCERPTS, SCALINGS, SLICES, SUMS, TO_NEAREST, VIEWS
from jax_npu.compiler.hlo.program import Op, upstream
from jax_npu.compiler.ir.integers import Integers
from jax_npu.compiler.ir.levels import LEVELS, bits_of, encoded, holds, signed
from jax_npu.compiler.ir.types import F32, FLOATS, without_repeats
from jax_npu.compiler.plan.weights.fold import IN_NUMPY
from jax_npu.compiler.plan.weights.levels import possible_values, range_of

_MOST_STEPS = 24
_LARGEST_TABLE = 16


class Dequantisation(NamedTuple):
    kind: str  # One of LEVELS. It is empty if the program rounds floats itself, since then only the values can tell.
    steps: Sequence[Op]  # The levels, and then each view, shift or scaling that leads from them to the weight.


def dequantisation(weight: Op, known: Mapping[Op, np.ndarray], kinds: Collection[str]) -> Dequantisation | None:
    """How the weight is made of levels of one of these kinds. `known` has the tables of levels that are constant."""
    possible = possible_values(weight, known)
    # A mask or an identity matrix has few values too, but the program does not store it narrow.
    others = [kind for kind in LEVELS if kind in kinds] if any(map(is_coded, upstream([weight]))) else []

    def kind_of(op: Op) -> str | None:
        fitting = [kind for kind in others if op in possible and holds(kind, possible[op], op.dtype)]
        own = [op.dtype.name] if op.dtype.name in kinds else []
        return min([*own, *fitting], key=bits_of, default=None) if op.dtype != bool else None

    def search(op: Op, depth: int) -> Dequantisation | None:
        own = kind_of(op)
        if not own and op.name in CLIPS | TO_NEAREST:
            return Dequantisation("", [op])
        x = _input_with_levels(op, possible) if depth else None
        deeper = x and search(x, depth - 1)
        # Levels from -8 to 7 need no zero point, so they are better than those from 0 to 15 before `- 8`.
        if deeper and (not own or (deeper.kind and bits_of(deeper.kind) + (op.name in SUMS) <= bits_of(own))):
            return Dequantisation(deeper.kind, [*deeper.steps, op])
        return Dequantisation(own, [op]) if own else None

    return search(weight, _MOST_STEPS)


def is_coded(op: Op) -> bool:
    """Whether the op is a stored array of integers or narrow floats, and more than a table or a few shifts."""
    is_stored = op.name in ("argument", "constant") and op.size > _LARGEST_TABLE
    return is_stored and op.dtype is not None and op.dtype != bool and (op.is_integer or op.dtype.itemsize == 1)


def _input_with_levels(op: Op, possible: Mapping[Op, np.ndarray]) -> Op | None:
    """The input that the op only moves, shifts or scales."""
    if op.name in SUMS | SCALINGS and op.inputs[0] is not op.inputs[1]:
        if op.dtype not in FLOATS and not (op.name in SUMS and _cannot_wrap(op, possible)):
            return None
        # Scales may be quantised too, but they come from a smaller array.
        candidates = [
            x for x in op.inputs[: 2 if op.name in ("add", "multiply") else 1] if x.name != "broadcast_in_dim"
        ]
        return max(candidates, key=_largest_array, default=None)
    is_exact = op.name == "convert" and (op.dtype in FLOATS or _cannot_wrap(op, possible))
    return op.inputs[0] if (is_exact or op.name in VIEWS | SLICES) and op.inputs[0].name != "broadcast_in_dim" else None


def _largest_array(op: Op) -> int:
    return max(x.size for x in upstream([op]) if not x.inputs)


def _cannot_wrap(op: Op, possible: Mapping[Op, np.ndarray]) -> bool:
    """Whether a conversion, a sum or a difference of integers is what it would be in floats."""
    if not all(x.is_integer for x in (op, *op.inputs)):
        return False
    if not all(x in possible for x in op.inputs):
        return op.name in SUMS and holds_any_byte(op)  # A zero point that could make it wrap is beyond f16 anyway.
    values, *others = (possible[x] for x in op.inputs)
    for other in others:
        values = np.add.outer(values, other if op.name == "add" else -other)
    return int(values.min()) in range_of(op) and int(values.max()) in range_of(op)


def holds_any_byte(op: Op) -> bool:
    return op.dtype.kind == "i" and op.dtype.itemsize > 1


def operands_of(steps: Sequence[Op], names: Collection[str] = EXCERPTS | SUMS | SCALINGS) -> list[Op]:
    """What the steps with these names read besides the levels: scales, zero points, and the starts of slices."""
    return [y for x, op in pairwise(steps) if op.name in names for y in op.inputs if y is not x]


def integers_of(found: Dequantisation, known: Mapping[Op, np.ndarray]) -> Integers | None:
    """`known` has the levels and the `operands_of` the steps. A step whose operand it lacks is skipped."""
    levels = known[found.steps[0]]
    kind = found.kind or ("int8" if levels.min() < 0 else "uint8")
    with np.errstate(all="ignore"):
        values = np.broadcast_to(encoded(without_repeats(levels), kind), levels.shape)
        if not found.kind and not np.array_equal(values, levels):
            return None
        shift = 0 if signed(kind) == kind else -8
        if shift:  # The code of `level - 8` differs in its highest bit.
            values = np.broadcast_to((without_repeats(values).view(np.uint8) ^ 8).view(signed(kind)), levels.shape)
        zero, scale = (np.broadcast_to(np.float32(n), values.shape) for n in (shift, 1))
        result = Integers(values, zero, scale, signed(kind))
        for x, op in pairwise(found.steps):
            others = [y for y in op.inputs if y is not x]
            if op.name != "convert" and all(y in known for y in others):
                result = _step(result, op, [known[y] for y in others])
    return result


def _step(before: Integers, op: Op, others: list[np.ndarray]) -> Integers:
    if op.name in EXCERPTS:
        return before.rearranged(lambda part: IN_NUMPY[op.name](op, part, *others))
    other = without_repeats(others[0]).astype(F32, copy=False)
    if op.name in SCALINGS:
        return before.scaled(other if op.name == "multiply" else 1 / other)
    return before.shifted(other if op.name == "add" else -other)
