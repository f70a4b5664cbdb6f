"""What this process has done so far."""

from collections import Counter

from jax_npu import _plugin

counts = Counter({"device_compiles": 0, "cache_hits": 0})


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
