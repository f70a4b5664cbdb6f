"""Makes an OpenVINO model compute as a half-precision device does, on a device that computes in f32.

The CPU device removes conversions to f16 and back, so the rounding is done by arithmetic.
"""

from typing import Any

import numpy as np

from jax_npu.compiler.openvino_import import opset, ov
from jax_npu.compiler.types import F32, HALF_MAX

_EXACT = {"Broadcast", "Concat", "Gather", "Reshape", "ScatterUpdate", "Select", "Slice", "Transpose"}
_EXPONENTS = np.arange(-14, 17)  # Below the first, the spacing of f16 numbers shrinks no further.


def round_to_half(model: Any, saturate: bool) -> None:
    """Rounds every constant, input and result of a node, in place. Overflow gives infinity, or else the largest f16."""
    for node in model.get_ordered_ops():
        kind = node.get_type_name()
        if kind == "Result" or kind in _EXACT or node.get_output_element_type(0) != ov.Type.f32:
            continue
        users = node.output(0).get_target_inputs()
        if kind == "Constant":  # Intel's compiler clamps these.
            rounded = _constant(node.data.clip(-HALF_MAX, HALF_MAX).astype(np.float16))
        else:
            rounded = _rounded(node, saturate)
        for user in users:
            user.replace_source_output(rounded.output(0))
    model.validate_nodes_and_infer_types()


def _constant(value: Any) -> Any:
    return ov.op.Constant(np.array(value, F32))


def _rounded(x: Any, saturate: bool) -> Any:
    magnitude = opset.clamp(opset.abs(x), 2.0 ** _EXPONENTS[0], 2.0 ** _EXPONENTS[-1])
    # An inexact logarithm matters only next to a power of two, where both spacings give the same result.
    exponent = opset.multiply(opset.log(magnitude), _constant(1 / np.log(2)))
    row = opset.convert(opset.floor(opset.add(exponent, _constant(1 - _EXPONENTS[0]))), ov.Type.i32)
    spacings = np.exp2(np.concatenate([_EXPONENTS[:1], _EXPONENTS]) - 10.0)
    spacing = opset.gather(_constant(spacings), row, ov.op.Constant(np.array(0)))
    near = opset.multiply(opset.round(opset.divide(x, spacing), "half_to_even"), spacing)
    beyond = opset.multiply(opset.sign(x), _constant(HALF_MAX if saturate else np.inf))
    return opset.select(opset.greater(opset.abs(near), _constant(HALF_MAX)), beyond, near)
