"""Puts a fence between two ops that Intel's compiler would wrongly fuse or reorder.

Each hazard below takes a node, and gives those of its operands that the compiler must not look into. A fence is exact,
and costs one pass over the value. So a hazard may match more than the compiler does, as long as that is rare.
The compiler moves ops across reshapes and transposes, so most hazards look through those.
"""

import math
from collections.abc import Callable, Iterable

from jax_npu.compiler.ir import hostless_ops, ops
from jax_npu.compiler.ir.builders import unviewed
from jax_npu.compiler.ir.node import Node, Trait
from jax_npu.compiler.ir.types import HALF_WHOLE, broadcast_shapes, long_axes
from jax_npu.compiler.passes.meaning.forms import rotates_half
from jax_npu.target import Target

Hazard = Callable[[Node], Iterable[Node]]

# Some platforms apply these to a layer's result by a look-up table, as all apply a ReLU.
_TABULATED = ops.Exp | ops.Gelu | ops.Hswish | ops.Sigmoid | ops.Swish | ops.Tanh
_MOST_MERGED_CHANNELS = 64
_LEAST_SWAPPED_SIZE = 1024
_HARMLESS_FACTOR = 2.0**6  # A constant within this factor of 1 takes no product out of f16's range by itself.


def fence_operands(node: Node, target: Target) -> Node | None:
    hazards = (*HAZARDS, shift_after_table) if target.tabulates_activations else HAZARDS
    exposed = {x for hazard in hazards for x in hazard(node)}
    return node.on(*(ops.Fence(x) if x in exposed else x for x in node.inputs)) if exposed else None


def _is_clamp(node: Node) -> bool:
    is_one_sided = isinstance(node, ops.Maximum | ops.Minimum) and node.y.scalar is not None
    return is_one_sided or isinstance(node, ops.Clamp | hostless_ops.IntegerClamp)


# Activations


def activation_after_clamp(node: Node) -> Iterable[Node]:
    """fuse_activation_ops.cpp applies a layer's clamp after its activation: exp(clip(y)) becomes clip(exp(y))."""
    if isinstance(node, _TABULATED | ops.LeakyRelu) and _is_clamp(unviewed(node.inputs[0])):
        yield node.inputs[0]


def shift_after_relu(node: Node) -> Iterable[Node]:
    """convolution_utils.cpp takes a later constant for the layer's bias: relu(y) + b becomes relu(y + b)."""
    return _shifted_activation(node, lambda x: isinstance(x, ops.LeakyRelu | ops.Relu) or _is_clamp(x))


def shift_after_table(node: Node) -> Iterable[Node]:
    """The same for `1 + tanh(y)`, where the platform fuses such an activation."""
    return _shifted_activation(node, lambda x: isinstance(x, _TABULATED))


def _shifted_activation(node: Node, is_fused: Callable[[Node], bool]) -> Iterable[Node]:
    if isinstance(node, ops.Add | ops.Subtract) and any(isinstance(x, ops.Constant) for x in node.inputs):
        for x in node.inputs:
            activation = _unscaled(x)
            if is_fused(activation) and isinstance(_unscaled(activation.inputs[0]), ops.Layer):
                yield x


def _unscaled(node: Node) -> Node:
    node = unviewed(node)
    return _unscaled(node.x) if isinstance(node, ops.Multiply) and isinstance(node.y, ops.Constant) else node


def activation_after_joining(node: Node) -> Iterable[Node]:
    """swap_operations.cpp moves an activation ahead of a pad, and into only the inner of two concatenations."""
    if isinstance(node, _TABULATED | ops.LeakyRelu | ops.Relu) or _is_clamp(node):
        match unviewed(node.inputs[0]):
            case ops.Pad(fill=fill) if fill or not isinstance(node, ops.Relu):
                yield node.inputs[0]
            case ops.Concat(parts) if any(isinstance(unviewed(part), ops.Concat) for part in parts):
                yield node.inputs[0]


def shift_after_reshape(node: Node) -> Iterable[Node]:
    """swap_operations.cpp moves a bias ahead of a reshape, onto axis 1 there, if the two have the same length."""
    match node:
        case ops.Add(x, ops.Constant(size=size)) if size > 1:
            view = unviewed(x, ops.Transpose)
            sources = (view.x, unviewed(view, ops.Reshape)) if isinstance(view, ops.Reshape) else ()
            if any(source.rank == 4 and source.shape[1] == size for source in sources):
                yield x


