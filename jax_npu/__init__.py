"""JAX on the NPU in Intel Core Ultra laptops. JAX finds the device by itself: see `jax.devices("npu")`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jax_npu.api.explanation import explain
    from jax_npu.api.exporting import to_openvino
    from jax_npu.api.freezing import freeze
    from jax_npu.api.profiling import profile
    from jax_npu.api.quantization import quantize
    from jax_npu.buckets.function import bucket
    from jax_npu.profiler.counters import stats
    from jax_npu.runtime.background import wait_for_compiles

__all__ = ["bucket", "explain", "freeze", "profile", "quantize", "stats", "to_openvino", "wait_for_compiles"]

# JAX imports this package in every program, so the public names load on first use.
_HOMES = {
    "bucket": "buckets.function",
    "explain": "api.explanation",
    "freeze": "api.freezing",
    "profile": "api.profiling",
    "quantize": "api.quantization",
    "stats": "profiler.counters",
    "to_openvino": "api.exporting",
    "wait_for_compiles": "runtime.background",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
