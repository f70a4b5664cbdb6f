"""Makes an OpenVINO model compute as a half-precision device does, on a device that computes in f32.

The CPU device removes conversions to f16 and back, so the rounding is done by arithmetic.
"""

from typing import Any

import numpy as np

from jax_npu.compiler.emit.openvino_import import opset, ov
from jax_npu.compiler.ir.types import F32, HALF_MAX, HALF_NORMAL

_EXACT = {"Broadcast", "Concat", "Gather", "Reshape", "ScatterUpdate", "Select", "Slice", "Transpose"}
_OVERFLOWS = 65520.0  # From here up, a value rounds beyond the largest f16.


def round_to_half(model: Any, saturate: bool) -> None:
    """Rounds every constant, input and result of a node, in place. Overflow gives infinity unless `saturate`."""
    for node in model.get_ordered_ops():
        kind = node.get_type_name()
        if kind == "Result" or kind in _EXACT or node.get_output_element_type(0) != ov.Type.f32:
            continue
        users = node.output(0).get_target_inputs()
        if kind == "Constant":  # Intel's compiler clamps constants to f16's range.
            rounded = _constant(node.data.clip(-HALF_MAX, HALF_MAX).astype(np.float16))
        else:
            rounded = rounded_to_half(node, saturate)
        for user in users:
            user.replace_source_output(rounded.output(0))
    model.validate_nodes_and_infer_types()


def _constant(value: Any) -> Any:
    return ov.op.Constant(np.array(value, F32))


def rounded_to_half(x: Any, saturate: bool) -> Any:
    """Rounds x to f16 by adding and then subtracting a number whose last f32 bit is worth x's last f16 bit."""
    magnitude = opset.abs(x)
    is_subnormal = opset.less(magnitude, _constant(HALF_NORMAL))
    total = opset.add(opset.select(is_subnormal, _constant(0.75), opset.multiply(x, _constant(2.0**13))), x)
    near = opset.subtract(total, opset.subtract(total, x))
    beyond = opset.clamp(x, -HALF_MAX, HALF_MAX) if saturate else opset.multiply(x, _constant(np.inf))
    return opset.select(opset.greater_equal(magnitude, _constant(_OVERFLOWS)), beyond, near)
