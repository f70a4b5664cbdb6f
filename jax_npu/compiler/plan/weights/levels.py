"""Proves which values a weight can take, whatever its arrays hold: `(byte & 15 ^ 8) - 8` is from -8 to 7."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jax_npu.compiler.hlo.groups import SLICES, VIEWS
from jax_npu.compiler.hlo.program import Op, combines_by, upstream
from jax_npu.compiler.ir.types import FLOATS, without_repeats

MOST_LEVELS = 256
_MOST_COMBINATIONS = 1 << 16
_MOVES = VIEWS | SLICES | {"gather", "reverse"}  # Each element of the result is one of the first input.
_COMPARISONS = {"EQ": np.equal, "NE": np.not_equal, "LT": np.less, "LE": np.less_equal, "GT": np.greater}


class _Cases(NamedTuple):
    """An op's value in each case. Ops with one `origin` list the same cases, as `x` and `x > 7` do."""

    origin: Op
    values: np.ndarray


def possible_values(last: Op, known: Mapping[Op, np.ndarray]) -> dict[Op, np.ndarray]:
    """All values that an element may have, for `last` and the ops before it. Ops with too many are left out."""
    cases: dict[Op, _Cases] = {}
    for op in upstream([last], lambda op: op in known or op.is_dot or not op.dtype):
        if op.dtype and (found := _cases_of(op, known, [cases.get(x) for x in op.inputs]) or _by_type(op)):
            cases[op] = found
    return {op: np.unique(found.values) for op, found in cases.items()}


def range_of(op: Op) -> range:
    """The values of an op's integer type."""
    bits = int(op.dtype.name.partition("int")[2])
    return range(2**bits) if op.dtype.name.startswith("u") else range(-(2 ** (bits - 1)), 2 ** (bits - 1))


def _any_of(op: Op, values: Any) -> _Cases | None:
    values = np.unique(np.asarray(values).astype(np.int64 if op.is_integer or op.dtype == bool else np.float64))
    return _Cases(op, values) if 0 < values.size <= MOST_LEVELS else None


def _by_type(op: Op) -> _Cases | None:
    if op.dtype.itemsize > 1:
        return None
    count = 2 if op.dtype == bool else 16 if op.dtype.name.startswith(("float4", "int4", "uint4")) else MOST_LEVELS
    return _any_of(op, np.arange(count, dtype=np.uint8).view(op.dtype))


def _cases_of(op: Op, known: Mapping[Op, np.ndarray], inputs: list[Any]) -> _Cases | None:
    if (value := known[op] if op in known else op.literal()) is not None:
        return _any_of(op, core) if (core := without_repeats(value)).size <= MOST_LEVELS else None
    if op.name == "iota":
        return _any_of(op, range(op.shape[op.attribute("iota_dimension").value])) if op.is_integer else None
    if op.name in _MOVES or (op.name == "convert" and op.dtype in FLOATS):
        moved = inputs[0] and inputs[0].values
        return inputs[0] and _any_of(op, moved.astype(np.float64).astype(op.dtype) if op.dtype in FLOATS else moved)
    if parts := _choices(op, inputs):
        return _any_of(op, np.concatenate([x.values for x in parts])) if all(parts) else None
    if not op.inputs or not all(x.dtype == bool or (x.is_integer and x.dtype.itemsize <= 4) for x in (op, *op.inputs)):
        return None
    return _combined(op, inputs) if all(inputs) else _part_of_a_word(op, inputs)


def _choices(op: Op, inputs: list[Any]) -> list[Any]:
    """The inputs from which the op takes each of its elements, if it does only that."""
    if op.name == "select" and op.dtype in FLOATS:  # `jnp.take` selects NaN for an index that is out of range.
        return inputs[1:2] if inputs[0] and inputs[0].values.all() else inputs[1:]
    is_all = op.name == "reduce" and op.dtype == bool and combines_by(op) == "and"
    return inputs if is_all or op.name in ("concatenate", "pad") else []


def _part_of_a_word(op: Op, inputs: list[Any]) -> _Cases | None:
    """The few bits that `word & 15`, `word % 16` or `word >> 28` takes from an integer of which nothing is known."""
    if not op.is_integer or len(inputs) != 2 or not (small := inputs[1] or (op.name == "and" and inputs[0])):
        return None
    least, most, whole = int(small.values.min()), int(small.values.max()), range_of(op)
    if least < 0 or most > MOST_LEVELS:
        return None
    count = (whole.stop - whole.start) >> least
    spans = {
        "and": range(most + 1),
        "remainder": range(1 - most if whole.start else 0, most) if least else range(0),
        "shift_right_logical": range(count) if least else range(0),
        "shift_right_arithmetic": range(-count // 2, count // 2) if whole.start else range(0),
    }
    span = spans.get(op.name, range(0))
    return _any_of(op, span) if len(span) <= MOST_LEVELS else None


def _combined(op: Op, inputs: list[_Cases]) -> _Cases | None:
    """Applies an op on integers to each combination of its inputs' cases."""
    sizes = {x.origin: x.values.size for x in inputs if x.values.size > 1}
    if math.prod(sizes.values()) > _MOST_COMBINATIONS:
        return None
    grids = [x.values.reshape([-1 if each is x.origin else 1 for each in sizes] or [1]) for x in inputs]
    if not (compute := _in_numpy(op, grids)):
        return None
    values = np.asarray(compute(*grids), np.int64)
    if op.is_integer:  # Integers wrap.
        values = values.astype(op.dtype).astype(np.int64)
    return _Cases(next(iter(sizes)), values) if len(sizes) == 1 else _any_of(op, values)


def _in_numpy(op: Op, operands: list[np.ndarray]) -> Callable[..., Any] | None:
    if op.name.startswith("shift_"):
        whole, amounts = range_of(op), operands[1]
        count = whole.stop - whole.start
        if amounts.min() < 0 or amounts.max() >= math.log2(count):
            return None
        shifts: dict[str, Callable[..., Any]] = {
            "shift_left": np.left_shift,
            "shift_right_logical": lambda x, n: x % count >> n,
            "shift_right_arithmetic": lambda x, n: ((x + count // 2) % count - count // 2) >> n,
        }
        return shifts[op.name]
    if op.name in ("divide", "remainder") and not operands[1].all():
        return None
    functions: dict[str, Callable[..., Any]] = {
        "add": np.add,
        "and": np.bitwise_and,
        "compare": _COMPARISONS.get(op.direction, np.greater_equal),
        "convert": lambda x: x if op.is_integer else x != 0,
        "divide": lambda x, y: (x - np.fmod(x, y)) // y,
        "maximum": np.maximum,
        "minimum": np.minimum,
        "multiply": np.multiply,
        "or": np.bitwise_or,
        "remainder": np.fmod,
        "select": np.where,
        "sign": np.sign,
        "subtract": np.subtract,
        "xor": np.bitwise_xor,
    }
    # On booleans, a sum is an `or`.
    return None if op.name == "add" and not op.is_integer else functions.get(op.name)