# Products


def number_before_matmul(node: Node) -> Iterable[Node]:
    """move_multiply_divide_post_op.cpp moves a number past a matmul that shrinks: (1 / x) @ w becomes 1 / (x @ w).

    A factor keeps its meaning there, but no longer keeps the product in range, unless it folds into the matmul.
    """
    if isinstance(node, ops.Matmul):
        for x in node.inputs:
            match unviewed(x):
                case ops.Divide(a, b) if x.size > node.size and 1 in (a.size, b.size):
                    yield x
                case ops.Multiply(a, b) if x.size > node.size and not _is_weights(a) and not _is_weights(b):
                    if any(factor.size == 1 and not _is_harmless(factor) for factor in (a, b)):
                        yield x


def _is_weights(node: Node) -> bool:
    return isinstance(node, ops.Stored) and len(long_axes(node.shape)) > 1


def two_small_factors(node: Node) -> Iterable[Node]:
    """reassociate_multiply.cpp turns (x * a) * b into x * (a * b), although a * b may not fit f16."""
    if isinstance(node, ops.Multiply):
        for product, b in (node.inputs, node.inputs[::-1]):
            if isinstance(product, ops.Multiply):
                a, x = sorted(product.inputs, key=lambda each: each.size)
                if math.prod(broadcast_shapes(a.shape, b.shape)) < x.size and not any(map(_is_harmless, (a, b))):
                    yield product


def _is_harmless(factor: Node) -> bool:
    return 1 / _HARMLESS_FACTOR <= abs(factor.scalar or 0) <= _HARMLESS_FACTOR


def count_before_layer(node: Node) -> Iterable[Node]:
    """fuse_scale.cpp moves the count of a long sum into the next layer's weights, which may then overflow."""
    match node:
        case ops.Layer(x) if isinstance(total := unviewed(x), ops.ReduceSum) and total.x.size > HALF_WHOLE * total.size:
            yield x


def unusual_attention(node: Node) -> Iterable[Node]:
    """fuse_attention.cpp takes any softmax between two matmuls for plain attention.

    It loses the softmax's axis, a sink that is sliced off again, a transpose of the scores, and what a scale was for.
    """
    if not isinstance(node, ops.Matmul):
        return
    weights = unviewed(sliced.x) if isinstance(sliced := unviewed(node.x), ops.Slice) else sliced
    if not isinstance(weights, ops.Softmax):
        return
    steps = [node.x, weights.x]
    while isinstance(steps[-1], ops.Add | ops.Concat | ops.Multiply | ops.Reshape | ops.Transpose):
        steps.append(max(steps[-1].inputs, key=lambda x: x.size))
    if not isinstance(scores := steps[-1], ops.Matmul) or isinstance(scores.y, ops.Stored):
        return
    is_plain = weights.axes == (weights.rank - 1,) and not any(isinstance(x, ops.Concat | ops.Transpose) for x in steps)
    scaled = [x for x in (*steps, *map(unviewed, scores.inputs)) if isinstance(x, ops.Multiply)]
    if not is_plain or any(x.y.size > 1 for x in scaled):
        yield node.x


def inexact_rotation(node: Node) -> Iterable[Node]:
    """fuse_rope.cpp takes any `a * b + concat(slice * k, slice) * s` for a rotary embedding, whatever a and k are."""
    match node:
        case ops.Add(first, ops.Multiply(rotated, sin) as second):
            match unviewed(first), unviewed(rotated):
                case ops.Multiply() as product, ops.Concat((scaled, plain)) if isinstance(unviewed(plain), ops.Slice):
                    is_exact = product is first and product.y.shape == sin.shape and rotates_half(rotated, product.x)
                    if isinstance(unviewed(scaled), ops.Multiply) and not is_exact:
                        yield second
        # For this one shape it also takes `concat(a * c - b * s, a * s + b * c)`, wherever a and b were sliced.
        case ops.Concat((ops.Subtract() as first, ops.Add())) if node.shape[1:3] == (256, 3):
            yield first


# Moving data


