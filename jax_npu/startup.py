"""JAX's entry point into the package. It runs in every JAX program, so it loads little and prints nothing."""

import atexit
from importlib import metadata
from typing import Any

from jax_npu import config, jax_bridge


def initialize() -> None:
    jax_bridge.register(_start)


def _start() -> Any:
    """Returns the plugin's function table. If it raises, JAX shows the error to those who ask for the NPU."""
    from jax_npu import _plugin
    from jax_npu.jax_bridge import profiling
    from jax_npu.runtime import hardware

    config.check_all()
    version = f"jax-npu {metadata.version('jax-npu')}"
    _plugin.configure(version, hardware.device_kind(), jax_bridge.stablehlo_version(), _compile)
    profiling.watch(_plugin.set_tracing)
    atexit.register(_plugin.stop_other_threads)
    return _plugin.pjrt_api()


def _compile(code: bytes, options: bytes) -> Any:
    from jax_npu.runtime.executable import Executable

    return Executable(code, options)
