"""Lists a segment of a device graph as *steps*, which are equal for layers that differ only in their weights."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import unviewed
from jax_npu.compiler.ir.copies import Compressions, copies_of
from jax_npu.compiler.ir.graph import walk
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import F32, FLOATS

_PAGE = 2048  # In elements of f16. The NPU reads in place only what starts on a page.
# A constant operand of these ops may differ between layers, and then becomes a port. Any other constant, such as a
# convolution's kernel, must be equal in all, since Intel's compiler lays it out at compile time.
_TAKE_PORTS = ops.Add | ops.Attention | ops.Broadcast | ops.Matmul | ops.Multiply | ops.Subtract


class Step(NamedTuple):
    """A node of a segment. Equal segments have equal keys, in the same order."""

    node: Node
    operands: tuple[int, ...]  # The numbers of earlier steps. A value from outside has none.
    key: object


def kinds_of(bodies: list[list[Step]]) -> list[int]:
    """A number for each segment, the same for equal ones: [0, 1, 2, 1, 2, 3] if two kinds of layer alternate."""
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(tuple((x.key, x.operands) for x in body), len(numbers)) for body in bodies]


def steps_of(segment: list[Node], computed: set[Node], compressions: Compressions) -> list[Step]:
    """The segment's nodes and what they read, operands first. `computed` has the nodes of all segments.

    Each use of a constant is a step of its own, since two constants may be equal in one layer and differ in the next.
    """
    own, read = set(segment), {x for node in segment for x in node.inputs}

    def is_port(node: Node) -> bool:
        return (node in computed and node not in own) or bool(part_of_input(node))

    steps, numbers = list[Step](), dict[Node, int]()
    for node in walk((x for x in segment if x not in read), lambda x: () if is_port(x) else x.inputs):
        compression, operands = compressions.get(node), []
        key: object
        if isinstance(node, ops.Constant):
            continue
        if is_port(node):
            key = node.shape, node.dtype, port_type(node)
        elif isinstance(node, ops.Resident):
            key = node.shape, compression, *((x.integers, x.dtype) for x in copies_of(node, compression))
        else:
            key = type(node), compression, *(getattr(node, name) for name in node.attribute_fields)
            for x in node.inputs:
                if isinstance(x, ops.Constant):
                    may_differ = isinstance(node, _TAKE_PORTS) and x.dtype == F32 and not (x.integers or compression)
                    numbers[x] = len(steps)
                    steps.append(Step(x, (), x.shape if may_differ else value_key(x)))
                operands.append(numbers[x])
        numbers[node] = len(steps)
        steps.append(Step(node, tuple(operands), key))
    return steps


def value_key(node: Node) -> Hashable:
    """A key that is equal for equal constants. Large ones are one node already, so only small ones need their bytes."""
    return (
        (node.shape, node.dtype, node.value.tobytes()) if isinstance(node, ops.Constant) and node.size <= 64 else node
    )


def port_type(node: Node) -> np.dtype:
    """The type in which the node's value crosses. An integer input, such as an image, has a node of floats."""
    return node.source.dtype if isinstance(node, ops.Input) and node.source.dtype not in FLOATS else node.dtype


def part_of_input(node: Node) -> tuple[ops.Input, int, int] | None:
    """(input, 3, 30) for layer 3 of a cache that stacks 30, (input, 0, 1) for a whole input, and otherwise None."""
    if isinstance(node, ops.Input):
        return node, 0, 1
    if not isinstance(node, ops.Slice) or not isinstance(whole := unviewed(node.x, ops.Reshape), ops.Input):
        return None
    first, last = (int(np.ravel_multi_index([each[end] for each in node.ranges], node.x.shape)) for end in (0, -1))
    is_a_run = last - first + 1 == node.size and not (first % node.size or whole.size % node.size or node.size % _PAGE)
    return (whole, first // node.size, whole.size // node.size) if is_a_run and port_type(whole) == F32 else None
