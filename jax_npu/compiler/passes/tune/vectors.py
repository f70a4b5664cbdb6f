"""Gives the sums and products of one token's vectors the shapes that need the fewest transfers.

Each transfer costs about 0.9 µs however small it is, which is more than the arithmetic on such a vector.
"""

from collections.abc import Iterable
from functools import partial

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import is_made_of_weights, reshape, unviewed
from jax_npu.compiler.ir.graph import nodes_of, rewrite
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import Shape
from jax_npu.target import Target

_SHORTEST = 64  # A shorter vector keeps its shape.
_MOST_KEYS = 3072  # Sums as channels make SmolLM2's token in f16 2% quicker at 1024 keys, but 7% slower at 4096.


def shape_for_scales(shape: Shape, target: Target, has_bias: bool) -> Shape:
    """The shape in which to multiply a dense layer's result by scales that are an input.

    It is the result's own shape if a constant bias follows, since the NPU's array then applies both in one pass.
    """
    is_slow = target.is_slow_at_channel_scales and _is_vector(shape, target) and not has_bias
    return _in_halves(shape) if is_slow else shape


def before_biases(nodes: Iterable[Node]) -> set[Node]:
    """The nodes to which a constant is added."""
    return {unviewed(node.x) for node in nodes if isinstance(node, ops.Add) and isinstance(node.y, ops.Constant)}


def product_in_halves(node: Node, target: Target) -> Node | None:
    """Reshapes the product of a dense layer's result with its gate, or with resident scales."""
    if not isinstance(node, ops.Multiply) or not _is_vector_after_layer(node, target):
        return None
    if any(isinstance(unviewed(x), ops.Constant | ops.Input) for x in node.inputs):
        return None  # A constant folds into the layer, and an input may be the cosines of a fused rotary embedding.
    is_slow = target.is_slow_at_channel_scales if any(map(is_made_of_weights, node.inputs)) else target.is_slow_at_gates
    return in_shape(node, _in_halves(node.shape)) if is_slow else None


def sum_as_channels(node: Node, target: Target) -> Node | None:
    """Adds a dense layer's result to the residual stream in the shape (1, n, 1, 1), which is how the NPU holds it.

    In the shape (1, n), both terms would pass through main memory.
    """
    if not isinstance(node, ops.Add) or not target.is_slow_at_row_sums or not _is_vector_after_layer(node, target):
        return None
    return None if any(map(is_made_of_weights, node.inputs)) else in_shape(node, (1, node.size, 1, 1))


def _in_halves(shape: Shape) -> Shape:
    """(1, n) -> (1, 2, 1, n / 2), in which Intel's compiler multiplies two vectors on the slow cores, with no transfer.

    In the shape (1, n) it uses a depthwise convolution, and first copies one vector into the layout of a kernel.
    """
    return (1, 2, 1, shape[-1] // 2)


def _is_vector(shape: Shape, target: Target) -> bool:
    return set(shape[:-1]) == {1} and shape[-1] >= _SHORTEST and shape[-1] % (2 * target.lanes) == 0


def _is_vector_after_layer(node: ops.Binary, target: Target) -> bool:
    return node.x.shape == node.y.shape and _is_vector(node.shape, target) and any(map(is_dense_result, node.inputs))


def is_dense_result(node: Node) -> bool:
    """Whether it is the result of a dense layer, perhaps with a scale and a bias."""
    match unviewed(node, ops.Reshape):
        case ops.Add(x, y) | ops.Multiply(x, y) if is_made_of_weights(y):
            return is_dense_result(x)
        case ops.Matmul(_, weights):
            return is_made_of_weights(weights)
    return False


def in_shape(node: ops.Binary, shape: Shape) -> Node | None:
    return None if shape == node.shape else reshape(node.on(*(reshape(x, shape) for x in node.inputs)), node.shape)


def tune(outputs: list[Node], target: Target) -> list[Node]:
    keys = max((node.keys.shape[2] for node in nodes_of(outputs) if isinstance(node, ops.Attention)), default=0)
    rules = [product_in_halves, sum_as_channels] if keys <= _MOST_KEYS else [product_in_halves]
    return rewrite(outputs, *(partial(rule, target=target) for rule in rules))
