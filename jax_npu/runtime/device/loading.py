"""Turns a region into a model that is loaded on the device: from the cache, or else through the compiler."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

from jax_npu import _plugin, config
from jax_npu.compiler.emit.emulator_ports import fit_weight_ports
from jax_npu.compiler.emit.half_precision import convert_to_half, round_to_half
from jax_npu.compiler.emit.openvino_import import ov
from jax_npu.compiler.emit.openvino_model import renumber
from jax_npu.compiler.ir.copies import Copy
from jax_npu.compiler.ir.graph import Unsupported
from jax_npu.compiler.plan.region import Region
from jax_npu.log import warn_once
from jax_npu.profiler.counters import counts
from jax_npu.profiler.progress import progress
from jax_npu.runtime.device import cache, messages, refusals, worker
from jax_npu.runtime.device.dumps import dump
from jax_npu.runtime.device.intel_compiler import properties_for, properties_of
from jax_npu.runtime.device.opening import Device, unfused_cpu
from jax_npu.runtime.device.scratch import scratch_folder

_BLOB_FORMAT = 3  # Part of the cache's key, so that a blob in an older format is never found.
_SHARE_OF_THE_CACHE = 1 / 100  # A larger part is not cached, so that a search's parts do not push out regions.

Load = Callable[[bytes], _plugin.CompiledModel]
Loaded = tuple[_plugin.CompiledModel, cache.Blob]


class Refused(Unsupported):
    """Intel's compiler failed on a model, and would do so again. `key` is the model's in the cache, if that is on."""

    def __init__(self, reason: str, key: str) -> None:
        super().__init__(reason)
        self.key = key


def load_model(device: Device, model: Any, copies: list[Copy], region: Region, program_name: str) -> Loaded:
    """Loads a region's OpenVINO model, which it may change. Raises Unsupported if that cannot run on the device."""
    with _scratch_on(device) as folder:
        return _load(device, model, copies, region, program_name, folder / "region.xml")


def load_blob(device: Device, blob: cache.Blob) -> _plugin.CompiledModel | None:
    """Loads what `load_model` left in the cache. None if it is gone, or does not load now."""
    with suppress(Unsupported), _scratch_on(device) as folder:
        return _cached(device, blob.key, _loader(device, folder, blob.is_unfused))
    return None


def compiles(device: Device, model: Any, seconds: float) -> bool:
    """Whether Intel's compiler takes a model, which it changes, in time. Raises Unsupported if it cannot tell now."""
    with _scratch_on(device) as folder:
        return _compile_part(device, *_write_part(device, model, folder), seconds) is not None


def load_part(device: Device, model: Any, seconds: float) -> _plugin.CompiledModel:
    """Loads a model, which it changes, on the NPU for `run_part`. Raises Unsupported if that fails or is late."""
    with _scratch_on(device) as folder:
        xml, properties = _write_part(device, model, folder)
        key = cache.key_of("part", setting_of(device), xml, xml.with_suffix(".bin")) if cache.capacity() else ""
        if not (blob := key and cache.read(key)):
            if not (blob_file := _compile_part(device, xml, properties, seconds)):
                raise Unsupported("Intel's compiler failed on a part of its region")
            if len(blob := blob_file.read_bytes()) < _SHARE_OF_THE_CACHE * cache.capacity():
                cache.write(key, blob)
        try:
            return _import(device, folder, blob)
        except RuntimeError as error:
            raise _load_failure(device, str(error)) from error


def run_part(device: Device, model: _plugin.CompiledModel, inputs: list[bytes]) -> list[bytes]:
    """Takes and gives the bytes of each port. Raises Unsupported if the device fails."""
    try:
        return model.run(inputs)
    except RuntimeError as error:
        if messages.spoils_the_context(str(error)):
            device.lose(str(error))
        raise Unsupported(messages.reason_in(str(error)), is_temporary=True) from error


def _write_part(device: Device, model: Any, folder: Path) -> tuple[Path, dict[str, str]]:
    """Returns the model's file, and the properties to compile it with."""
    properties = _model_properties(device, model) | _compiler_properties(device)
    convert_to_half(model)
    _serialize(model, xml := folder / "part.xml")
    return xml, properties


def _compile_part(device: Device, xml: Path, properties: dict[str, str], seconds: float) -> Path | None:
    """Returns the blob's file, or None if the compiler fails on the model and would do so again."""
    counts["device_compiles"] += 1
    try:
        worker.compile_blob(xml, blob := xml.with_suffix(".blob"), properties, device.is_npu, seconds)
    except worker.CompilerError as error:
        if error.lasts:
            return None
        raise _temporary_failure(device, error) from error
    return blob


def setting_of(device: Device) -> str:
    """All that a blob depends on, apart from its model."""
    versions = ov.get_version(), metadata.version("jax-npu")
    properties = sorted(_compiler_properties(device).items())
    return repr((_BLOB_FORMAT, device.name, device.facts, properties, *versions, config.COMPILER.get()))


