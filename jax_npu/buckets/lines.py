"""Names the user's line for a message."""

from collections.abc import Iterable
from pathlib import PurePath

from jax_npu.jax_bridge.symbols import JAX_FOLDER

_OUR_FOLDER = str(PurePath(__file__).parents[1] / "_")[:-1]


def source_line(frames: Iterable[tuple[str, int]]) -> str:
    """Takes files and lines from the innermost outwards. Returns, for example, "main.py:41 (flax/linear.py:287)"."""
    library = ""
    for file, line in frames:
        if file.startswith((JAX_FOLDER, _OUR_FOLDER, "<frozen")) or file.endswith("contextlib.py"):
            continue
        _, is_installed, inside = PurePath(file).as_posix().rpartition("-packages/")
        if not is_installed:
            return f"{PurePath(file).name}:{line}" + (f" ({library})" if library else "")
        library = library or f"{inside.partition('/')[0]}/{PurePath(file).name}:{line}"
    return library or "an unknown line"
