"""What JAX knows of a call, and does not tell in public."""

import os
import traceback
from collections.abc import Hashable
from typing import Any, NamedTuple

from jax._src import config, core, pjit

from jax_npu.jax_bridge.symbols import JAX_FOLDER

_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


class JittedCall(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_from_a_library: bool  # As under `nnx.jit`. The arguments are then not those that the user wrote.


def is_tracing() -> bool:
    """Whether a transformation, such as `jit` or `grad`, is tracing on this thread."""
    return not core.trace_state_clean()


def settings() -> Hashable:
    """All the settings that a trace depends on, such as the default precision of dots."""
    return config.trace_context()


def static_arguments(function: Any) -> frozenset[int | str]:
    """Their positions and names, if the function is a `jax.jit`."""
    info = getattr(function, "_jit_info", None)
    return frozenset([*info.static_argnums, *info.static_argnames] if info else [])


def first_call() -> JittedCall | None:
    """The call on this thread's stack, if it is the first at its shapes. It has the pytrees, which a module lacks."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    found = next((x for x in frames if (x.f_code.co_name, x.f_code.co_filename) == ("cache_miss", pjit.__file__)), None)
    if found is None or not {"fun", "args", "kwargs"}.issubset(names := found.f_locals):
        return None
    caller = next((x.f_code.co_filename for x in frames if not x.f_code.co_filename.startswith(JAX_FOLDER)), "")
    is_library = f"-packages{os.sep}" in caller or caller.startswith(_OUR_FOLDER)
    return JittedCall(names["fun"], names["args"], names["kwargs"], is_library)
