"""The line of the user's source that an op came from."""

from collections.abc import Iterator
from pathlib import PurePath

from jax.extend.mlir import ir

from jax_npu.compiler.program import Op


def source_line(op: Op) -> str:
    """Such as "model.py:41". The innermost frame that is not in an installed library, if there is one."""
    if op.operation is None:
        return source_line(op.inputs[0]) if op.inputs else "unknown"
    frames = [frame for location in (op.operation.location, *op.callers) for frame in _frames(location)]
    own = [frame for frame in frames if not {"site-packages", "dist-packages"} & set(frame[0].parts)]
    return next((f"{path.name}:{line}" for path, line in own or frames), "unknown")


def _frames(location: ir.Location) -> Iterator[tuple[PurePath, int]]:
    if isinstance(location, ir.FileLineColLoc):
        yield PurePath(location.filename), location.start_line
    elif isinstance(location, ir.NameLoc):
        yield from _frames(location.child_loc)
    elif isinstance(location, ir.CallSiteLoc):
        yield from _frames(location.callee)
        yield from _frames(location.caller)
