"""Writes the new rows of a cache that an exported model returns.

OpenVINO's own op for that is ScatterUpdate, for which one slow core of the NPU copies the whole cache.
"""

import math
from collections.abc import Callable

import numpy as np

from jax_npu.compiler.ir import builders, ops
from jax_npu.compiler.ir.builders import constant, elementwise, reshape
from jax_npu.compiler.ir.graph import walk
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import F32, I32, with_length
from jax_npu.compiler.passes.recognise.updates import is_at

_SHORTEST_ROW = 64  # A Gather moves each row by a transfer of its own.
_SHORTEST_FLAT_ROW = 512  # From this length, a select is estimated to be quicker if its rows have one axis.


def unless_returned(run: Callable[[list[Node]], list[Node]], outputs: list[Node]) -> list[Node]:
    """Runs a pass that lets attention read the old cache, unless the model returns an updated cache anyway."""
    returned = walk(outputs, lambda node: node.inputs if isinstance(node, ops.Movement) else ())
    return outputs if any(isinstance(node, ops.SetRow | ops.Update) for node in returned) else run(outputs)


def as_select(node: Node) -> Node | None:
    """Unlike a blend, a select does not mind what the old row held, which may be memory that was never written."""
    if not isinstance(node, ops.SetRow):
        return None
    length = node.shape[node.axis]
    flat = (math.prod(node.shape[: node.axis]), length, 1, math.prod(node.shape[node.axis + 1 :]))
    if node.position.size == 1 and node.shape != flat and flat[-1] >= _SHORTEST_FLAT_ROW:
        x, row = reshape(node.x, flat), reshape(node.row, with_length(flat, 1, 1))
        return reshape(ops.SetRow(x, reshape(node.position, (1, 1, 1, 1)), row, 1), node.shape)
    return elementwise(ops.Select, is_at(node.position, node.axis, length), node.row, node.x)


def as_gather(node: Node) -> Node | None:
    """Takes each row from the old ones or from the new, so that only a vector of their numbers is scattered."""
    if not isinstance(node, ops.Update) or node.dtype != F32 or np.prod(node.shape[node.axis + 1 :]) < _SHORTEST_ROW:
        return None
    joined, length = builders.concat([node.x, node.rows], node.axis), node.shape[node.axis]
    old, new = (constant(part, I32) for part in np.split(np.arange(joined.shape[node.axis]), [length]))
    return ops.Take(joined, ops.Update(old, node.positions, new, 0), node.axis)


RULES = (as_select, as_gather)
