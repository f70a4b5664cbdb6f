"""The device that regions are compiled for: the NPU, or the emulator."""

import hashlib
import shutil
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from jax_npu import _plugin, config
from jax_npu.compiler.graph import Unsupported
from jax_npu.compiler.half_precision import round_to_half
from jax_npu.compiler.openvino_import import ov
from jax_npu.compiler.openvino_model import build_model
from jax_npu.compiler.region import Region
from jax_npu.compiler.types import HALF_MAX
from jax_npu.log import warn_once
from jax_npu.runtime import hardware
from jax_npu.runtime.counters import counts

# Without the precision hint, a processor that has bf16 would use it.
_CPU_PROPERTIES = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
# Beyond this a product of two inputs may overflow, and OpenVINO loses the NaN that follows.
_EMULATOR_LIMIT = 1e18


@dataclass(frozen=True)
class Device:
    name: str
    handle: _plugin.Device

    @property
    def is_half(self) -> bool:
        return self.name != "emulator"

    @property
    def limit(self) -> float:
        """Values from this magnitude up are not safe."""
        return HALF_MAX if self.is_half else _EMULATOR_LIMIT

    def compile(self, region: Region, program_name: str) -> _plugin.CompiledModel:
        with tempfile.TemporaryDirectory(prefix="jax-npu-") as folder:
            xml = Path(folder, "region.xml")
            model = build_model(region)
            ov.serialize(model, xml, xml.with_suffix(".bin"))
            _dump(xml, f"{program_name}_{region.name}")
            if self.name.startswith("emulator-fp16"):
                round_to_half(model, saturate=self.name.endswith("saturating"))
                ov.serialize(model, xml, xml.with_suffix(".bin"))
            counts["device_compiles"] += 1
            try:
                return self.handle.compile(str(xml))
            except RuntimeError as error:
                raise Unsupported(f"OpenVINO refused its region: {str(error).strip().splitlines()[-1]}") from error


def current_device() -> Device:
    return _device(config.DEVICE.get())


@cache
def _device(choice: str) -> Device:
    if choice in ("auto", "npu"):
        missing = hardware.what_is_missing()
        if not missing and "NPU" not in ov.Core().available_devices:
            missing = "OpenVINO does not see the NPU: install the Level Zero loader and Intel's NPU driver"
        if not missing:
            return Device("npu", _plugin.Device(_c_library(), "NPU", {}))
        if choice == "npu":
            raise RuntimeError(f"JAX_NPU_DEVICE=npu, but {missing}")
        warn_once(
            f"{missing}, so regions run on the emulator (OpenVINO's CPU device). JAX_NPU_DEVICE=emulator hides this."
        )
    return Device("emulator" if choice == "auto" else choice, _plugin.Device(_c_library(), "CPU", _CPU_PROPERTIES))


def _c_library() -> str:
    folder = Path(ov.__file__).parent / "libs"
    for path in (*folder.glob("libopenvino_c.so*"), *folder.glob("openvino_c.dll")):
        return str(path)
    raise RuntimeError(f"OpenVINO's C library is not in {folder}: install the `openvino` wheel from PyPI")


def _dump(xml: Path, name: str) -> None:
    if (folder := config.DUMP_DIR.get()) is None:
        return
    digest = hashlib.sha256(xml.read_bytes() + xml.with_suffix(".bin").read_bytes()).hexdigest()[:8]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for suffix in (".xml", ".bin"):
            shutil.copyfile(xml.with_suffix(suffix), folder / f"{name}_{digest}{suffix}")
    except OSError as error:
        raise RuntimeError(f"cannot write to JAX_NPU_DUMP_DIR: {error}") from error
