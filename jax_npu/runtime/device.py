"""The device that regions are compiled for: the NPU, or the emulator."""

import functools
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from jax_npu import _plugin, config
from jax_npu.compiler.graph import Unsupported
from jax_npu.compiler.half_precision import round_to_half
from jax_npu.compiler.openvino_import import ov
from jax_npu.compiler.openvino_model import renumber
from jax_npu.compiler.types import HALF_MAX
from jax_npu.log import warn_once
from jax_npu.runtime import cache, hardware, refusals, worker
from jax_npu.runtime.counters import counts
from jax_npu.runtime.forms import Form
from jax_npu.runtime.intel_compiler import properties_for
from jax_npu.runtime.progress import progress

CPU_PROPERTIES = {
    "PERFORMANCE_HINT": "LATENCY",
    "INFERENCE_PRECISION_HINT": "f32",  # Or a processor that has bf16 would use it.
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",  # Or it rounds the activations beside int8 weights, unlike the NPU.
    "LP_TRANSFORMS_MODE": "NO",  # Its int8 kernels saturate on processors without VNNI.
}
# Its fused attention gives wrong results beside a transpose of equal axes, as with 8 heads and 8 tokens. The same
# switch turns off other fusions, which are worth 4%, so only models with such a transpose get it. So do the
# fp16 emulators, whose many small ops take twice as long to compile with fusions.
UNFUSED_CPU_PROPERTIES = CPU_PROPERTIES | {"SNIPPETS_MODE": "DISABLE"}
# Beyond this a product of two inputs may overflow, and OpenVINO loses the NaN that follows.
_EMULATOR_LIMIT = 1e18
_EMULATED_PLATFORM = "4000"
_NPU_COMPILER_PROPERTIES = {"NPU_BYPASS_UMD_CACHING": "YES"}  # Or the driver keeps a second copy of each blob.
_IDENTITY = ("FULL_DEVICE_NAME", "DEVICE_ARCHITECTURE", "OPTIMIZATION_CAPABILITIES")
_NPU_IDENTITY = (*_IDENTITY, "NPU_DRIVER_VERSION", "NPU_COMPILER_VERSION")
_BLOB_FORMAT = 2  # Part of the cache's key, so that a blob in an older form is never found.

Load = Callable[[bytes], _plugin.CompiledModel]


@dataclass(frozen=True)
class Device:
    name: str
    handle: _plugin.Device
    identity: str  # The hardware, driver and properties that a compiled model depends on.

    @property
    def is_npu(self) -> bool:
        return self.name == "npu"

    @property
    def emulates_half(self) -> bool:
        return self.name.startswith("emulator-fp16")

    @property
    def emulates_saturation(self) -> bool:
        return self.name.endswith("saturating")

    @property
    def is_half(self) -> bool:
        return self.is_npu or self.emulates_half

    @property
    def limit(self) -> float:
        """Values from this magnitude up are not safe."""
        return HALF_MAX if self.is_half else _EMULATOR_LIMIT

    def compile(self, form: Form, program_name: str) -> _plugin.CompiledModel:
        """Raises Unsupported if the region cannot run here."""
        with tempfile.TemporaryDirectory(prefix="jax-npu-", ignore_cleanup_errors=True) as folder:
            xml = Path(folder, "region.xml")
            own_xml, load = self._write(form, xml)
            _dump(xml, f"{program_name}_{form.region.name}")
            key = self._key(xml.parent) if cache.capacity() else None
            if key and (model := _cached(key, load)):
                return model
            counts["device_compiles"] += 1
            blob_file = xml.with_suffix(".blob")
            try:
                if self.is_npu or config.COMPILER.get():
                    properties = _NPU_COMPILER_PROPERTIES if self.is_npu else properties_for(_EMULATED_PLATFORM)
                    with progress(f"compiling {form.region.name} of {program_name} for the NPU"):
                        worker.compile_blob(xml, blob_file, properties)
            except worker.CompilerError as error:
                if key:
                    refusals.remember(key, error)
                raise Unsupported(str(error), is_temporary=not error.lasts) from error
            blob = blob_file.read_bytes() if self.is_npu else _emulator_blob(own_xml)
        try:
            model = load(blob)
        except RuntimeError as error:
            raise Unsupported(f"OpenVINO refused its region: {worker.last_line(str(error))}") from error
        if key:
            cache.write(key, blob)
        return model

    def _write(self, form: Form, xml: Path) -> tuple[Path, Load]:
        """Writes the model that the NPU gets. Returns the file of the one that this device runs, and its loader."""
        model = form.model()
        _serialize(model, xml)
        if self.is_npu:
            return xml, self.handle.load
        if self.emulates_half:
            round_to_half(model, saturate=self.emulates_saturation)
            renumber(model)
            _serialize(model, xml := xml.with_stem("rounded"))
        return xml, (_unfused_cpu() if self.emulates_half or _transposes_equal_axes(model) else self.handle).compile

    def _key(self, models: Path) -> str:
        versions = ov.get_version(), metadata.version("jax-npu")
        setting = (_BLOB_FORMAT, self.name, self.identity, *versions, config.COMPILER.get())
        return cache.key_of(repr(setting), *sorted(models.iterdir()))


