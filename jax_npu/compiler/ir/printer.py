"""Prints a graph, one line a node, inputs first."""

import hashlib
from collections.abc import Iterable
from dataclasses import fields

import numpy as np

from jax_npu.compiler.ir.graph import nodes_of
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.ops import Constant, Input

_MOST_VALUES = 8
_DTYPES = {"float32": "f32", "int32": "i32"}


def printed(outputs: Iterable[Node]) -> list[str]:
    """A line for each node, such as `%1 = reduce_mean %0 axes=(1,) : f32[2,1]`. Default attributes are left out."""
    numbers = {node: number for number, node in enumerate(nodes_of(outputs))}
    lines = []
    for node, number in numbers.items():
        words = [node.name, *(f"%{numbers[x]}" for x in node.inputs), *_attributes(node)]
        dtype = _DTYPES.get(node.dtype.name, node.dtype.name)
        lines.append(f"%{number} = {' '.join(words)} : {dtype}[{','.join(map(str, node.shape))}]")
    return lines


def _attributes(node: Node) -> list[str]:
    match node:
        case Constant(value, integers):
            return [_values(value), *([f"integers={integers.kind}"] if integers else [])]
        case Input():  # Its shape shows in its type, and the rest is for the planner.
            return []
    shown = (each for each in fields(node) if each.name in node.attribute_fields and each.repr and each.name != "dims")
    values = ((each.name, value) for each in shown if (value := getattr(node, each.name)) != each.default)
    return [f"{name}={value:g}" if isinstance(value, float) else f"{name}={value}" for name, value in values]


def _values(value: np.ndarray) -> str:
    if value.size > _MOST_VALUES:
        return "#" + hashlib.sha256(value.tobytes()).hexdigest()[:8]
    text = ",".join(f"{number:g}" for number in value.ravel().tolist())
    return text if value.size == 1 else f"[{text}]"
