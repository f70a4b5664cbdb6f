"""Runs modules on XLA:CPU. It uses clients of our own, since JAX's is asynchronous and the user configures it."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import jax
import numpy as np
from jax._src.interpreters import mlir
from jax._src.lib import _jax, lapack, xla_client
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from jax_npu.jax_bridge import require

require(mlir, "make_ir_context", "module_to_bytecode")
require(_jax.mlir, "serialize_portable_artifact")
require(lapack, "prepare_lapack_call")
require(xla_client, "DeviceList", "get_topology_for_devices", "make_cpu_client", "register_custom_call_target")
require(xla_client.CompileOptions, "ParseFromString", "SerializeAsString", "num_partitions", "num_replicas")
require(_jax, "array_result_handler", "batched_device_put")
require(_jax.Client, "compile_and_load", "deserialize_executable", "serialize_executable")
require(_jax.LoadedExecutable, "cost_analysis", "execute_sharded", "get_compiled_memory_stats", "hlo_modules")
require(_jax.ExecuteResults, "consume_with_handlers")

_SKIP_CHECKS = (True,) if "_skip_checks" in str(_jax.array_result_handler.__doc__) else ()  # Newer jaxlibs lack it.
_LAYOUT = "mhlo.layout_mode"
_SHORT_LOOP = 100  # Trips. Loops that make random numbers have fewer, and are not worth a thread.

ArrayType = Any  # Has a shape, and a dtype that is None for a token.


@cache
def client(purpose: str) -> Any:
    """The client for "programs" or for "parts". Programs wait for parts, so parts must never queue behind them."""
    return xla_client.make_cpu_client(asynchronous=False, num_devices=1)


def machine(options: bytes) -> str:
    """What XLA's code depends on, apart from its module and jaxlib's version."""
    topology = xla_client.get_topology_for_devices(client("programs").local_devices())
    in_order = xla_client.CompileOptions.ParseFromString(options).SerializeAsString()  # Its maps come in any order.
    return repr((topology.fingerprint(), in_order, os.environ.get("XLA_FLAGS")))


def read_module(code: bytes) -> ir.Module:
    if b"lapack_" in code:  # Lowering loads these kernels, but an exported program was lowered in another process.
        lapack.prepare_lapack_call("getrf_ffi", np.dtype(np.float32))
    return stablehlo.deserialize_portable_artifact(mlir.make_ir_context(), code)


def parse_module(bytecode: bytes) -> ir.Module:
    return ir.Module.parse(bytecode, mlir.make_ir_context())


def bytecode_of(module: ir.Module) -> bytes:
    return mlir.module_to_bytecode(module)


def as_received(module: ir.Module) -> ir.Module:
    """The module as PJRT would hand it to the plugin, with most `chlo` ops spelled out."""
    code = _jax.mlir.serialize_portable_artifact(mlir.module_to_bytecode(module), stablehlo.get_current_version(), True)
    return read_module(code)


def register_call_target(name: str, handler: Any) -> None:
    xla_client.register_custom_call_target(name, handler, platform="cpu", api_version=1)


def device_count(options: bytes) -> int:
    parsed = xla_client.CompileOptions.ParseFromString(options)
    return parsed.num_replicas * parsed.num_partitions


class HostExecutable:
    """A module compiled by XLA:CPU.

    The plugin uses `argument_count`, `may_run_long`, `view`, `run` and `locate`.
    """

    def __init__(
        self,
        module: ir.Module,
        arguments: Sequence[ArrayType],
        results: Sequence[ArrayType],
        options: bytes | None = None,
        callbacks: Sequence[Any] = (),
        code: bytes | None = None,
    ) -> None:
        """Compiles the module. Without `options`, it is taken for a part of a program and not a whole one.

        `code` spares the compile. It is what `code()` gave for the same module and `machine`.
        """
        backend = client("parts" if options is None else "programs")
        self.argument_count, self._has_callbacks = len(arguments), bool(callbacks)
        self._device = backend.local_devices()[0]
        self._sharding = jax.sharding.make_single_device_sharding(self._device)
        self._arguments = [_aval(argument) for argument in arguments]
        self._handlers = [
            _jax.array_result_handler(_aval(result), self._sharding, True, *_SKIP_CHECKS) for result in results
        ]
        parsed = xla_client.CompileOptions() if options is None else xla_client.CompileOptions.ParseFromString(options)
        if options is None:  # The usual order of ops would widen all of a model's weights before it used any.
            parsed.env_option_overrides = [("xla_cpu_scheduler_type", "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED")]
        devices = xla_client.DeviceList((self._device,))
        self._loaded: Any = None
        with suppress(RuntimeError):
            self._loaded = code and backend.deserialize_executable(code, devices, parsed)
        self.is_new = not self._loaded
        if self.is_new:
            _drop_layouts(module)
            self._loaded = backend.compile_and_load(module, devices, parsed, list(callbacks))

    def code(self) -> bytes | None:
        """None if XLA cannot store it, as with some sorts."""
        with suppress(RuntimeError):
            return self._loaded.client.serialize_executable(self._loaded)
        return None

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
        with jax.transfer_guard_host_to_device("allow"):  # The user's guard is not meant for our own transfers.
            return _jax.batched_device_put(aval, self._sharding, [array], [self._device], True, enable_x64=True)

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
        unpacked = _to_numpy(result).copy()  # XLA packs int4 and the like. PJRT gives each element a byte.
        return unpacked.ctypes.data, unpacked

    def __call__(self, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
        flat = (np.ascontiguousarray(argument).reshape(-1) for argument in arguments)
        return [_to_numpy(result) for result in self.run([self.view(i, data) for i, data in enumerate(flat)])]

    def costs(self) -> dict[str, float]:
        return {name: float(cost) for name, cost in self._loaded.cost_analysis().items()}

    def memory_use(self) -> dict[str, int]:
        stats = self._loaded.get_compiled_memory_stats()
        kinds = ("generated_code", "argument", "output", "alias", "temp")
        return {kind: getattr(stats, f"{kind}_size_in_bytes") for kind in kinds}


def _to_numpy(result: Any) -> np.ndarray:
    with jax.transfer_guard_device_to_host("allow"):
        return np.asarray(result)


def _drop_layouts(module: ir.Module) -> None:
    """Removes layout requests. Our buffers are row-major, and XLA:CPU could return a transpose without moving it."""
    attributes: Any = ir.SymbolTable(module.operation)["main"].attributes
    for key in ("arg_attrs", "res_attrs"):
        if key in attributes and any(_LAYOUT in port for port in attributes[key]):
            ports = [{entry.name: entry.attr for entry in port if entry.name != _LAYOUT} for port in attributes[key]]
            with module.context:
                attributes[key] = ir.ArrayAttr.get([ir.DictAttr.get(port) for port in ports])


def _aval(value: ArrayType) -> Any:
    if value.dtype is None:
        return jax.core.ShapedArray((0,), np.dtype(bool))  # JAX passes a token as an empty boolean array.
    return jax.core.ShapedArray(value.shape, value.dtype)
