"""Gives an exported model the ports that an application expects: named, and in the program's own types and shapes."""

import math
from collections.abc import Sequence
from typing import Any

from jax_npu.compiler.emit.openvino_import import opset, ov
from jax_npu.compiler.emit.openvino_ops import Value, as_type
from jax_npu.compiler.hlo.program import Op
from jax_npu.compiler.ir.types import BF16, Shape

_HIGHEST_RANK = 5  # Intel's compiler refuses a port with more axes.


def with_ports(model: Any, inputs: Sequence[tuple[str, Op]], outputs: Sequence[tuple[str, Op]], name: str) -> Any:
    """A model with these ports, made of the nodes of a region's model. Its further outputs are dropped."""
    for port in (*model.inputs, *model.outputs):
        port.get_tensor().set_names(set())
    parameters = []
    for old, (label, op) in zip(model.get_parameters(), inputs, strict=True):
        parameters.append(_named(opset.parameter(list(_shape_of(op)), _type_of(op)), label))
        old.output(0).replace(as_type(parameters[-1], list(old.shape), old.get_element_type()).output(0))
        _named(parameters[-1], label)
    results = []
    for old, (label, op) in zip(model.get_results(), outputs, strict=False):
        # Two ports must not share a tensor, since they would share its names. So each gets a conversion of its own.
        value = as_type(x := old.input_value(0).get_node(), _shape_of(op), x.get_output_element_type(0))
        results.append(opset.result(_named(opset.convert(value, _type_of(op)), label), name=f"{label}/result"))
    return ov.Model(results, parameters, name)


def is_refused(port: Any) -> bool:
    """Intel's compiler converts no int32 to int16, uint16 or uint32, and none of 16 bits to int32."""
    kind = port.element_type.get_type_name()
    if port.get_node().get_type_name() == "Result":
        return kind in ("i16", "u16", "u32")
    readers = (x.get_node() for x in port.get_target_inputs())
    return kind in ("i16", "u16") and any(x.get_output_element_type(0).is_integral() for x in readers)


def _named(value: Value, label: str) -> Value:
    value.set_friendly_name(label)
    value.output(0).get_tensor().set_names({label})
    return value


def _type_of(op: Op) -> Any:
    """Intel's compiler refuses an output of bf16, and OpenVINO shows its bits to NumPy as if they were f16."""
    return ov.Type.f32 if op.dtype == BF16 else ov.Type(op.dtype)


def _shape_of(op: Op) -> Shape:
    return (math.prod(op.shape[:-3]), *op.shape[-3:]) if len(op.shape) > _HIGHEST_RANK else op.shape
