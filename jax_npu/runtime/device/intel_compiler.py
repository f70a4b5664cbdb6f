"""Asks Intel's compiler about a model, which needs no NPU."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jax_npu.config import Options
from jax_npu.runtime.device import worker
from jax_npu.runtime.storage.scratch import scratch_folder


def estimate(model: Any, platform: str, own: Mapping[str, str]) -> float:
    """The compiler's estimate of one call, in microseconds. Raises CompilerError, a RuntimeError, if it gives none.

    `own` has the properties that suit the model.
    """
    from jax_npu.compiler.emit.half_precision import convert_to_half
    from jax_npu.compiler.emit.openvino_import import ov

    convert_to_half(model)
    with scratch_folder() as folder:
        xml = Path(folder, "region.xml")
        ov.serialize(model, xml, xml.with_suffix(".bin"))
        return estimate_ir(xml, platform, own)


def estimate_ir(xml_path: str | os.PathLike[str], platform: str, own: Mapping[str, str] = {}) -> float:
    """Like `estimate`, for a model in OpenVINO's IR files."""
    options = Options()
    properties = {**own} | worker.offline_properties(platform, options) | {"LOG_LEVEL": "LOG_INFO"}
    with scratch_folder() as folder:
        output = worker.compile_blob(
            Path(xml_path).resolve(strict=True), Path(folder, "region.blob"), properties, options=options
        )
    if not (found := re.findall(r"Estimated inference latency\W+([\d.e+]+) *us", output)):
        raise worker.CompilerError("Intel's compiler took the model, but printed no estimate")
    return float(found[-1])
