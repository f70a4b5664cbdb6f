"""Asks Intel's compiler about a model, which needs no NPU."""

import math
import os
import re
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jax_npu import config
from jax_npu.runtime.device import worker
from jax_npu.runtime.device.scratch import scratch_folder
from jax_npu.target import PLATFORMS

_SMALLEST_LAYER = 100_000  # A matmul with fewer weights, such as a rotary embedding's, does not count as a layer.
_FEW_ROWS, _SMALL_LAYER_BYTES = 8, 3e6  # About here, Intel's estimates for two tiles and for four are equal.


def properties_for(platform: str) -> dict[str, str]:
    """The properties to compile for a platform. They choose the wheel's compiler, since the driver's needs an NPU."""
    if platform not in PLATFORMS:
        raise ValueError(f"{platform!r} is not an NPU platform: use one of {', '.join(map(repr, PLATFORMS))}")
    return {"NPU_COMPILER_TYPE": "PLUGIN", "NPU_PLATFORM": platform} | config.PROPERTIES.get()


def properties_of(model: Any, platform: str) -> dict[str, str]:
    """The properties that suit a model."""
    has_integers = any(port.element_type.get_type_name() in ("i4", "u4", "i8", "u8") for port in model.inputs)
    # Without this property, the compiler widens the integer weights that a model takes as inputs.
    properties = {"NPU_COMPILER_DYNAMIC_QUANTIZATION": "YES"} if has_integers else {}
    # Lunar Lake splits each layer over four tiles by default, which costs more than it gains if the layer is small.
    if platform == "4000" and _is_small_decode_step(model, 1 if has_integers else 2):
        properties["NPU_TILES"] = "2"
    return properties


def _is_small_decode_step(model: Any, bytes_per_weight: int) -> bool:
    """Whether the model has attention, and its dense layers have few rows and, on average, few weights.

    The largest layer is left out of the average, since it is usually the one that scores the vocabulary.
    """
    kinds = [op.get_type_name() for op in model.get_ops()]
    if "ScaledDotProductAttention" not in kinds or any("Convolution" in kind for kind in kinds):
        return False
    matmuls = (op for op in model.get_ops() if op.get_type_name() == "MatMul")
    sizes = ((math.prod(op.get_input_shape(1)), math.prod(list(op.shape)[:-1])) for op in matmuls)
    layers = sorted((weights, rows) for weights, rows in sizes if weights >= _SMALLEST_LAYER)
    if len(layers) < 2 or max(rows for _, rows in layers) > _FEW_ROWS:
        return False
    return bytes_per_weight * statistics.mean(weights for weights, _ in layers[:-1]) <= _SMALL_LAYER_BYTES


def estimate(model: Any, platform: str) -> float:
    """The compiler's estimate of one call, in microseconds. Raises CompilerError, a RuntimeError, if it gives none."""
    from jax_npu.compiler.emit.half_precision import convert_to_half
    from jax_npu.compiler.emit.openvino_import import ov

    convert_to_half(model)
    with scratch_folder() as folder:
        xml = Path(folder, "region.xml")
        ov.serialize(model, xml, xml.with_suffix(".bin"))
        return estimate_ir(xml, platform, properties_of(model, platform))


def estimate_ir(xml_path: str | os.PathLike[str], platform: str, own: Mapping[str, str] = {}) -> float:
    """Like `estimate`, for a model in OpenVINO's IR files."""
    properties = {**own} | properties_for(platform) | {"LOG_LEVEL": "LOG_INFO"}
    with scratch_folder() as folder:
        output = worker.compile_blob(Path(xml_path).resolve(strict=True), Path(folder, "region.blob"), properties)
    if not (found := re.findall(r"Estimated inference latency\W+([\d.e+]+) *us", output)):
        raise worker.CompilerError("Intel's compiler took the model, but printed no estimate")
    return float(found[-1])
