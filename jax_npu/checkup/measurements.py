"""Measures what Intel does not document: how the device overflows, and what a call costs."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jax_npu import freeze, stats
from jax_npu.checkup.forcing import forced, last_warning
from jax_npu.compiler.ir.types import HALF_MAX
from jax_npu.target import Target

_ROOT, _SCALE = 300, 1024  # _ROOT squared overflows f16, and dividing by _SCALE brings it back into range.
OVERFLOWS = {
    "in a dot": lambda x, one, small: (x @ x) @ small,
    "in a product": lambda x, one, small: ((x @ one) * x) @ small,
}
CALLS = {"64 B in and out": 1, "4 MB in and out": 2**16}  # Each number counts rows of 16 floats.
SUSPENDS_AFTER = 0.15  # Seconds. The kernel suspends an idle NPU after 10 ms on 3720, and 100 ms on later ones.


def seconds(function: Callable[..., Any], *args: Any, calls: int, pause: float = 0) -> float:
    """The median time of a call, where each call follows a pause of `pause` seconds."""
    times = []
    for _ in range(calls):
        if pause:
            time.sleep(pause)
        start = time.perf_counter()
        jax.block_until_ready(function(*args))
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def overflow(function: Callable[..., Any]) -> str:
    """Says what an overflow gives on the device. The operands are inputs, so no compiler can fold the scale in."""
    one = np.eye(16, dtype=np.float32)
    args = jax.device_put((one * _ROOT, one, one / _SCALE), jax.devices("npu")[0])
    before = stats()
    with forced() as warnings:
        value = float(np.asarray(jax.jit(function)(*args))[0, 0]) * _SCALE
    if stats()["region_calls"] == before["region_calls"] or "the device failed" in last_warning(warnings):
        return f"was not measured: {last_warning(warnings)}"
    if stats()["host_fallbacks"] > before["host_fallbacks"]:  # The inputs are in range, so a result was out of range.
        return "gives infinity or NaN"
    for outcome, expected in (("saturates at 65504", HALF_MAX), ("is kept in a wider type", _ROOT**2)):
        if abs(value / expected - 1) < 0.01:
            return outcome
    return f"gives {value:g} for {_ROOT**2}"


def call_cost(rows: int) -> str:
    """Says how long a call takes when its region has almost no work."""
    crossing = 2 * rows * 16 * 4
    assumed = Target.plugin_seconds + Target.driver_seconds + crossing / Target.bytes_per_second
    on_device, on_cpu = _small_calls(rows, 21)
    others = f"the cost model assumes {assumed * 1e6:.0f}; JAX on the CPU: {on_cpu * 1e6:.0f}"
    return f"takes {on_device * 1e6:.0f} us ({others})"


def wake_cost(pause: float) -> str:
    """The extra time of a call after a pause, minus the CPU's own extra time."""
    (rested, cpu_rested), (busy, cpu_busy) = _small_calls(1, 5, pause), _small_calls(1, 21)
    longer = max(0, (rested - busy) - (cpu_rested - cpu_busy))
    return f"takes {longer * 1e6:.0f} us (the cost model assumes {Target.wake_seconds * 1e6:.0f})"


def _small_calls(rows: int, calls: int, pause: float = 0) -> tuple[float, float]:
    """The time of a call on the device, and on the CPU. Raises RuntimeError if the device did not take them."""
    w, x = np.full((16, 16), 0.5, np.float32), np.ones((rows, 16), np.float32)
    function, before = jax.jit(lambda w, x: x @ w), stats()
    with forced() as warnings:
        on_device = seconds(function, freeze(w), jax.device_put(x, jax.devices("npu")[0]), calls=calls, pause=pause)
    if stats()["device_flops"] - before["device_flops"] != calls * 2 * rows * w.size:
        raise RuntimeError(last_warning(warnings))
    return on_device, seconds(function, *jax.device_put((w, x), jax.devices("cpu")[0]), calls=calls, pause=pause)
