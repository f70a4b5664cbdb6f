"""Writes a region's graph as an OpenVINO model, with a port for each input and output."""

import math
from typing import Any

import numpy as np

from jax_npu.compiler.crashes import falling_back_on_a_crash
from jax_npu.compiler.emit.openvino_import import opset, ov
from jax_npu.compiler.emit.openvino_ops import Value, as_type, emit, operands_of
from jax_npu.compiler.hlo.program import Op
from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.graph import walk
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import BF16, F32, Shape
from jax_npu.compiler.plan.region import Region


def build_model(region: Region) -> Any:
    return build_named_model(region)[0]


@falling_back_on_a_crash("writing the model")
def build_named_model(region: Region) -> tuple[Any, dict[Node, str]]:
    """The model of the region's graph, and the name that each node has in it."""
    rank = region.target.port_rank
    parameters = {op: opset.parameter(_port_shape(op.shape, rank), _port_dtype(op)) for op in region.inputs}
    values: dict[Node, Value] = {}
    for node in walk(region.outputs, operands_of):
        if isinstance(node, ops.Input):
            values[node] = as_type(parameters[node.source], node.shape, node.dtype)
        else:
            values[node] = emit(node, *(values[x] for x in operands_of(node)))

    dtypes = [*map(_port_dtype, region.results), *[F32] * (len(region.outputs) - len(region.results))]
    outputs = [as_type(values[x], _port_shape(x.shape, rank), t) for x, t in zip(region.outputs, dtypes, strict=True)]
    model = ov.Model([opset.result(output) for output in outputs], list(parameters.values()), "region")
    renumber(model)
    return model, {node: value.get_friendly_name() for node, value in values.items()}


def renumber(model: Any) -> None:
    """Renames nodes and ports so that equal regions give equal files. OpenVINO numbers them across the process."""
    for number, ov_node in enumerate(model.get_ordered_ops()):
        ov_node.set_friendly_name(f"{ov_node.get_type_name()}_{number}")
    for number, port in enumerate([*model.inputs, *model.outputs]):
        port.get_tensor().set_names({f"port_{number}"})


def _port_shape(shape: Shape, rank: int) -> Shape:
    """Merges the leading axes of a shape that has too many. The bytes stay as they are."""
    return (math.prod(shape[: 1 - rank]), *shape[1 - rank :]) if len(shape) > rank else shape or (1,)


def _port_dtype(op: Op) -> np.dtype:
    return F32 if op.dtype == BF16 else op.dtype  # The NPU has no bf16, so the plugin converts it as it copies.
