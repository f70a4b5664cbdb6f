"""Finds the floats that are whole numbers by construction, such as one-hot labels and counts, and their ranges."""

import math
from collections.abc import Sequence
from functools import cache

import ml_dtypes
import numpy as np

from jax_npu.compiler.hlo.dots import flops_of
from jax_npu.compiler.hlo.groups import JUMPS, LAYOUTS
from jax_npu.compiler.hlo.program import Op
from jax_npu.compiler.ir.types import BOOL, FLOATS, without_repeats

Range = tuple[float, float]  # The least and the largest value.
_ANY = 2.0**100  # This stands for infinity, which would make NaN of a product with 0.


def whole_ranges(ops: Sequence[Op]) -> dict[Op, Range]:
    """The range of each whole value that these ops, which are in program order, compute in floats."""
    ranges: dict[Op, Range] = {}
    of_leaf = cache(_range_of_leaf)

    def known(operands: Sequence[Op]) -> list[Range | None]:
        """Constants are read only if all else is whole, which spares reading the weights of an ordinary layer."""
        is_whole = all(x in ranges or x.name == "constant" or of_leaf(x) for x in operands)
        return [ranges.get(x) or of_leaf(x) for x in operands] if is_whole else []

    for op in (op for op in ops if op.dtype is not None and op.dtype in FLOATS):
        if op.name in JUMPS:
            ranges[op] = (-1, 1) if op.name == "sign" else (-_ANY, _ANY)
        elif op.name == "iota":
            ranges[op] = 0, op.shape[op.attribute("iota_dimension").value] - 1
        elif found := _range_from(op, known(_data_of(op))):
            ranges[op] = max(found[0], -_ANY), min(found[1], _ANY)
    return ranges


def _data_of(op: Op) -> Sequence[Op]:
    """The op's inputs, without any condition or index."""
    match op.name:
        case "select":
            return op.inputs[1:]
        case "dynamic_slice" | "gather":
            return op.inputs[:1]
        case "dynamic_update_slice":
            return op.inputs[:2]
    return op.inputs


def _range_of_leaf(op: Op) -> Range | None:
    if op.dtype is None or not op.size:
        return None
    if (value := op.literal()) is not None:
        value = without_repeats(value).astype(np.float32, copy=False)
        is_whole = np.isfinite(value).all() and np.array_equal(value, np.round(value))
        return (float(value.min()), float(value.max())) if is_whole else None
    if "int" in op.dtype.name:
        return float(ml_dtypes.iinfo(op.dtype).min), float(ml_dtypes.iinfo(op.dtype).max)
    return (0, 1) if op.dtype == BOOL else None


def _range_from(op: Op, known: list[Range | None]) -> Range | None:
    if not known or len(operands := [each for each in known if each]) < len(known):
        return None
    lows, highs = zip(*operands, strict=True)
    match op.name:
        case "add":
            return sum(lows), sum(highs)
        case "subtract":
            return lows[0] - highs[1], highs[0] - lows[1]
        case "negate":
            return -highs[0], -lows[0]
        case "abs":
            return 0, max(-lows[0], highs[0])
        case "maximum":
            return max(lows), max(highs)
        case "minimum":
            return min(lows), min(highs)
        case "clamp":
            return min(lows[0], lows[2]), highs[2]
        case "multiply" | "convolution" | "dot_general":
            terms = math.ceil(flops_of(op) / max(2 * op.size, 1)) if op.is_dot else 1
            products = [terms * x * y for x in operands[0] for y in operands[1]]
            return min(products), max(products)
    return (min(lows), max(highs)) if op.name in (*LAYOUTS, "convert", "gather", "select") else None
