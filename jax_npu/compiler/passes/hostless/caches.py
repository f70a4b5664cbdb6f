"""Writes the new row of a cache that an exported model returns."""

import numpy as np

from jax_npu.compiler.ir import builders, ops
from jax_npu.compiler.ir.builders import elementwise
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import I32, with_length


def as_select(node: Node) -> Node | None:
    """Unlike a blend, a select does not mind what the old row held, which may be memory that was never written."""
    if not isinstance(node, ops.SetRow):
        return None
    length = node.shape[node.axis]
    places = builders.constant(np.arange(length).reshape(with_length((1,) * node.rank, node.axis, length)), I32)
    return elementwise(ops.Select, elementwise(ops.Equal, places, node.position), node.row, node.x)
