"""XLA:CPU, through clients of our own. JAX's may be absent, as under JAX_PLATFORMS=npu."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Any

import jax
import numpy as np
from jax._src.interpreters import mlir
from jax._src.lib import _jax, xla_client
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

# Jaxlib's names for what is used below, so that one that is gone fails at start-up.
_make_cpu_client, _put, _handler = xla_client.make_cpu_client, _jax.batched_device_put, _jax.array_result_handler
_SKIP_CHECKS = (True,) if "_skip_checks" in _handler.__doc__ else ()  # Later jaxlibs have no such checks.

_SHORT_LOOP = 100  # Steps. The loops that make random numbers have fewer, and are not worth a thread.

ArrayType = Any  # Has a shape, and a dtype that is None for a token.


@cache
def _client(purpose: str) -> Any:
    """One runs host programs. Another runs what they wait for, so that it never queues behind them."""
    return _make_cpu_client(asynchronous=False, num_devices=1)


def read_module(code: bytes) -> ir.Module:
    return stablehlo.deserialize_portable_artifact(mlir.make_ir_context(), code)


def register_call_target(name: str, handler: Any) -> None:
    xla_client.register_custom_call_target(name, handler, platform="cpu", api_version=1)


def device_count(options: bytes) -> int:
    parsed = xla_client.CompileOptions.ParseFromString(options)
    return parsed.num_replicas * parsed.num_partitions


class HostExecutable:
    """A module compiled by XLA:CPU. The plugin uses `may_run_long`, `view`, `run` and `locate`."""

    def __init__(
        self,
        module: ir.Module,
        arguments: Sequence[ArrayType],
        results: Sequence[ArrayType],
        options: bytes | None = None,
        callbacks: Sequence[Any] = (),
    ) -> None:
        """Without `options` it is a part of a program, not a whole one."""
        client = _client("parts" if options is None else "programs")
        self._has_callbacks = bool(callbacks)
        self._device = client.local_devices()[0]
        self._sharding = jax.sharding.SingleDeviceSharding(self._device)
        self._arguments = [_aval(argument) for argument in arguments]
        self._handlers = [_handler(_aval(result), self._sharding, True, *_SKIP_CHECKS) for result in results]
        parsed = xla_client.CompileOptions() if options is None else xla_client.CompileOptions.ParseFromString(options)
        self._loaded = client.compile_and_load(module, xla_client.DeviceList((self._device,)), parsed, list(callbacks))

    @property
    def may_run_long(self) -> bool:
        """Whether Ctrl-C could wait long: it has a loop not known to be short, and no callback that would notice."""
        text = "" if self._has_callbacks else self._loaded.hlo_modules()[0].to_string()
        trips = [int(count) for count in re.findall(r'"known_trip_count":{"n":"(\d+)"', text)]
        return len(trips) < text.count(" while(") or max(trips, default=0) > _SHORT_LOOP

    def view(self, index: int, data: np.ndarray) -> Any:
        """An argument that shares these bytes, if XLA can."""
        aval = self._arguments[index]
        array = data.view(aval.dtype).reshape(aval.shape)
        return _put(aval, self._sharding, [array], [self._device], True, enable_x64=True)

    def run(self, arguments: Sequence[Any]) -> list[Any]:
        results = self._loaded.execute_sharded(arguments).consume_with_handlers(self._handlers)
        if results:
            results[0].block_until_ready()  # Raises if the program failed.
        return results

    @staticmethod
    def locate(result: Any) -> tuple[int, Any]:
        """The address of a result's bytes, and their owner."""
        if jax.dtypes.itemsize_bits(result.dtype) >= 8:
            return result.unsafe_buffer_pointer(), result
        unpacked = np.array(result)  # XLA packs int4 and the like. PJRT gives each element a byte.
        return unpacked.ctypes.data, unpacked

    def __call__(self, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
        flat = (np.ascontiguousarray(argument).reshape(-1) for argument in arguments)
        return [np.asarray(result) for result in self.run([self.view(i, data) for i, data in enumerate(flat)])]

    def costs(self) -> dict[str, float]:
        return {name: float(cost) for name, cost in self._loaded.cost_analysis().items()}

    def memory_use(self) -> dict[str, int]:
        stats = self._loaded.get_compiled_memory_stats()
        kinds = ("generated_code", "argument", "output", "alias", "temp")
        return {kind: getattr(stats, f"{kind}_size_in_bytes") for kind in kinds}


def _aval(value: ArrayType) -> Any:
    shape, dtype = (
        ((0,), np.dtype(bool)) if value.dtype is None else (value.shape, value.dtype)
    )  # As JAX passes tokens.
    return jax.core.ShapedArray(shape, dtype)