def zeros_before_max_pool(node: Node) -> Iterable[Node]:
    """fuse_pad_ops.cpp makes zeros the pool's own padding, which never wins. That is wrong for negative values."""
    match node:
        case ops.MaxPool(x) if isinstance(padded := unviewed(x), ops.Pad):
            if not padded.fill and not unviewed(padded.x).has(Trait.NEVER_NEGATIVE):
                yield x


def slice_of_repeat(node: Node) -> Iterable[Node]:
    """optimize_op_slice.cpp turns `repeat(x, 3)[:2 * len(x)]` into `repeat(x, 2)`."""
    match node:
        case ops.Slice(ops.Upsample() | ops.Reshape(ops.Broadcast()) as repeated):
            yield repeated


def joined_products(node: Node) -> Iterable[Node]:
    """optimize_parallel_layers.cpp computes `concat(a @ w, b @ w)` with a and b stacked, along whichever axis it is."""
    if isinstance(node, ops.Concat) and math.prod(node.shape[: node.axis]) > 1:
        weights = [x.y for x in map(unviewed, node.parts) if isinstance(x, ops.Matmul)]
        if len(weights) == len(node.parts) and len(set(weights)) == 1:
            yield node.parts[0]


def stacked_rows(node: Node) -> Iterable[Node]:
    """convert_parallel_slices_to_gather.cpp reads the wrong rows for `stack([x[2], x[0]])`."""
    if isinstance(node, ops.Concat) and all(
        isinstance(unviewed(part), ops.Slice) and part.shape[node.axis] == 1 and len(long_axes(part.shape)) <= 1
        for part in node.parts
    ):
        yield node.parts[0]


def strided_channels(node: Node) -> Iterable[Node]:
    """convert_strided_slice_to_conv.cpp takes any strided slices that are joined as channels for a space-to-depth."""
    match node:
        case ops.Concat(parts, axis=1, rank=4):
            strided = [x for x in parts if isinstance(x, ops.Slice) and any(r.step > 1 for r in x.ranges)]
            phases = [x for x in strided if x.x is strided[0].x and all(map(_is_a_phase, x.ranges, x.x.shape))]
            if len(phases) < len(parts):
                yield from strided[:1]


def _is_a_phase(taken: range, length: int) -> bool:
    """Whether it is like `[1::2]`, which takes every n-th element of the whole axis."""
    return taken == range(taken.start % taken.step, length, taken.step)


def joined_channel_scales(node: Node) -> Iterable[Node]:
    """convert_branches_concat_to_conv.cpp merges joined depthwise layers, such as `x * a + b`, and keeps one bias."""
    if isinstance(node, ops.Concat) and node.axis == node.rank - 3 and node.shape[node.axis] <= _MOST_MERGED_CHANNELS:
        yield from filter(_is_depthwise, node.parts)


def _is_depthwise(node: Node) -> bool:
    match node:
        case ops.Add(x, ops.Constant()):
            return _is_depthwise(x)
        case ops.Multiply(_, ops.Constant()):
            return True
    return isinstance(node, ops.Convolution) and node.groups > 1 and isinstance(node.y, ops.Constant)


# Integers


def arithmetic_before_conversion(node: Node) -> Iterable[Node]:
    """swap_convert_with_sw_op.cpp turns `(ids - 100000).astype(f16)` into `ids.astype(f16) - 100000`, in f16."""
    if isinstance(node, hostless_ops.FromInteger) and node.size >= _LEAST_SWAPPED_SIZE:
        step = unviewed(node.x)
        is_swapped = isinstance(
            step, hostless_ops.IntegerAdd | hostless_ops.IntegerMultiply | hostless_ops.IntegerSubtract
        )
        if is_swapped and any(isinstance(x, ops.Constant) for x in step.inputs):
            yield node.x


HAZARDS: tuple[Hazard, ...] = (
    activation_after_clamp,
    shift_after_relu,
    activation_after_joining,
    shift_after_reshape,
    number_before_matmul,
    two_small_factors,
    count_before_layer,
    unusual_attention,
    inexact_rotation,
    zeros_before_max_pool,
    slice_of_repeat,
    joined_products,
    stacked_rows,
    strided_channels,
    joined_channel_scales,
    arithmetic_before_conversion,
)
