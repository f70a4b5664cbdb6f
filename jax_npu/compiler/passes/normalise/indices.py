"""Follows elements through ops that only move them, so that a pattern need not foresee every reshape and transpose."""

import numpy as np

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.node import Node


def trace(node: Node) -> tuple[Node, np.ndarray]:
    """The value that `node` is a rearrangement of, and the flat index there of each of its elements."""
    match node:
        case ops.Reshape(x):
            source, indices = trace(x)
            return source, indices.reshape(node.shape)
        case ops.Transpose(x, order):
            source, indices = trace(x)
            return source, indices.transpose(order)
        case ops.Broadcast(x) | ops.Upsample(x):
            source, indices = trace(x)
            for axis, length in enumerate(node.shape):
                indices = indices.repeat(length // indices.shape[axis], axis)
            return source, indices
    return node, np.arange(node.size, dtype=np.int32).reshape(node.shape)
