"""Weights that a program keeps as narrow integers and dequantises itself. They reach the device as those integers."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jax_npu.compiler.hlo.groups import CLIPS, EXCERPTS, SCALINGS, SLICES, TO_NEAREST, VIEWS
from jax_npu.compiler.hlo.program import Op
from jax_npu.compiler.ir.integers import Integers
from jax_npu.compiler.ir.types import F32, FLOATS, NARROW, without_repeats
from jax_npu.compiler.plan.fold import IN_NUMPY


def dequantisation(op: Op, depth: int = 12) -> list[tuple[Op, Op]]:
    """The steps that turn integers into this weight, or []. Each is an op, and its input from the step before."""
    if op.dtype.name in NARROW or op.name in CLIPS | TO_NEAREST:
        return [(op, op)]
    if _widens(op) or op.name in VIEWS | SLICES | {"divide", "subtract"}:
        candidates = op.inputs[:1]
    else:
        candidates = op.inputs if op.name in ("add", "multiply") else ()
    for x in candidates if depth else ():
        if x.name != "broadcast_in_dim" and (steps := dequantisation(x, depth - 1)):
            return [*steps, (op, x)]
    return []


def _widens(op: Op) -> bool:
    return op.name == "convert" and (op.dtype in FLOATS or (holds_any_byte(op) and op.inputs[0].dtype.name in NARROW))


def holds_any_byte(op: Op) -> bool:
    return op.dtype.kind == "i" and op.dtype.itemsize > 1


def needed_by(steps: list[tuple[Op, Op]]) -> list[Op]:
    """The values that `integers_of` reads."""
    return [steps[0][0], *(y for op, x in steps[1:] for y in op.inputs if y is not x)]


def integers_of(steps: list[tuple[Op, Op]], known: Mapping[Op, np.ndarray]) -> Integers | None:
    values: Any = known[steps[0][0]]
    if values.dtype.name not in NARROW:  # The program rounded floats itself, as in quantisation-aware training.
        narrow = values.astype(np.int8 if values.min() < 0 else np.uint8)
        if not np.array_equal(narrow, values):
            return None
        values = narrow
    result = Integers(values, *(np.broadcast_to(np.float32(n), values.shape) for n in (0, 1)))
    with np.errstate(all="ignore"):
        for op, x in steps[1:]:
            result = _step(result, op, [known[y] for y in op.inputs if y is not x])
            if result is None:
                return None
    return result


def _step(before: Integers, op: Op, others: list[np.ndarray]) -> Any:
    if op.name == "convert":
        return before
    if op.name in EXCERPTS:
        return before.rearranged(lambda part: IN_NUMPY[op.name](op, part, *others))
    if len(others) != 1 or (op.dtype not in FLOATS and op.name in SCALINGS):
        return None
    other = without_repeats(others[0]).astype(F32)
    if op.name in SCALINGS:
        return before.scaled(other if op.name == "multiply" else 1 / other)
    return before.shifted(other if op.name == "add" else -other)
