"""Follows elements through ops that only move them, so that a pattern need not foresee every reshape and transpose."""

import numpy as np

from jax_npu.compiler.graph import Node


def trace(node: Node) -> tuple[Node, np.ndarray]:
    """The value that `node` is a rearrangement of, and the flat index there of each of its elements."""
    if node.op not in ("broadcast", "reshape", "transpose", "upsample"):
        return node, np.arange(node.size, dtype=np.int32).reshape(node.shape)
    source, indices = trace(node.inputs[0])
    if node.op == "reshape":
        return source, indices.reshape(node.shape)
    if node.op == "transpose":
        return source, indices.transpose(node.attrs["order"])
    for axis, length in enumerate(node.shape):
        indices = indices.repeat(length // indices.shape[axis], axis)
    return source, indices
