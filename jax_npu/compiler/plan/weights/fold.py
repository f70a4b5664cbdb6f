"""Computes, once, the values that depend only on weights and constants."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from jax.extend.mlir import ir

from jax_npu.compiler.hlo.groups import EXCERPTS
from jax_npu.compiler.hlo.program import Op, Program, upstream
from jax_npu.compiler.hlo.write import part_module
from jax_npu.compiler.ir.types import FLOATS, with_repeats_shared, without_repeats

# Compiles and runs a module on the host.
Evaluate = Callable[[ir.Module, Sequence[np.ndarray]], Sequence[np.ndarray]]


def decided_by(program: Program, given: Iterable[Op]) -> set[Op]:
    """These ops, and all whose value follows from them alone."""
    found = set(given)
    for op in program.main.all_ops():
        if not op.is_opaque and found.issuperset(op.inputs):
            found.add(op)
    return found


def resident_views(program: Program, residents: Collection[Op], constants: set[Op]) -> list[Op]:
    """The ops that show a part of a resident argument, at a constant place, in another shape or as other floats."""
    views = dict.fromkeys(residents)
    for op in program.main.all_ops():
        is_view = op.name in EXCERPTS and op.size and (op.name != "convert" or op.dtype in FLOATS)
        if is_view and op.inputs[0] in views and constants.issuperset(op.inputs[1:]):
            views[op] = None
    return [op for op in views if op.name != "argument"]


def fold(program: Program, wanted: Iterable[Op], given: Mapping[Op, Any], evaluate: Evaluate) -> dict[Op, np.ndarray]:
    """The values of the `wanted` ops, from the `given` weights. XLA computes them, so they match the CPU backend's."""
    ops = upstream(wanted, lambda op: not _is_view(op))
    values = dict(given) | {op: value for op in ops if (value := op.literal()) is not None}

    if computed := [op for op in ops if op not in values and not _is_view(op)]:
        arguments = [op for op in upstream(computed) if op in given]
        results = evaluate(part_module(program, arguments, computed), [given[op] for op in arguments])
        values.update(zip(computed, map(with_repeats_shared, results), strict=True))
    for op in filter(_is_view, ops):
        values[op] = IN_NUMPY[op.name](op, *(values[x] for x in op.inputs))
    return values


def _is_view(op: Op) -> bool:
    """Whether NumPy can do the op without arithmetic, and mostly without a copy."""
    if op.name == "convert":
        return op.dtype == op.inputs[0].dtype or (op.dtype == np.float32 and op.inputs[0].dtype in FLOATS)
    return op.name in EXCERPTS


def _broadcast(op: Op, value: np.ndarray) -> np.ndarray:
    axes = op.ints("broadcast_dimensions")
    added = [axis for axis in range(len(op.shape)) if axis not in axes]
    return np.broadcast_to(np.expand_dims(value.transpose(np.argsort(axes)), added), op.shape)


def _dynamic_slice(op: Op, value: np.ndarray, *starts: np.ndarray) -> np.ndarray:
    clamped = (min(max(int(at), 0), whole - n) for at, whole, n in zip(starts, value.shape, op.shape, strict=True))
    return np.asarray(value[tuple(slice(at, at + n) for at, n in zip(clamped, op.shape, strict=True))])


# How NumPy does each of the EXCERPTS.
IN_NUMPY: dict[str, Callable[..., np.ndarray]] = {
    "broadcast_in_dim": _broadcast,
    "convert": lambda op, value: np.broadcast_to(without_repeats(value).astype(op.dtype, copy=False), op.shape),
    "dynamic_slice": _dynamic_slice,
    "reshape": lambda op, value: value.reshape(op.shape),
    "slice": lambda op, value: np.asarray(
        value[tuple(map(slice, op.ints("start_indices"), op.ints("limit_indices"), op.ints("strides")))]
    ),
    "transpose": lambda op, value: value.transpose(op.ints("permutation")),
}
