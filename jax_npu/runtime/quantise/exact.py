"""Runs a quantised model in f32 on the CPU, which shows what it is meant to give without the device's rounding."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_npu.compiler.emit.emulator_ports import fit_weight_ports
from jax_npu.compiler.emit.openvino_import import ov
from jax_npu.compiler.ir.copies import Copy
from jax_npu.runtime.device.opening import UNFUSED_CPU_PROPERTIES


def as_inputs(model: Any, arrays: Sequence[np.ndarray]) -> dict[str, Any]:
    """The arrays, by the names of the model's ports. An array for a port of four bits must be packed already."""
    inputs = {}
    for port, x in zip(model.inputs, arrays, strict=True):
        if port.partial_shape.is_dynamic:  # The port takes large weights, so the tensor shares their memory.
            x = np.require(x, x.dtype if x.itemsize == port.element_type.size else np.float32, ["C", "W"])
            inputs[port.any_name] = ov.Tensor(x.view(np.uint8), ov.Shape([x.size]), port.element_type)
        elif port.element_type.bitwidth == 4:
            inputs[port.any_name] = ov.Tensor(np.require(x, None, ["C", "W"]), port.shape, port.element_type)
        else:
            inputs[port.any_name] = ov.Tensor(port.element_type, port.shape).data
            inputs[port.any_name].reshape(-1)[:] = x.reshape(-1)
    return inputs


def run_in_f32(model: Any, inputs: Sequence[np.ndarray], copies: Sequence[Copy] = ()) -> list[np.ndarray]:
    fit_weight_ports(model := model.clone(), copies)
    compiled = ov.Core().compile_model(model, "CPU", UNFUSED_CPU_PROPERTIES)
    return list(compiled([*as_inputs(model, inputs).values()]).to_tuple())  # An input that is returned loses its name.
