"""Gathers rows of weights before they are widened and scaled, so that the device reads only those rows' integers."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jax_npu.compiler.emit.openvino_import import opset, ov
from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import is_made_of_weights
from jax_npu.compiler.ir.graph import nodes_of
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import Shape

_ARITHMETIC = {"Add": opset.add, "Multiply": opset.multiply, "Subtract": opset.subtract}


def rows_of_tables(nodes: Iterable[Node]) -> dict[Node, int]:
    """For each part of the weights whose rows are gathered, the number of those rows."""
    tables = dict.fromkeys(node.x for node in nodes if isinstance(node, ops.Take) and takes_rows_of_weights(node))
    return {part: table.shape[0] for table in tables for part in nodes_of([table])}


def takes_rows_of_weights(node: ops.Take) -> bool:
    return node.axis == 0 and node.rank > 1 and is_made_of_weights(node.x)


def in_rows(shape: Shape, count: int) -> Shape:
    """The shape with its first axes merged into one of this length, if that can be done."""
    return (count, *shape[split:]) if (split := _split(shape, count)) else shape


def rows_of(value: Any, positions: Any, count: int) -> Any:
    """The rows at these positions. The value's first axes number its `count` rows, and become one axis."""
    kind, inputs, shape = value.get_type_name(), [x.get_node() for x in value.input_values()], list(value.shape)
    split, length = _split(shape, count), positions.shape[0]
    if kind == "Reshape" and _split(list(inputs[0].shape), count):
        return _reshaped(rows_of(inputs[0], positions, count), [length, *shape[split:]])
    if kind == "Convert" and value.get_input_element_type(0) != ov.Type.nf4:  # The CPU device cannot gather NF4.
        return opset.convert(rows_of(inputs[0], positions, count), value.get_output_element_type(0))
    if kind in _ARITHMETIC and all(len(x.shape) == len(shape) for x in inputs):
        return _ARITHMETIC[kind](*(_operand(x, shape[:split], positions) for x in inputs))
    return opset.gather(_reshaped(value, [count, *shape[split:]]), positions, np.int64(0))


def _operand(x: Any, rows: list[int], positions: Any) -> Any:
    """The rows of an operand that may be shared by all the rows, or by some."""
    own, rest = list(x.shape)[: len(rows)], list(x.shape)[len(rows) :]
    if math.prod(own) == 1:
        return _reshaped(x, [1, *rest])
    whole = x if own == rows else opset.broadcast(x, np.array([*rows, *rest], np.int64))
    return _reshaped(rows_of(whole, positions, math.prod(rows)), [positions.shape[0], *rest])


def _split(shape: Sequence[int], count: int) -> int:
    """How many of the first axes have this many elements together, or 0."""
    return next((split for split in range(1, len(shape) + 1) if math.prod(shape[:split]) == count), 0)


def _reshaped(value: Any, shape: list[int]) -> Any:
    return value if list(value.shape) == shape else opset.reshape(value, np.array(shape, np.int64), False)
