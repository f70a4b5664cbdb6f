"""The passes that only an exported model gets. They stand in for what the host does for a region."""

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.node import Node


def set_aside(node: Node) -> Node:
    """An input in place of the node, as if from the host. The passes leave it alone until it is spliced in."""
    return ops.Input(node.shape, node, node.dtype)


def set_aside_for_host(node: Node) -> Node | None:
    return set_aside(node.x) if isinstance(node, ops.ForHost) else None
