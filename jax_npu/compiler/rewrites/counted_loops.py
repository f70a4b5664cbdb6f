"""Unrolls each loop whose test depends only on integer constants, such as `while n > 0: n //= 2` from a constant n."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import ml_dtypes

from jax_npu.compiler.hlo.program import Block, Op, Program, upstream
from jax_npu.compiler.rewrites.loops import MOST_TRIPS, Unroller

Scalars = dict[Op, int | None]  # None stands for a value that is not a known integer or boolean.

# Each gives None where Python's meaning is not XLA's.
_STEPS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "and": operator.and_,
    "broadcast_in_dim": int,
    "convert": int,
    "divide": lambda a, b: a // b if a >= 0 and b > 0 else None,
    "maximum": max,
    "minimum": min,
    "multiply": operator.mul,
    "negate": operator.neg,
    "or": operator.or_,
    "remainder": lambda a, b: a % b if a >= 0 and b > 0 else None,
    "select": lambda test, a, b: a if test else b,
    "shift_left": lambda a, b: a << b if 0 <= b < 64 else None,
    "shift_right_arithmetic": lambda a, b: a >> b if b >= 0 else None,
    "shift_right_logical": lambda a, b: a >> b if min(a, b) >= 0 else None,
    "sign": lambda a: (a > 0) - (a < 0),
    "subtract": operator.sub,
}
_STEPS |= {name: getattr(operator, name.lower()) for name in ("EQ", "GE", "GT", "LE", "LT", "NE")}


def unroll_all(program: Program) -> None:
    if any(op.name == "while" for op in program.main.all_ops()):
        known: Scalars = {}  # For the ops of the new program.
        unroller: Unroller = Unroller(lambda loop, starts: _trips(loop, starts, unroller.copies, known))
        program.main = unroller.copy_block(program.main)


def _trips(loop: Op, starts: list[Op], copies: Mapping[Op, Op], known: Scalars) -> int | None:
    """Runs the loop on those of its values that are known. An inner loop's bound may be an outer loop's counter."""

    def value_of(copy: Op) -> int | None:
        for op in upstream([copy], lambda op: op in known or not _is_scalar(op)):
            if op not in known:
                known[op] = _evaluated(op, known.get)
        return known[copy]

    def run(block: Block, arguments: list[int | None]) -> list[int | None]:
        own: Scalars = dict(zip(block.arguments, arguments, strict=True))

        def read(op: Op) -> int | None:
            return own[op] if op in own else value_of(copies[op])

        for op in block.ops:
            own[op] = _evaluated(op, read)
        return [*map(read, block.results)]

    carry = [*map(value_of, starts)]
    for trips in range(MOST_TRIPS + 1):
        if not (goes_on := run(loop.blocks[0], carry)[0]):
            return None if goes_on is None else trips
        carry = run(loop.blocks[1], carry)
    return None


def _is_scalar(op: Op) -> bool:
    return op.dtype is not None and op.dtype.kind in "biu" and not op.shape


def _evaluated(op: Op, read: Callable[[Op], int | None]) -> int | None:
    if not _is_scalar(op):
        return None
    if (literal := op.literal()) is not None:
        return int(literal)
    if not (step := _STEPS.get(op.direction or op.name)) or None in (operands := [*map(read, op.inputs)]):
        return None
    low, high = (0, 1) if op.dtype.kind == "b" else (ml_dtypes.iinfo(op.dtype).min, ml_dtypes.iinfo(op.dtype).max)
    return int(value) if (value := step(*operands)) is not None and low <= value <= high else None
