"""Asks Intel's compiler about a model, which needs no NPU."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jax_npu import config
from jax_npu.runtime.device import worker
from jax_npu.runtime.device.scratch import scratch_folder
from jax_npu.runtime.device.tiles import tiles_for
from jax_npu.target import PLATFORMS, Target


def properties_for(platform: str) -> dict[str, str]:
    """The properties to compile for a platform. They choose the wheel's compiler, since the driver's needs an NPU."""
    if platform not in PLATFORMS:
        raise ValueError(f"{platform!r} is not an NPU platform: use one of {', '.join(map(repr, PLATFORMS))}")
    return {"NPU_COMPILER_TYPE": "PLUGIN", "NPU_PLATFORM": platform} | config.PROPERTIES.get()


def properties_of(model: Any, target: Target) -> dict[str, str]:
    """The properties that suit a model."""
    # The ports for weights follow those for data, which may be integers too, as a uint8 image is.
    weights = model.inputs[model.get_rt_info("data_ports").astype(int) if model.has_rt_info("data_ports") else 0 :]
    has_integers = any(port.element_type.get_type_name() in ("i4", "u4", "i8", "u8") for port in weights)
    # Without this property, the compiler widens the integer weights that a model takes as inputs.
    properties = {"NPU_COMPILER_DYNAMIC_QUANTIZATION": "YES"} if has_integers else {}
    if tiles := tiles_for(model, target, bytes_per_weight=1 if has_integers else 2):
        properties["NPU_TILES"] = str(tiles)
    return properties


def estimate(model: Any, platform: str) -> float:
    """The compiler's estimate of one call, in microseconds. Raises CompilerError, a RuntimeError, if it gives none."""
    from jax_npu.compiler.emit.half_precision import convert_to_half
    from jax_npu.compiler.emit.openvino_import import ov

    convert_to_half(model)
    with scratch_folder() as folder:
        xml = Path(folder, "region.xml")
        ov.serialize(model, xml, xml.with_suffix(".bin"))
        return estimate_ir(xml, platform, properties_of(model, Target(platform)))


def estimate_ir(xml_path: str | os.PathLike[str], platform: str, own: Mapping[str, str] = {}) -> float:
    """Like `estimate`, for a model in OpenVINO's IR files."""
    properties = {**own} | properties_for(platform) | {"LOG_LEVEL": "LOG_INFO"}
    with scratch_folder() as folder:
        output = worker.compile_blob(Path(xml_path).resolve(strict=True), Path(folder, "region.blob"), properties)
    if not (found := re.findall(r"Estimated inference latency\W+([\d.e+]+) *us", output)):
        raise worker.CompilerError("Intel's compiler took the model, but printed no estimate")
    return float(found[-1])
