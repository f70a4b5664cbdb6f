"""Measures what Intel does not document: how the device overflows, what a call costs, and which settings pay."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from jax_npu import config, freeze, stats
from jax_npu.checkup.forcing import forced, last_warning
from jax_npu.compiler.ir.types import HALF_MAX
from jax_npu.compiler.tuning import choices_of
from jax_npu.runtime.device.opening import current_device
from jax_npu.target import Target

_ROOT, _SCALE = 300, 1024  # _ROOT squared overflows f16, and dividing by _SCALE brings it back into range.
OVERFLOWS = {
    "in a dot": lambda x, one, small: (x @ x) @ small,
    "in a product": lambda x, one, small: ((x @ one) * x) @ small,
}
CALLS = {"64 B in and out": 1, "4 MB in and out": 2**16}  # Each number counts rows of 16 floats.
SUSPENDS_AFTER = 0.15  # Seconds. The kernel suspends an idle NPU after 10 ms on 3720, and 100 ms on later ones.
# Each is the rows, width and depth of a perceptron. jax-npu gives the first the fewest tiles, and the second the most.
PERCEPTRONS = {"small layers": (16, 768, 16), "large layers": (512, 768, 16)}
_CALLS = 21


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
    on_device, on_cpu = _small_calls(rows, _CALLS)
    others = f"the cost model assumes {assumed * 1e6:.0f}; JAX on the CPU: {on_cpu * 1e6:.0f}"
    return f"takes {on_device * 1e6:.0f} us ({others})"


def wake_cost(pause: float) -> str:
    """The extra time of a call after a pause, minus the CPU's own extra time."""
    (rested, cpu_rested), (busy, cpu_busy) = _small_calls(1, 5, pause), _small_calls(1, _CALLS)
    longer = max(0, (rested - busy) - (cpu_rested - cpu_busy))
    return f"takes {longer * 1e6:.0f} us (the cost model assumes {Target.wake_seconds * 1e6:.0f})"


def settings_cost(sizes: tuple[int, int, int]) -> str:
    """Says how long a perceptron takes on an NPU with jax-npu's settings, and with each that it could have chosen."""
    rows, width, depth = sizes
    random, device = np.random.default_rng(0), current_device()
    weights = list(random.standard_normal((depth, width, width), np.float32) * (2 / width) ** 0.5)
    x = random.standard_normal((rows, width), np.float32)
    users = [f"{name}={value}" for name, value in config.PROPERTIES.get().items()]

    def timed(*setting: str) -> str:
        return f"{_on_device(weights, x, _CALLS, JAX_NPU_PROPERTIES=','.join([*users, *setting])) * 1e6:.0f} us"

    settings = [f"NPU_TILES={tiles}" for tiles in sorted({*choices_of(device.target)})]
    if "NPU_TURBO" in device.handle.get("SUPPORTED_PROPERTIES").split():
        settings.append("NPU_TURBO=YES")  # It comes last, since the clocks may stay high after it.
    return ", ".join([f"take {timed()} as jax-npu compiles them", *(f"{timed(s)} with {s}" for s in settings)])


def _small_calls(rows: int, calls: int, pause: float = 0) -> tuple[float, float]:
    """The time of a call on the device, and on the CPU."""
    weights, x = [np.full((16, 16), 0.5, np.float32)], np.ones((rows, 16), np.float32)
    on_device, on_cpu = _on_device(weights, x, calls, pause), jax.device_put((weights, x), jax.devices("cpu")[0])
    return on_device, seconds(jax.jit(_perceptron), *on_cpu, calls=calls, pause=pause)


def _on_device(weights: list[np.ndarray], x: np.ndarray, calls: int, pause: float = 0, **options: str) -> float:
    """The time of a perceptron's call. Raises RuntimeError if the device did not take the calls."""
    function, before = jax.jit(partial(_perceptron)), stats()  # A new function, so that it compiles with the options.
    with forced(**options) as warnings:
        taken = seconds(function, freeze(weights), jax.device_put(x, jax.devices("npu")[0]), calls=calls, pause=pause)
    if stats()["device_flops"] - before["device_flops"] != calls * 2 * len(x) * sum(w.size for w in weights):
        raise RuntimeError(last_warning(warnings))
    return taken


def _perceptron(weights: list[Any], x: Any) -> Any:
    for w in weights[:-1]:
        x = jax.nn.relu(x @ w)
    return x @ weights[-1]
