"""The gradient of a max pool, which sends each window's gradient to the first of its largest elements."""

import math
from functools import partial, reduce
from itertools import product

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo as hlo

from jax_npu.compiler.hlo.program import Op, combiner
from jax_npu.compiler.ir import builders, ops
from jax_npu.compiler.ir.builders import elementwise
from jax_npu.compiler.ir.graph import Unsupported
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import NO_PADS, Pairs, Shape
from jax_npu.compiler.lowering.contraction import padding_of
from jax_npu.compiler.lowering.reduction import Pooling
from jax_npu.compiler.lowering.rules import Operands, as_result, lowers

_MOST_OVERLAPS = 9  # The work grows with the number of windows that an element lies in.
_LARGEST_WINDOW = 121


@lowers("select_and_scatter")
def _max_pool_gradient(op: Op, node: Operands) -> Node:
    if not _selects_largest_and_adds(op) or node.scalar(op.inputs[2], "initial value") != 0:
        raise Unsupported("it is not the gradient of a max pool")
    operand, pads = _without_padding(op.inputs[0], node)
    layout = Pooling(op, pads)
    window, strides = layout.window, layout.strides
    if len(layout.pooled) > 2 or any(map(any, padding_of(op, len(op.shape)))):
        raise Unsupported("it pools over more than two axes, or pads")
    overlaps = math.prod(-(-n // stride) for n, stride in zip(window, strides, strict=True))
    is_wide = any(not 0 <= width < n for widths, n in zip(layout.pads, window, strict=True) for width in widths)
    if is_wide or overlaps > _MOST_OVERLAPS or max(math.prod(window), math.prod(strides)) > _LARGEST_WINDOW:
        raise Unsupported("its windows or its padding are too wide")
    pool = ops.MaxPool(layout.as_image(node(operand)), window, strides, layout.pads)
    return as_result(_scatter(pool, layout.as_image(node(op.inputs[1]))), op, layout.order)


def _selects_largest_and_adds(op: Op) -> bool:
    select, scatter = combiner(op, 0), combiner(op, 1)
    if select is None or scatter is None or (select.name, scatter.name) != ("stablehlo.compare", "stablehlo.add"):
        return False
    is_in_order = ir.BlockArgument(select.operands[0]).arg_number == 0
    return is_in_order and hlo.ComparisonDirectionAttr(select.attributes["comparison_direction"]).value == "GE"


def _without_padding(op: Op, node: Operands) -> tuple[Op, Pairs]:
    """JAX pads the pool's input with -inf, which the device cannot hold. Returns that input, and the widths."""
    is_plain_pad = op.name == "pad" and op.inputs[1] in node.known and not any(op.ints("interior_padding"))
    if is_plain_pad and node.known[op.inputs[1]] == -np.inf:
        return op.inputs[0], tuple(zip(op.ints("edge_padding_low"), op.ints("edge_padding_high"), strict=True))
    return op, ((0, 0),) * len(op.shape)


def _scatter(pool: ops.MaxPool, gradient: Node) -> Node:
    """The gradient of the pool's padded input.

    Each window is cut into blocks as large as the strides. The same block of all windows tiles the image, so it can be
    compared with the upsampled maxima. Elements have ranks that fall within a window, and the highest rank wins a tie.
    """
    x = builders.pad(pool.x, [(0, 0), (0, 0), *pool.pads])
    is_real = np.pad(np.ones(pool.x.shape[2:], bool), pool.pads)
    tiled = tuple(map(int, np.multiply(pool.shape[2:], pool.strides)))

    def upsample(y: Node) -> Node:
        return y if y.shape[2:] == tiled else ops.Upsample(y, (*y.shape[:2], *tiled))

    blocks, claims = [], []
    for corner in product(*map(partial(range, 0), pool.window, pool.strides)):
        crops = [(-start, start + n - whole) for start, n, whole in zip(corner, tiled, x.shape[2:], strict=True)]
        ranks = builders.constant(_ranks(pool, corner, tiled, is_real)[None, None])
        is_largest = elementwise(ops.GreaterEqual, builders.pad(x, [(0, 0), (0, 0), *crops]), upsample(pool))
        claim = elementwise(ops.Select, is_largest, ranks, 0)
        claims.append(ops.MaxPool(claim, pool.strides, pool.strides, NO_PADS) if max(pool.strides) > 1 else claim)
        blocks.append((ranks, [(0, 0), (0, 0), *((-low, -high) for low, high in crops)]))
    # `a + relu(b - a)` is the maximum, and is exact for ranks. The NPU's own maximum of two tensors is far slower.
    best = reduce(lambda a, b: builders.add(a, ops.Relu(builders.subtract(b, a))), claims)
    wins = ((elementwise(ops.Equal, upsample(best), ranks), back) for ranks, back in blocks)
    shares = (builders.pad(elementwise(ops.Select, won, upsample(gradient), 0), back) for won, back in wins)
    return reduce(builders.add, shares)


def _ranks(pool: ops.MaxPool, corner: Shape, tiled: Shape, is_real: np.ndarray) -> np.ndarray:
    """The rank of each element of a tiled block. It is -1 in the padding, and beyond the window."""
    rows, columns = (
        start + np.arange(n) % stride for start, n, stride in zip(corner, tiled, pool.strides, strict=True)
    )
    height, width = pool.window
    inside = np.pad(is_real, [(0, n) for n in pool.strides])[corner[0] :, corner[1] :][: tiled[0], : tiled[1]]
    inside = inside & (rows < height)[:, None] & (columns < width)
    return np.where(inside, height * width - rows[:, None] * width - columns, -1)
