"""Intel's own route to OpenVINO, which we measure ourselves against: PyTorch, `convert_model`, static shapes."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"  # read when OpenVINO is imported

import numpy as np
import openvino as ov


def convert(module: Any, inputs: Sequence[np.ndarray]) -> ov.Model:
    import torch  # here, so that a process that only runs a model never loads it

    example = tuple(torch.from_numpy(array) for array in inputs)
    with torch.no_grad():
        return ov.convert_model(module.eval(), example_input=example, input=[list(array.shape) for array in inputs])


def on_cpu(model: ov.Model, inputs: Sequence[np.ndarray]) -> Callable[[], list[np.ndarray]]:
    """A call that runs the model on OpenVINO's CPU device, copying neither inputs nor results."""
    # Without the precision hint, a processor that has bf16 would use it.
    config = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    request = ov.Core().compile_model(model, "CPU", config).create_infer_request()
    for index, array in enumerate(inputs):
        request.get_input_tensor(index).data[...] = array
    return lambda: list(request.infer(share_outputs=True).values())


def save_ir(model: ov.Model, path: Path) -> None:
    """Writes `path` (.xml) and its .bin for the NPU's compiler, with f16 weights as Intel's tools do by default."""
    ov.save_model(model, path, compress_to_fp16=True)
