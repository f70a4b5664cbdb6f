"""What an op's location tells: the line of the user's source, and whether JAX's differentiation made the op."""

from collections.abc import Iterator, Sequence

from jax.extend.mlir import ir

from jax_npu import source_lines
from jax_npu.compiler.hlo.program import Op

_RECOMPUTED = "rematted_computation"


def source_line(op: Op) -> str:
    """The op's line in the user's code, and in the libraries that this calls: "main.py:41 (flax/linear.py:287)"."""
    if op.operation is None:
        return source_line(op.inputs[0]) if op.inputs else "unknown"
    return source_lines.describe((frame.filename, frame.start_line) for frame in _frames_of(op))


def source_position(op: Op) -> tuple[str, ...]:
    """The expression that made the op, and those that called it, out to the first in the user's own code."""
    frames = _frames_of(op) if op.operation else []
    last = next((number for number, frame in enumerate(frames) if _is_own(frame)), len(frames))
    return tuple(map(str, frames[: last + 1]))


def _is_own(frame: ir.FileLineColLoc) -> bool:
    return not source_lines.is_installed(frame.filename)


def _frames_of(op: Op) -> list[ir.FileLineColLoc]:
    return [frame for location in (op.operation.location, *op.callers) for frame in _frames(location)]


def _frames(location: ir.Location) -> Iterator[ir.FileLineColLoc]:
    if isinstance(location, ir.FileLineColLoc):
        yield location
    elif isinstance(location, ir.NameLoc):
        yield from _frames(location.child_loc)
    elif isinstance(location, ir.CallSiteLoc):
        yield from _frames(location.callee)
        yield from _frames(location.caller)


def backward_ops(ops: Sequence[Op]) -> set[Op]:
    """Those of the ops that belong to a backward pass. Names are slow to read, so the dots' are tried first."""
    return set(filter(is_backward, ops)) if any(op.is_dot and is_backward(op) for op in ops) else set()


def is_backward(op: Op) -> bool:
    """Whether the op has a name such as "jit(step)/transpose(jvp())/mul", and is not a checkpoint's forward pass."""
    path = _path(op)
    return "transpose(" in path and _RECOMPUTED not in path


def is_recomputed(op: Op) -> bool:
    """Whether the op belongs to the forward pass that `jax.checkpoint` repeats within a backward pass."""
    return _RECOMPUTED in _path(op)


def _path(op: Op) -> str:
    locations = (op.operation.location, *op.callers) if op.operation else ()
    return "/".join(name for location in locations for name in _names(location))


def _names(location: ir.Location) -> Iterator[str]:
    if isinstance(location, ir.NameLoc):
        yield location.name_str
        yield from _names(location.child_loc)
