"""Fits the ports of large weights to OpenVINO's CPU device, so that the emulator holds no more memory than it must."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from jax_npu.compiler.emit.openvino_import import opset, ov
from jax_npu.compiler.ir.copies import Copy

_LARGE = 1 << 16  # In elements.
_HUGE = 1 << 22  # A weight this large stays in f32: one shared copy costs less than each function's buffer to widen it.
_NARROW_TYPES = {"bfloat16": ov.Type.bf16, "float16": ov.Type.f16}


def fit_weight_ports(model: Any, copies: Sequence[Copy]) -> None:
    """Gives each large port the shape [-1], since the device allocates its own buffer for a port of a known size.

    An f32 port whose weights are stored in bf16 or f16 also gets that type, which loses nothing.
    """
    for port, copy in zip(reversed(model.get_parameters()), reversed(copies), strict=False):
        if copy.size < _LARGE or port.get_element_type().bitwidth < 8:
            continue
        if copy.size >= _HUGE:
            _multiply_in_blocks(port)
        users, shape, kind = port.output(0).get_target_inputs(), list(port.shape), port.get_element_type()
        port.set_partial_shape(ov.PartialShape([-1]))
        if kind == ov.Type.f32 and copy.size < _HUGE:
            port.set_element_type(_NARROW_TYPES.get(copy.dtype, kind))
        port.validate_and_infer_types()
        weights = opset.reshape(port, shape, False)
        weights = weights if port.get_element_type() == kind else opset.convert(weights, kind)
        for user in users:
            user.replace_source_output(weights.output(0))


def _multiply_in_blocks(port: Any) -> None:
    """Splits a matmul with int8 or f16 weights by its outputs, since the device widens an op's weights all at once."""
    if not (weights := _only_user(port, "Convert")) or len(port.shape) != 2:
        return
    factors = []
    if scaled := _only_user(weights, "Multiply"):
        weights, factors = scaled, [scaled.input_value(1)]
    matmul = _only_user(weights, "MatMul")
    if not matmul or not (attributes := matmul.get_attributes())["transpose_b"]:
        return
    if matmul.input_value(1).get_node() != weights or any(math.prod(x.shape) > 1 for x in factors):
        return
    rows, columns = port.shape
    lengths = [len(block) for block in np.array_split(range(rows), min(rows, rows * columns // _HUGE))]
    narrow = opset.variadic_split(port, 0, lengths).outputs()
    blocks = (reduce(opset.multiply, factors, opset.convert(x, ov.Type.f32)) for x in narrow)
    products = [opset.matmul(matmul.input_value(0), block, attributes["transpose_a"], True) for block in blocks]
    matmul.output(0).replace(opset.concat(products, -1).output(0))


def _only_user(node: Any, kind: str) -> Any:
    """The one node that reads this one, if it is of that kind. Otherwise None."""
    users = [user.get_node() for user in node.output(0).get_target_inputs()]
    return users[0] if [user.get_type_name() for user in users] == [kind] else None
