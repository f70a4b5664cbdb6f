"""The place in the user's source that an op came from."""

from collections.abc import Iterator
from pathlib import PurePath

from jax.extend.mlir import ir

from jax_npu.compiler.hlo.program import Op


def source_line(op: Op) -> str:
    """The op's line, such as "model.py:41". It prefers the innermost frame that is outside installed libraries."""
    if op.operation is None:
        return source_line(op.inputs[0]) if op.inputs else "unknown"
    frames = _frames_of(op)
    chosen = [*filter(_is_own, frames)] or frames
    return next((f"{PurePath(frame.filename).name}:{frame.start_line}" for frame in chosen), "unknown")


def source_position(op: Op) -> tuple[str, ...]:
    """The expression that made the op, and those that called it, out to the first in the user's own code."""
    frames = _frames_of(op) if op.operation else []
    last = next((number for number, frame in enumerate(frames) if _is_own(frame)), len(frames))
    return tuple(map(str, frames[: last + 1]))


def _is_own(frame: ir.FileLineColLoc) -> bool:
    return not {"site-packages", "dist-packages"} & set(PurePath(frame.filename).parts)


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