def _emulator_blob(xml: Path) -> bytes:
    """The model itself, compiled at each load. What OpenVINO's CPU device exports can give other values on import."""
    return b"\0".join([xml.read_bytes(), xml.with_suffix(".bin").read_bytes()])


def _cached(key: str, load: Load) -> _plugin.CompiledModel | None:
    if blob := cache.read(key):
        try:
            model = load(blob)
        except RuntimeError as error:
            warn_once(f"a cached region does not load, so it is compiled again: {worker.last_line(str(error))}")
        else:
            counts["cache_hits"] += 1
            return model
    if reason := refusals.recall(key):
        raise Unsupported(reason)
    return None


def current_device() -> Device:
    return _device(config.DEVICE.get())


@functools.cache
def _device(choice: str) -> Device:
    if choice in ("auto", "npu"):
        missing = hardware.what_is_missing()
        if not missing and "NPU" not in ov.Core().available_devices:
            missing = "OpenVINO does not see the NPU that `device_kind` names (its driver may be too old)"
        if not missing:
            return _open("npu", "NPU", {})
        if choice == "npu":
            raise RuntimeError(f"JAX_NPU_DEVICE=npu, but {missing}")
        warn_once(
            f"{missing}, so regions run on the emulator (OpenVINO's CPU device). JAX_NPU_DEVICE=emulator hides this."
        )
    return _open("emulator" if choice == "auto" else choice, "CPU", CPU_PROPERTIES)


def _open(name: str, target: str, properties: dict[str, str]) -> Device:
    core, identity = ov.Core(), dict(properties)
    for fact in _NPU_IDENTITY if target == "NPU" else _IDENTITY:
        with suppress(RuntimeError):  # Not every driver reports them all.
            identity[fact] = str(core.get_property(target, fact))
    return Device(name, _plugin.Device(_c_library(), target, properties), repr(identity))


@functools.cache
def _unfused_cpu() -> _plugin.Device:
    return _plugin.Device(_c_library(), "CPU", UNFUSED_CPU_PROPERTIES)


def _transposes_equal_axes(model: Any) -> bool:
    transposes = (op for op in model.get_ops() if op.get_type_name() == "Transpose")
    return any(op.get_input_shape(0) == op.get_output_shape(0) for op in transposes)


def _c_library() -> str:
    folder = Path(ov.__file__).parent / "libs"
    for path in (*folder.glob("libopenvino_c.so*"), *folder.glob("openvino_c.dll")):
        return str(path)
    raise RuntimeError(f"OpenVINO's C library is not in {folder}: install the `openvino` wheel from PyPI")


def _serialize(model: Any, xml: Path) -> None:
    try:
        ov.serialize(model, xml, xml.with_suffix(".bin"))
    except RuntimeError as error:
        cause = worker.last_line(str(error))
        raise Unsupported(
            f"its region cannot be written to {tempfile.gettempdir()}: {cause}", is_temporary=True
        ) from error


def _dump(xml: Path, name: str) -> None:
    if (folder := config.DUMP_DIR.get()) is None:
        return
    digest = cache.key_of(xml, xml.with_suffix(".bin"))[:8]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for suffix in (".xml", ".bin"):
            shutil.copyfile(xml.with_suffix(suffix), folder / f"{name}_{digest}{suffix}")
    except OSError as error:
        raise RuntimeError(f"cannot write to JAX_NPU_DUMP_DIR: {error}") from error
