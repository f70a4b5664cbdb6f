"""What this process has done so far."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from jax_npu import _plugin

counts = Counter({"device_compiles": 0, "cache_hits": 0})
# For each name of a function: the nanoseconds of its finished compiles in the background, and when a running one began.
_background: dict[str, tuple[int, int | None]] = {}


def stats() -> dict[str, int]:
    """Counts for this process.

    device_compiles: regions compiled for the device.
    cache_hits: regions that needed no compile.
    region_calls: launches on the device.
    host_fallbacks: calls of a region that the host answered instead.
    host_checks: calls of a region that the host also ran, to compare.
    device_flops: FLOPs of the launches whose result was used.
    bytes_copied: bytes copied or converted into and out of regions' ports and device copies.
    device_bytes: bytes held now in device copies, ports and loaded blobs.
    """
    return {**counts, **_plugin.counters()}


def by_function() -> dict[str, Counter[str]]:
    """For each name of a function, the fields of `Times` in plugin/counters.h, and "background" in nanoseconds."""
    found, now = {name: Counter(fields) for name, fields in _plugin.times().items()}, time.monotonic_ns()
    for name, (finished, start) in _background.copy().items():
        found.setdefault(name, Counter())["background"] = finished + (0 if start is None else now - start)
    return found


@contextmanager
def in_the_background(name: str) -> Iterator[None]:
    """Times a compile of the function. Only the one thread of such compiles may call this."""
    finished, start = _background.get(name, (0, None))[0], time.monotonic_ns()
    _background[name] = finished, start
    try:
        yield
    finally:
        _background[name] = finished + time.monotonic_ns() - start, None
