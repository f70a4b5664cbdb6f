"""Recognises a dense layer on the patches of an image, which is a strided convolution."""

import numpy as np

from jax_npu.compiler import nodes
from jax_npu.compiler.graph import Node
from jax_npu.compiler.passes.indices import trace


def embed_patches(node: Node) -> Node | None:
    if node.op != "matmul" or (weights := node.inputs[1].value) is None or weights.ndim != 2:
        return None
    patches = node.inputs[0]
    if patches.op != "reshape" or patches.inputs[0].op != "transpose" or patches.inputs[0].rank < 5:
        return None
    source, indices = trace(patches)
    if source.rank != 4 or source.size != patches.size:
        return None
    indices = indices.reshape(-1, len(weights))
    for order in ((0, 1, 2, 3), (0, 3, 1, 2)):  # The image may be NCHW or NHWC.
        image = nodes.transpose(source, order)
        batch, channels, height, width = image.shape
        coordinates = np.unravel_index(indices, source.shape)
        n, c, y, x = (coordinates[axis] for axis in order)
        size = int(y[0].max()) + 1, int(x[0].max()) + 1
        grid = batch, height // size[0], width // size[1]
        if channels * size[0] * size[1] != len(weights) or np.prod(grid) != len(indices):
            continue
        image_of, row, column = np.indices(grid).reshape(3, -1, 1)
        if ((n == image_of) & (c == c[0]) & (y == y[0] + row * size[0]) & (x == x[0] + column * size[1])).all():
            kernel = np.zeros((weights.shape[1], channels, *size), np.float32)
            kernel[:, c[0], y[0], x[0]] = weights.T
            attrs = {"groups": 1, "pads": ((0, 0), (0, 0)), "strides": size, "dilations": (1, 1)}
            result = Node("convolution", (image, nodes.constant(kernel)), (batch, len(kernel), *grid[1:]), attrs)
            return nodes.reshape(nodes.transpose(result, (0, 2, 3, 1)), node.shape)
    return None
