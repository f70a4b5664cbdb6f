"""Facts about a jitted call that only JAX's private names give."""

import traceback
from collections.abc import Hashable
from typing import Any, NamedTuple

from jax._src import config, core, pjit

from jax_npu.source_lines import JAX_FOLDER, OUR_FOLDER, is_installed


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
    """The positions and names of a `jax.jit`'s static arguments. Any other function has none."""
    info = getattr(function, "_jit_info", None)
    return frozenset([*info.static_argnums, *info.static_argnames] if info else [])


def first_call() -> JittedCall | None:
    """The jitted call that this thread is in, if JAX is compiling it. StableHLO lacks the arguments' pytrees."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    found = next((x for x in frames if (x.f_code.co_name, x.f_code.co_filename) == ("cache_miss", pjit.__file__)), None)
    if found is None or not {"fun", "args", "kwargs"}.issubset(names := found.f_locals):
        return None
    caller = next((x.f_code.co_filename for x in frames if not x.f_code.co_filename.startswith(JAX_FOLDER)), "")
    is_library = is_installed(caller) or caller.startswith(OUR_FOLDER)
    return JittedCall(names["fun"], names["args"], names["kwargs"], is_library)
