"""Turns a region into a model that is loaded on the device: from the cache, or else through the compiler."""

import tempfile
from collections.abc import Callable
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

from jax_npu import _plugin, config
from jax_npu.compiler.emit.half_precision import round_to_half
from jax_npu.compiler.emit.openvino_import import ov
from jax_npu.compiler.emit.openvino_model import renumber
from jax_npu.compiler.ir.graph import Unsupported
from jax_npu.compiler.plan.region import Region
from jax_npu.log import warn_once
from jax_npu.profiler.counters import counts
from jax_npu.profiler.progress import progress
from jax_npu.runtime.device import cache, messages, refusals, worker
from jax_npu.runtime.device.dumps import dump
from jax_npu.runtime.device.intel_compiler import properties_for
from jax_npu.runtime.device.opening import Device, unfused_cpu
from jax_npu.runtime.device.scratch import scratch_folder

_BLOB_FORMAT = 2  # Part of the cache's key, so that a blob in an older format is never found.

Load = Callable[[bytes], _plugin.CompiledModel]


def load_model(device: Device, model: Any, region: Region, program_name: str) -> _plugin.CompiledModel:
    """Loads a region's OpenVINO model, which it may change. Raises Unsupported if that cannot run on the device."""
    if device.handle.is_closed:
        raise Unsupported(messages.LOST_MESSAGE, is_temporary=True)
    try:
        with scratch_folder() as folder:
            return _load(device, model, region, program_name, folder / "region.xml")
    except OSError as error:
        cause = error.strerror or error
        raise Unsupported(
            f"its region cannot be written to {tempfile.gettempdir()}: {cause}", is_temporary=True
        ) from error


def _load(device: Device, model: Any, region: Region, program_name: str, xml: Path) -> _plugin.CompiledModel:
    device_xml, load = _write(device, model, xml)
    properties = _compiler_properties(device)
    dump(xml, program_name, region, properties)
    key = _key(device, properties, xml.parent) if cache.capacity() else None
    if key and (loaded := _cached(device, key, load)):
        return loaded

    counts["device_compiles"] += 1
    blob_file = xml.with_suffix(".blob")
    try:
        if device.is_npu or config.COMPILER.get():
            with progress(f"compiling {region.name} of {program_name} for the NPU"):
                worker.compile_blob(xml, blob_file, properties, through_driver=device.is_npu)
    except worker.CompilerError as error:
        if key:
            refusals.remember(key, error)
        if isinstance(error, worker.DeviceLost) and device.is_npu:
            device.lose(str(error))
        raise Unsupported(str(error), is_temporary=not error.lasts) from error
    blob = blob_file.read_bytes() if device.is_npu else _emulator_blob(device_xml)
    try:
        loaded = load(blob)
    except RuntimeError as error:
        raise _load_failure(device, str(error)) from error
    if key:
        cache.write(key, blob)
    return loaded


def _compiler_properties(device: Device) -> dict[str, str]:
    if not device.is_npu:
        return properties_for(device.target.platform)
    # The driver must keep no second copy of the blob, and the worker need not load it on the device.
    properties = {"NPU_BYPASS_UMD_CACHING": "YES", "NPU_DEFER_WEIGHTS_LOAD": "YES"}
    if config.COMPILER.get() and (platform := device.facts.get("DEVICE_ARCHITECTURE")):
        properties["NPU_PLATFORM"] = platform  # That worker may see no device, as under Wine.
    return properties | config.PROPERTIES.get()


def _write(device: Device, model: Any, xml: Path) -> tuple[Path, Load]:
    """Writes the model that the NPU gets. Returns the file of the one that this device runs, and its loader."""
    _serialize(model, xml)
    if device.is_npu:
        return xml, partial(_import, device, xml.parent)
    if device.emulates_half:
        round_to_half(model, saturate=device.emulates_saturation)
        renumber(model)
        _serialize(model, xml := xml.with_stem("rounded"))
    return xml, (unfused_cpu() if device.emulates_half or _transposes_equal_axes(model) else device.handle).compile


def _import(device: Device, folder: Path, blob: bytes) -> _plugin.CompiledModel:
    """Writes the blob to a file and maps it, so that its memory can be freed once the driver has copied it."""
    descriptor, path = tempfile.mkstemp(".loaded", dir=folder)
    with open(descriptor, "wb") as file:
        file.write(blob)
    return device.handle.load(path)


def _emulator_blob(xml: Path) -> bytes:
    """The model's own files, which each load compiles: a model that the CPU device exported can give other values."""
    return b"\0".join([xml.read_bytes(), xml.with_suffix(".bin").read_bytes()])


def _key(device: Device, properties: dict[str, str], models: Path) -> str:
    versions = ov.get_version(), metadata.version("jax-npu")
    setting = (_BLOB_FORMAT, device.name, device.facts, sorted(properties.items()), *versions, config.COMPILER.get())
    return cache.key_of(repr(setting), *sorted([*models.glob("*.xml"), *models.glob("*.bin")]))


def _cached(device: Device, key: str, load: Load) -> _plugin.CompiledModel | None:
    if blob := cache.read(key):
        try:
            model = load(blob)
        except RuntimeError as error:
            if messages.is_temporary(str(error)) or device.handle.is_closed:
                raise _load_failure(device, str(error)) from error
            warn_once(f"a cached region does not load, so it is compiled again: {messages.reason_in(str(error))}")
        else:
            counts["cache_hits"] += 1
            return model
    if reason := refusals.recall(key):
        raise Unsupported(reason)
    return None


def _load_failure(device: Device, error: str) -> Unsupported:
    if device.is_npu and (messages.DEVICE_LOST_CODE in error or device.handle.is_closed):
        device.lose(error)
        return Unsupported(messages.LOST_MESSAGE, is_temporary=True)
    reason = f"OpenVINO cannot load its region: {messages.reason_in(error)}"
    return Unsupported(reason, is_temporary=messages.is_temporary(error))


def _transposes_equal_axes(model: Any) -> bool:
    transposes = (op for op in model.get_ops() if op.get_type_name() == "Transpose")
    return any(op.get_input_shape(0) == op.get_output_shape(0) for op in transposes)


def _serialize(model: Any, xml: Path) -> None:
    try:
        ov.serialize(model, xml, xml.with_suffix(".bin"))
    except RuntimeError as error:
        raise OSError(messages.reason_in(str(error))) from error
