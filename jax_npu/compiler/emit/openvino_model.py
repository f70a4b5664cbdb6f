"""Writes a region's graph as an OpenVINO model, with a port for each input and output."""

import math
from typing import Any

from jax_npu.compiler.crashes import falling_back_on_a_crash
from jax_npu.compiler.emit.openvino_groups import by_groups
from jax_npu.compiler.emit.openvino_import import opset, ov
from jax_npu.compiler.emit.openvino_integers import (
    LEVEL_TYPES,
    compress_constant,
    compressed_constant,
    scaled_afterwards,
)
from jax_npu.compiler.emit.openvino_ops import Value, as_type, constant, emit, operands_of
from jax_npu.compiler.emit.openvino_rows import in_rows, rows_of_tables
from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.copies import Compression, Compressions, copies_of, factor_of_scales
from jax_npu.compiler.ir.graph import walk
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import F32, FLOATS, NARROW, Shape
from jax_npu.compiler.passes.tune.vectors import before_biases
from jax_npu.compiler.plan.region import Region


def build_model(region: Region, compressions: Compressions | None = None) -> Any:
    return build_named_model(region, compressions or {})[0]


@falling_back_on_a_crash("writing the model")
def build_named_model(region: Region, compressions: Compressions) -> tuple[Any, dict[Node, str]]:
    """The model of the region's graph, in f32, and the name that each node has in it.

    It has a port for each input, and then for each device copy of a weight.
    """
    rank = region.target.port_rank
    ports = {
        op: _data_port(tuple(op.shape[axis] for axis in order), op.dtype, rank) for op, order in region.orders.items()
    }
    parameters, values, layers = list(ports.values()), dict[Node, Value](), dict[Node, Value]()
    rows, biased = rows_of_tables(region.nodes), before_biases(region.nodes)
    for weights in region.residents:
        # Intel's compiler keeps gathered integers narrow only if the first axis of their port numbers the rows.
        shape = in_rows(weights.shape, rows.get(weights, 0))
        values[weights], own = _resident(weights, shape, compressions.get(weights), rank)
        parameters += own
    for node in walk(region.outputs, operands_of):
        if isinstance(node, ops.Input):
            values[node] = as_type(ports[node.source], node.shape, node.dtype)
        elif isinstance(node, ops.Constant) and node in compressions:
            values[node] = compressed_constant(node.value, compressions[node])
        elif node not in values:
            values[node] = emit(node, *(values[x] for x in operands_of(node)))
        if isinstance(node, ops.Layer):
            if node in compressions:
                compress_constant(values[node], node, compressions[node])
            layers[node] = values[node]
            values[node] = scaled_afterwards(by_groups(values[node], region.target), region.target, node in biased)

    outputs = [as_type(values[x], _port_shape(x.shape, rank), x.dtype) for x in region.outputs]
    model = ov.Model([opset.result(output) for output in outputs], parameters, "region")
    model.set_rt_info(str(len(ports)), "data_ports")  # The other ports take weights.
    renumber(model)
    return model, {node: value.get_friendly_name() for node, value in (values | layers).items()}


def _data_port(shape: Shape, dtype: Any, rank: int) -> Value:
    """An input's port. One for 8-bit integers gets extra axes, so that a Reshape follows their conversion to floats.

    Intel's compiler would take `Multiply(Convert(port), scale)` for a quantised tensor, and choose other layers for it.
    """
    if dtype.name in NARROW:
        shape = (1, *shape) if len(shape) < 3 else (1, 1, math.prod(shape[:-2]), math.prod(shape[-2:]))
    return opset.parameter(_port_shape(shape, rank), F32 if dtype in FLOATS else dtype)


def _resident(
    node: ops.Resident, shape: Shape, compression: Compression | None, rank: int
) -> tuple[Value, list[Value]]:
    """The weights as floats, and the ports that they come from, which see them in this shape."""
    first, *_ = copies_of(node, compression)
    kind = LEVEL_TYPES[first.integers] if first.integers else ov.Type.f32
    if not compression:
        port = opset.parameter(_port_shape(shape, rank), kind)
        return as_type(port, node.shape, F32), [port]
    groups = node.size // compression.group
    outputs = math.gcd(groups, shape[0])
    rows = (groups,) if compression.is_by_channel else (outputs, groups // outputs)
    integers, scales = opset.parameter([*rows, compression.group], kind), opset.parameter([*rows, 1], F32)
    factor = factor_of_scales(node, compression)
    steps = scales if factor == 1 else opset.multiply(scales, constant(1 / factor))
    return as_type(opset.multiply(opset.convert(integers, ov.Type.f32), steps), node.shape, F32), [integers, scales]


def renumber(model: Any) -> None:
    """Renames nodes and ports so that equal regions give equal files. OpenVINO numbers them across the process."""
    for number, ov_node in enumerate(model.get_ordered_ops()):
        ov_node.set_friendly_name(f"{ov_node.get_type_name()}_{number}")
    for number, port in enumerate([*model.inputs, *model.outputs]):
        port.get_tensor().set_names({f"port_{number}"})


def _port_shape(shape: Shape, rank: int) -> Shape:
    """Merges the leading axes of a shape that has too many. The bytes stay as they are."""
    return (math.prod(shape[: 1 - rank]), *shape[1 - rank :]) if len(shape) > rank else shape or (1,)