@contextmanager
def _scratch_on(device: Device) -> Iterator[Path]:
    if device.handle.is_closed:
        raise Unsupported(messages.LOST_MESSAGE, is_temporary=True)
    try:
        with scratch_folder() as folder:
            yield folder
    except OSError as error:
        reason = f"its region cannot be written to {tempfile.gettempdir()}: {error.strerror or error}"
        raise Unsupported(reason, is_temporary=True) from error


def _load(device: Device, model: Any, copies: list[Copy], region: Region, program_name: str, xml: Path) -> Loaded:
    needs_compiler = device.is_npu or config.COMPILER.get()
    properties = _model_properties(device, model) | _compiler_properties(device)
    if needs_compiler or config.DUMP_DIR.get():
        convert_to_half(half := model if device.is_npu else model.clone())
        _serialize(half, xml)
        dump(xml, program_name, region, properties)
    own_xml = xml if device.is_npu else xml.with_stem("emulated")
    if not device.is_npu:
        if device.emulates_half:
            round_to_half(model, saturate=device.saturates)
        fit_weight_ports(model, copies)
        _serialize(model, own_xml)

    key = cache.key_of(setting_of(device), own_xml, own_xml.with_suffix(".bin")) if cache.capacity() else ""
    name = cache.Blob(key, device.emulates_half or model.is_dynamic() or _transposes_equal_axes(model))
    load = _loader(device, xml.parent, name.is_unfused)
    if key and (loaded := _cached(device, key, load)):
        counts["cache_hits"] += 1
        return loaded, name

    counts["device_compiles"] += 1
    blob_file = xml.with_suffix(".blob")
    try:
        if needs_compiler:
            with progress(f"compiling {region.name} of {program_name} for the NPU"):
                worker.compile_blob(xml, blob_file, properties, through_driver=device.is_npu)
    except worker.CompilerError as error:
        if key:
            refusals.remember(key, error)
        raise (Refused(str(error), key) if error.lasts else _temporary_failure(device, error)) from error
    blob = blob_file.read_bytes() if device.is_npu else _emulator_blob(own_xml)
    try:
        loaded = load(blob)
    except RuntimeError as error:
        raise _load_failure(device, str(error)) from error
    if key:
        cache.write(key, blob)
    return loaded, name


def _model_properties(device: Device, model: Any) -> dict[str, str]:
    """Those that the model asks for, and that this driver's compiler has."""
    wanted = properties_of(model, device.target)
    known = device.handle.get("SUPPORTED_PROPERTIES").split() if wanted and device.is_npu else wanted
    return {name: value for name, value in wanted.items() if name in known}


def _compiler_properties(device: Device) -> dict[str, str]:
    if not device.is_npu:
        return properties_for(device.target.platform)
    # The driver must keep no second copy of the blob, and the worker need not load it on the device.
    properties = {"NPU_BYPASS_UMD_CACHING": "YES", "NPU_DEFER_WEIGHTS_LOAD": "YES"}
    if config.COMPILER.get() and (platform := device.facts.get("DEVICE_ARCHITECTURE")):
        properties["NPU_PLATFORM"] = platform  # That worker may see no device, as under Wine.
    return properties | config.PROPERTIES.get()


def _loader(device: Device, folder: Path, is_unfused: bool) -> Load:
    return (
        partial(_import, device, folder) if device.is_npu else (unfused_cpu() if is_unfused else device.handle).compile
    )


def _import(device: Device, folder: Path, blob: bytes) -> _plugin.CompiledModel:
    """Writes the blob to a file and maps it, so that its memory can be freed once the driver has copied it."""
    descriptor, path = tempfile.mkstemp(".loaded", dir=folder)
    with open(descriptor, "wb") as file:
        file.write(blob)
    return device.handle.load(path)


def _emulator_blob(xml: Path) -> bytes:
    """The model's own files, which each load compiles: a model that the CPU device exported can give other values."""
    return b"\0".join([xml.read_bytes(), xml.with_suffix(".bin").read_bytes()])


def _cached(device: Device, key: str, load: Load) -> _plugin.CompiledModel | None:
    if blob := cache.read(key):
        try:
            model = load(blob)
        except RuntimeError as error:
            if messages.is_temporary(str(error)) or device.handle.is_closed:
                raise _load_failure(device, str(error)) from error
            warn_once(f"a cached region does not load, so it is compiled again: {messages.reason_in(str(error))}")
        else:
            return model
    if reason := refusals.recall(key):
        raise Refused(reason, key)
    return None


def _temporary_failure(device: Device, error: worker.CompilerError) -> Unsupported:
    if isinstance(error, worker.DeviceLost) and device.is_npu:
        device.lose(str(error))
    return Unsupported(str(error), is_temporary=True)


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
    renumber(model)
    try:
        ov.serialize(model, xml, xml.with_suffix(".bin"))
    except RuntimeError as error:
        raise OSError(messages.reason_in(str(error))) from error
