"""Turns a model in f32 into one in half precision: for the NPU, or as an emulation on a device that computes in f32.

The CPU device removes conversions to f16 and back, so the emulation rounds by arithmetic.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from jax_npu.compiler.emit.openvino_import import opset, ov
from jax_npu.compiler.emit.openvino_ops import constant
from jax_npu.compiler.ir.types import HALF_MAX, HALF_NORMAL, LEAST_LAYER_EPSILON, LEAST_RMS_EPSILON

_EXACT = {"Broadcast", "Concat", "Convert", "Gather", "Reshape", "ScatterUpdate", "Select", "Slice", "Transpose"}
_EXACT |= {"GatherElements", "TopK"}
_INTEGERS = (ov.Type.i4, ov.Type.u4, ov.Type.i8, ov.Type.u8)
_WIDE_INTEGERS = (ov.Type.i16, ov.Type.u16, ov.Type.i32)
_LEAST_EPSILONS = {"MVN": LEAST_LAYER_EPSILON, "NormalizeL2": LEAST_RMS_EPSILON}
_OVERFLOWS = 65520.0  # From here up, a value rounds beyond the largest f16.


def convert_to_half(model: Any) -> None:
    """Makes every float f16, in place. In a model that has any f32, weights that are inputs cost the NPU far more."""
    for node in model.get_ordered_ops():
        kind = node.get_type_name()
        if kind == "Result" or node.get_output_element_type(0) != ov.Type.f32:
            continue
        if kind == "Parameter":
            node.set_element_type(ov.Type.f16)
        elif kind == "Constant":
            _replace(node, constant(_clamped_to_half(node), np.float16))
        elif kind == "Convert":
            x = node.input_value(0).get_node()
            is_wide = node.get_input_element_type(0) in (ov.Type.f16, ov.Type.f32)
            _replace(node, x if is_wide else opset.convert(x, ov.Type.f16))
    model.validate_nodes_and_infer_types()


def _replace(node: Any, replacement: Any, users: Any = None) -> None:
    for user in node.output(0).get_target_inputs() if users is None else users:
        user.replace_source_output(replacement.output(0))


def _clamped_to_half(node: Any) -> np.ndarray:
    return node.data.clip(-HALF_MAX, HALF_MAX).astype(np.float16)  # Intel's compiler clamps constants too.


def round_to_half(model: Any, saturate: bool) -> None:
    """Gives the model f16 ports, and rounds each value in it. Overflow gives infinity, or else the largest f16."""
    scalar = cache(constant)  # Each node adds to the time that the CPU device takes to compile, so these are shared.
    for node in model.get_ordered_ops():
        kind = node.get_type_name()
        if kind == "Result" or node.get_output_element_type(0) != ov.Type.f32:
            continue
        if kind in _EXACT and not (kind == "Convert" and node.get_input_element_type(0) in _WIDE_INTEGERS):
            continue
        if _scales_levels_exactly(node):  # Rounding it would take several buffers of the weights' size in f32.
            continue
        users = node.output(0).get_target_inputs()
        if kind in _LEAST_EPSILONS:
            node.set_attribute("eps", max(node.get_attributes()["eps"], _LEAST_EPSILONS[kind]))
        if kind == "Constant":
            rounded = constant(_clamped_to_half(node))
        elif kind == "Parameter":
            node.set_element_type(ov.Type.f16)
            rounded = opset.convert(node, ov.Type.f32)
        else:
            rounded = _rounded_to_half(node, saturate, scalar)
        _replace(node, rounded, users)
    for result in model.get_results():
        if result.get_input_element_type(0) == ov.Type.f32:
            result.input(0).replace_source_output(opset.convert(result.input_value(0), ov.Type.f16).output(0))
    model.validate_nodes_and_infer_types()


def _scales_levels_exactly(node: Any) -> bool:
    """Whether it is like `q / 256`: integers of up to 8 bits, times a power of two that leaves them normal in f16."""
    if node.get_type_name() != "Multiply":
        return False
    levels, factor = (x.get_node() for x in node.input_values())
    if levels.get_type_name() != "Convert" or factor.get_type_name() != "Constant":
        return False
    kind = levels.get_input_element_type(0)
    return kind in _INTEGERS and bool(np.isin(factor.data, 0.5 ** np.arange(15)).all())


def _rounded_to_half(x: Any, saturate: bool, scalar: Callable[[float], Any]) -> Any:
    """Rounds x to f16 by adding and then subtracting a number whose last f32 bit is worth x's last f16 bit."""
    magnitude = opset.abs(x)
    is_subnormal = opset.less(magnitude, scalar(HALF_NORMAL))
    total = opset.add(opset.select(is_subnormal, scalar(0.75), opset.multiply(x, scalar(2.0**13))), x)
    near = opset.subtract(total, opset.subtract(total, x))
    beyond = opset.clamp(x, -HALF_MAX, HALF_MAX) if saturate else opset.multiply(x, scalar(np.inf))
    return opset.select(opset.greater_equal(magnitude, scalar(_OVERFLOWS)), beyond, near)
