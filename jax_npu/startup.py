"""JAX's entry point into the package. It runs in every JAX program, so it loads little and is quiet."""

import atexit
import time
from importlib import metadata
from typing import Any

from jax_npu import config, jax_bridge
from jax_npu.log import warn_once

_LONGEST_WAIT_SECONDS = 10


def initialize() -> None:
    jax_bridge.register(_start)


def _start() -> Any:
    """Returns the plugin's function table. If it raises, JAX shows the error to those who ask for the NPU."""
    from jax_npu import _plugin
    from jax_npu.api.profiling import Profile, print_to_stderr
    from jax_npu.jax_bridge import profiling
    from jax_npu.runtime.device import hardware

    config.check_all()
    for name, closest in config.misspelt():
        warn_once(f"{name} is not an option, and is ignored. The closest is {closest}.")
    if config.DEVICE.get() == "npu" and hardware.what_is_missing():
        from jax_npu.runtime.device.opening import current_device

        current_device()  # The user demands an NPU, so OpenVINO is asked now. It raises if it sees none either.
    version = f"jax-npu {metadata.version('jax-npu')}"
    _plugin.configure(version, hardware.device_kind(), jax_bridge.stablehlo_version(), _compile)
    profiling.watch(_plugin.set_tracing)
    atexit.register(_stop_other_threads)
    if config.PROFILE.get():
        atexit.register(print_to_stderr, Profile(keeps_plans=False))
    return _plugin.pjrt_api()


def _stop_other_threads() -> None:
    """Stops other threads at their next call, and waits for any still in jaxlib, which would crash at Python's exit."""
    from jax_npu import _plugin

    _plugin.stop_other_threads()
    previous, deadline = None, time.monotonic() + _LONGEST_WAIT_SECONDS
    while (places := jax_bridge.threads_in_jax()) and places != previous and time.monotonic() < deadline:
        previous = places
        time.sleep(0.25)


def _compile(code: bytes, options: bytes) -> Any:
    from jax_npu.runtime.execution.function import Function

    return Function(code, options)
