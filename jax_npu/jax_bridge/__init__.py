"""The only code that touches private names of JAX and jaxlib."""

import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
from jax.extend.backend import register_backend_factory

from jax_npu.source_lines import JAX_FOLDER

PLATFORM = "npu"
TESTED_VERSIONS = "0.10.2 to 0.12.2"
_PRIORITY = -100  # This is below the CPU's priority, so the CPU stays the default.


@contextmanager
def private_names() -> Iterator[None]:
    """Explains the failure of code that relies on JAX's insides."""
    try:
        yield
    except (AttributeError, ImportError, KeyError, TypeError) as error:
        raise RuntimeError(
            f"jax-npu cannot work with JAX {jax.__version__}; it supports {TESTED_VERSIONS} ({error})"
        ) from error


def require(owner: Any, *names: str) -> None:
    """Checks that private names exist, so that a missing one fails at start-up and not at its first use."""
    for name in names:
        if name not in getattr(owner, "__annotations__", ()):
            getattr(owner, name)


def register(start_plugin: Callable[[], Any]) -> None:
    """Registers the backend. If the plugin cannot start, only programs that ask for the NPU see the error."""

    def make_client() -> Any:
        """Avoids `register_plugin`, which would warn in every program, and break the CPU's backend if ours fails."""
        with private_names():
            from jax._src import xla_bridge
            from jax._src.lib import xla_client

            from jax_npu.jax_bridge import composites, lowerings, tracing  # noqa: F401 (a dropped name must fail now)

            lowerings.install()
            composites.install()
            pjrt_api = start_plugin()
            if not xla_client.pjrt_plugin_loaded(PLATFORM):
                xla_client.load_pjrt_plugin_with_c_api(PLATFORM, pjrt_api)
            return xla_bridge.make_pjrt_c_api_client(PLATFORM)

    register_backend_factory(PLATFORM, make_client, priority=_PRIORITY, fail_quietly=True)
    platforms = (jax.config.jax_platforms or "").split(",")  # type: ignore[attr-defined]
    if PLATFORM in platforms and "cpu" not in platforms:  # JAX gives callbacks their arguments on its CPU backend.
        jax.config.update("jax_platforms", ",".join([*platforms, "cpu"]))


def stablehlo_version() -> list[int]:
    from jax.extend.mlir.dialects import stablehlo

    return [int(part) for part in stablehlo.get_current_version().split(".")]


def threads_in_jax() -> dict[int, tuple[int, int]]:
    """Where each other thread is, if it is running JAX's code."""
    tops, places = sys._current_frames(), {}
    del tops[threading.get_ident()]
    for thread, top in tops.items():
        if any(frame.f_code.co_filename.startswith(JAX_FOLDER) for frame, _ in traceback.walk_stack(top)):
            places[thread] = id(top), top.f_lasti
    return places
