"""Turns an OpenVINO model into one that is loaded on the device: by Intel's compiler, unless the cache has its blob."""

import json
from pathlib import Path
from typing import Any

from jax_npu import _plugin
from jax_npu.compiler.dumps import dump
from jax_npu.compiler.emit.emulator_ports import fit_weight_ports
from jax_npu.compiler.emit.half_precision import convert_to_half, round_to_half
from jax_npu.compiler.emit.openvino_import import ov
from jax_npu.compiler.emit.openvino_model import build_model, renumber
from jax_npu.compiler.ir.copies import Copy, copies_of
from jax_npu.compiler.ir.graph import Unsupported
from jax_npu.compiler.ir.printer import printed
from jax_npu.compiler.plan.region import Region
from jax_npu.compiler.tuning import properties_of
from jax_npu.profiler.counters import counts
from jax_npu.profiler.progress import progress
from jax_npu.runtime.bundle import Blob
from jax_npu.runtime.device import loading, messages, refusals, worker
from jax_npu.runtime.device.opening import Device
from jax_npu.runtime.device.worker import Outlook
from jax_npu.runtime.storage import cache

_SHARE_OF_THE_CACHE = 1 / 100  # A larger part is not cached, so that a search's parts do not push out regions.


class Refused(Unsupported):
    """Intel's compiler failed on a model, and would do so again. `key` is the model's in the cache, if that is on."""

    def __init__(self, reason: str, key: str) -> None:
        super().__init__(reason)
        self.key = key


def compile_model(
    device: Device, model: Any, region: Region, copies: list[Copy], function: str
) -> tuple[_plugin.CompiledModel, Blob]:
    """Loads a region's OpenVINO model, which it may change. Raises Unsupported if that cannot run on the device."""
    options, properties = device.options, _properties(device, region, copies)
    with loading.scratch_on(device) as folder:
        xml = own_xml = folder / "region.xml"
        if device.needs_compiler or options.dump_dir:
            convert_to_half(half := model if device.is_npu else model.clone())
            _serialize(half, xml)
        if options.dump_dir:
            settings = json.dumps({"platform": region.target.platform, "properties": properties}, indent=2)
            texts = {".json": [settings], ".txt": printed(region.outputs), ".passes.txt": region.history}
            dump(
                options.dump_dir,
                f"{function}_{region.name}",
                dict(zip((".xml", ".bin"), _read(xml), strict=True)) | texts,
            )
        if not device.is_npu:
            if device.emulates_half:
                round_to_half(model, saturate=device.saturates)
            fit_weight_ports(model, copies)
            _serialize(model, own_xml := xml.with_stem("emulated"))

        key = _key_of(device, properties, own_xml)
        blob = Blob(key, device.emulates_half or model.is_dynamic() or _transposes_equal_axes(model))
        if key and (loaded := loading.from_cache(device, blob, folder)):
            counts["cache_hits"] += 1
            return loaded, blob
        if key and (reason := refusals.recall(key, options)):
            raise Refused(reason, key)

        counts["device_compiles"] += 1
        if device.needs_compiler:
            with progress(f"compiling {region.name} of {function} for the NPU"):
                _compile(device, xml, properties, options.compile_seconds, key)
        # An emulator's blob is the model's own files: a model that the CPU device exported can give other values.
        content = xml.with_suffix(".blob").read_bytes() if device.is_npu else b"\0".join(_read(own_xml))
        loaded = loading.load(device, content, blob.is_unfused, folder)
    if key:
        cache.write(key, content)
    return loaded, blob


def compiles(device: Device, part: Region, seconds: float) -> bool:
    """Whether Intel's compiler takes a part of a region in time. Raises Unsupported if it cannot tell now."""
    counts["device_compiles"] += 1
    with loading.scratch_on(device) as folder:
        try:
            _compile(device, *_write_part(device, part, folder), seconds)
        except Refused:
            return False
    return True


def compile_part(device: Device, part: Region, seconds: float) -> _plugin.CompiledModel:
    """Loads a part of a region on the NPU, for `loading.run_once`. Raises Unsupported if that fails or is late."""
    with loading.scratch_on(device) as folder:
        xml, properties = _write_part(device, part, folder)
        if not (content := (key := _key_of(device, properties, xml)) and cache.read(key)):
            counts["device_compiles"] += 1
            _compile(device, xml, properties, seconds)
            if len(content := xml.with_suffix(".blob").read_bytes()) < _SHARE_OF_THE_CACHE * cache.capacity():
                cache.write(key, content)
        return loading.load(device, content, False, folder)


def files_of(device: Device, model: Any) -> tuple[bytes, bytes]:
    """A model's XML and its weights."""
    with loading.scratch_on(device) as folder:
        _serialize(model, xml := folder / "model.xml")
        return _read(xml)


def _compile(device: Device, xml: Path, properties: dict[str, str], seconds: float, key: str = "") -> None:
    """Writes the model's blob beside it. With a key, a failure that will repeat is remembered."""
    try:
        worker.compile_blob(xml, xml.with_suffix(".blob"), properties, device.is_npu, seconds, device.options)
    except worker.CompilerError as error:
        if isinstance(error, worker.DeviceLost) and device.is_npu:
            device.lose(str(error))
        if not error.lasts:
            raise Unsupported(str(error), is_temporary=True) from error
        if key:
            refusals.remember(key, str(error), error.outlook == Outlook.CERTAIN, device.options)
        raise Refused(str(error), key) from error


def _write_part(device: Device, part: Region, folder: Path) -> tuple[Path, dict[str, str]]:
    """Returns the model's file, and the properties to compile it with."""
    convert_to_half(model := build_model(part))
    _serialize(model, xml := folder / "part.xml")
    return xml, _properties(device, part, [copy for node in part.residents for copy in copies_of(node)])


def _properties(device: Device, region: Region, copies: list[Copy]) -> dict[str, str]:
    """Those that suit the region, if this driver's compiler has them, and then the device's."""
    wanted = properties_of(region, copies, device.options.properties)
    known = device.handle.get("SUPPORTED_PROPERTIES").split() if wanted and device.is_npu else wanted
    return {name: value for name, value in wanted.items() if name in known} | device.compiler_properties


def _key_of(device: Device, properties: dict[str, str], xml: Path) -> str:
    """The blob's key, or an empty one if the cache is off."""
    parts = device.compatibility, repr(sorted(properties.items())), xml, xml.with_suffix(".bin")
    return cache.key_of(*parts) if cache.capacity() else ""


def _read(xml: Path) -> tuple[bytes, bytes]:
    return xml.read_bytes(), xml.with_suffix(".bin").read_bytes()


def _transposes_equal_axes(model: Any) -> bool:
    transposes = (op for op in model.get_ops() if op.get_type_name() == "Transpose")
    return any(op.get_input_shape(0) == op.get_output_shape(0) for op in transposes)


def _serialize(model: Any, xml: Path) -> None:
    renumber(model)
    try:
        ov.serialize(model, xml, xml.with_suffix(".bin"))
    except RuntimeError as error:
        raise OSError(messages.reason_in(str(error))) from error
