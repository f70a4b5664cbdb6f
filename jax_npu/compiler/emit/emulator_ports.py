"""Fits the ports of large weights to OpenVINO's CPU device, so that the emulator holds no more memory than it must."""

from collections.abc import Sequence
from typing import Any

from jax_npu.compiler.emit.openvino_import import opset, ov
from jax_npu.compiler.plan.copies import Copy

_LARGE = 1 << 16  # In elements.
_HUGE = 1 << 22  # From here on, the buffer that each function needs to widen a weight costs more than one copy in f32.
_NARROW_TYPES = {"bfloat16": ov.Type.bf16, "float16": ov.Type.f16}


def fit_weight_ports(model: Any, copies: Sequence[Copy]) -> None:
    """Makes each large port flat and of any length, since the device fills a buffer for a port whose size it knows.

    A port in f32 also gets the type that its weights are stored in, which loses nothing.
    """
    for port, copy in zip(reversed(model.get_parameters()), reversed(copies), strict=False):
        if copy.integers or copy.size < _LARGE:
            continue
        users, shape, kind = port.output(0).get_target_inputs(), list(port.shape), port.get_element_type()
        port.set_partial_shape(ov.PartialShape([-1]))
        if kind == ov.Type.f32 and copy.size < _HUGE:
            port.set_element_type(_NARROW_TYPES.get(copy.dtype, kind))
        port.validate_and_infer_types()
        weights = opset.convert(opset.reshape(port, shape, False), kind)
        for user in users:
            user.replace_source_output(weights.output(0))
