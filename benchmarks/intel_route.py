"""Intel's own route to OpenVINO, which we measure ourselves against: PyTorch, `convert_model`, static shapes."""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"  # read when OpenVINO is imported

import numpy as np
import openvino as ov
from openvino import opset13
from openvino.preprocess import PrePostProcessor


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


def compressed(model: ov.Model, compress: str) -> ov.Model:
    """By NNCF, in the format that `jax_npu.freeze` calls "int8" or "int4". The head is int8 in either."""
    from jax_npu.runtime.quantise.activations import import_nncf  # here, so that a native run never loads JAX

    nncf = import_nncf()
    smaller_groups = nncf.AdvancedCompressionParameters(group_size_fallback_mode=nncf.GroupSizeFallbackMode.ADJUST)
    settings = {
        "int8": {"mode": nncf.CompressWeightsMode.INT8_SYM},
        "int4": {
            "mode": nncf.CompressWeightsMode.INT4_SYM,
            "group_size": 128,
            "backup_mode": nncf.BackupMode.INT8_SYM,
            "advanced_parameters": smaller_groups,
        },
    }
    with redirect_stdout(sys.stderr):  # NNCF prints its progress.
        return nncf.compress_weights(model, **settings[compress])


def save_for_estimates(model: ov.Model, path: Path) -> None:
    """Writes `path` (.xml) and its .bin for the NPU's compiler, with f16 weights as Intel's tools do by default.

    The model gets the inputs and outputs that a region of jax-npu has. An estimate covers no host work, so our host's
    look-ups and conversions would otherwise count as a gain.
    """
    ov.save_model(_with_half_ports(_with_embeddings_as_inputs(model)), path, compress_to_fp16=True)


def _with_embeddings_as_inputs(model: ov.Model) -> ov.Model:
    """A copy that takes the rows of each embedding table as an input.

    Intel's estimate may charge a look-up for its whole table, although only the rows move.
    """
    model = model.clone()
    data = set(model.get_parameters())  # The ops that depend on the values of the inputs.
    for op in model.get_ordered_ops():
        from_data = [value.get_node() in data for value in op.input_values()]
        if op.get_type_name() == "Gather" and from_data[:2] == [False, True]:
            model.add_parameters([rows := opset13.parameter(op.shape, op.get_element_type())])
            op.output(0).replace(rows.output(0))
            data.add(rows)
        elif any(from_data) and op.get_type_name() != "ShapeOf":
            data.add(op)
    read = {value.get_node() for op in model.get_ops() for value in op.input_values()}
    for ids in set(model.get_parameters()) - read:
        model.remove_parameter(ids)
    return model


def _with_half_ports(model: ov.Model) -> ov.Model:
    """A copy whose inputs and outputs are f16, so that the NPU moves half the bytes."""
    steps = PrePostProcessor(model.clone())
    for ports, step in ((model.inputs, steps.input), (model.outputs, steps.output)):
        for index, port in enumerate(ports):
            if port.element_type == ov.Type.f32:
                step(index).tensor().set_element_type(ov.Type.f16)
    return steps.build()
