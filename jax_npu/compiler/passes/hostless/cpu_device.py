"""Keeps OpenVINO's CPU device from changing what an exported model means.

That device fuses attention with the transposes around it, and gets wrong results if one of them swaps axes of equal
length, as with 8 heads and 8 tokens. The emulator switches that fusion off, which an application would not know to do.
"""

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.graph import nodes_of, rewrite
from jax_npu.compiler.ir.node import Node

_UNFUSED_RANK = 5  # The device fuses no transpose with this many axes.


def keep_transposes_apart(outputs: list[Node]) -> list[Node]:
    has_attention = any(isinstance(node, ops.Attention | ops.Softmax) for node in nodes_of(outputs))
    return rewrite(outputs, _at_a_higher_rank) if has_attention else outputs


def _at_a_higher_rank(node: Node) -> Node | None:
    if not isinstance(node, ops.Transpose) or node.shape != node.x.shape or not 2 < node.rank < _UNFUSED_RANK:
        return None
    added = _UNFUSED_RANK - node.rank
    order = (*range(added), *(axis + added for axis in node.order))
    return ops.Reshape(ops.Transpose(ops.Reshape(node.x, (1,) * added + node.shape), order), node.shape)
