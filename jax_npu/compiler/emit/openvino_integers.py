"""Writes integer weights in the form that the NPU keeps compressed: Constant, Convert, [Subtract], Multiply."""

from typing import Any

import numpy as np

from jax_npu.compiler.emit.openvino_import import opset, ov
from jax_npu.compiler.ir.integers import Integers
from jax_npu.compiler.ir.types import F32, packed, with_repeats_shared, without_repeats

INTEGER_TYPES = {"int4": ov.Type.i4, "uint4": ov.Type.u4, "int8": ov.Type.i8, "uint8": ov.Type.u8}


def dequantised(weights: Integers) -> Any:
    shape = weights.values.shape
    if len(shape) == 2 and 1 < (group := _group_size(weights)) < shape[1]:
        weights = weights.rearranged(lambda part: part.reshape(shape[0], -1, group))
    zero, scale = (without_repeats(with_repeats_shared(part)) for part in (weights.zero, weights.scale))

    value = _converted(weights.values)
    if zero.any():
        narrow = zero.astype(weights.values.dtype)
        value = opset.subtract(value, _converted(narrow) if np.array_equal(narrow.astype(F32), zero) else _floats(zero))
    value = opset.multiply(value, _floats(scale))
    return value if weights.values.shape == shape else opset.reshape(value, np.array(shape), False)


def scale_products(model: Any) -> None:
    """Turns `x @ (q * s)` into `(x @ (q / 256)) * (256 * s)` where the integers q and their scales s are both inputs.

    Intel's compiler also applies such scales after the product, but holds `x @ (q * 7 / 127)` in f16. That is 14 times
    as large, and overflows in flan-t5-base. With the order written out, the fp16 emulators round as the device does.
    """
    for matmul in model.get_ordered_ops():
        if matmul.get_type_name() != "MatMul" or not matmul.get_attributes()["transpose_b"]:
            continue
        weights = matmul.input_value(1).get_node()
        if weights.get_type_name() != "Multiply" or len(weights.shape) != 2:
            continue
        factors = [x.get_node() for x in weights.input_values()]
        for integers, scales in (factors, factors[::-1]):
            is_by_row = list(scales.shape) in ([weights.shape[0], 1], [1, 1]) and scales.get_type_name() != "Constant"
            if is_by_row and (bits := _bits_of(integers)):
                users = matmul.output(0).get_target_inputs()
                matmul.input(1).replace_source_output(opset.multiply(integers, _floats(np.array(0.5**bits))).output(0))
                row = opset.reshape(scales, [*[1] * (len(matmul.shape) - 1), -1], False)
                scaled = opset.multiply(matmul, opset.multiply(row, _floats(np.array(2.0**bits))))
                for user in users:
                    user.replace_source_output(scaled.output(0))


def _bits_of(value: Any) -> int:
    """The width of the integers that the value converts to floats, or 0 if it is no such conversion."""
    is_converted = value.get_type_name() == "Convert" and value.get_input_element_type(0) in INTEGER_TYPES.values()
    return value.get_input_element_type(0).bitwidth if is_converted else 0


def _group_size(weights: Integers) -> int:
    """The length of the runs along a row that share their scale and zero point."""
    changes = [np.flatnonzero((part[:, 1:] != part[:, :-1]).any(0)) + 1 for part in (weights.zero, weights.scale)]
    return int(np.gcd.reduce(np.concatenate([*changes, weights.values.shape[1:]])))


def _floats(values: np.ndarray) -> Any:
    return ov.op.Constant(np.array(values, F32, order="C"))


def _converted(values: np.ndarray) -> Any:
    tensor = ov.Tensor(INTEGER_TYPES[values.dtype.name], ov.Shape(values.shape))
    tensor.data.view(np.uint8).reshape(-1)[:] = (
        packed(values) if tensor.element_type.bitwidth == 4 else values.view(np.uint8).ravel()
    )
    return opset.convert(ov.op.Constant(tensor), ov.Type.f32)
