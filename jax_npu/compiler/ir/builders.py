"""Builds nodes. Moving data is simplified on the spot: identities vanish, chains merge, constants fold."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.integers import Integers
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.ops import Broadcast, Constant, Reshape, Resident, Slice, Transpose
from jax_npu.compiler.ir.types import F32, I32, Axes, Picks, Shape, without_repeats


def constant(value: Any, dtype: np.dtype = F32) -> Node:
    """A constant, or a broadcast of a smaller one if the array is such a broadcast."""
    value = np.asarray(value)
    return broadcast(Constant(without_repeats(value).astype(dtype, copy=False)), value.shape)


def resident(source: Any, shape: Shape, magnitudes: ops.Magnitudes) -> Node:
    """The whole of an argument, from its device copy."""
    return reshape(Resident((math.prod(shape),), (1,), source=source, magnitudes=magnitudes), shape)


def _rearranged(x: Node, move: Callable[[np.ndarray], np.ndarray]) -> Node:
    """Moves the values of a constant, or of a broadcast of one. A weight's integer form is moved along with it."""
    result = constant(move(array_of(x)), x.dtype)
    return with_integers(result, x.integers.rearranged(move)) if isinstance(x, Constant) and x.integers else result


def unviewed(node: Node, views: Any = Reshape | Transpose) -> Node:
    """The value under any number of these kinds of op. For `transpose(reshape(x))` that is x."""
    while isinstance(node, views):
        node = node.inputs[0]
    return node


def is_made_of_weights(node: Node, steps: int = 6) -> bool:
    """Whether the node is made of weights alone, in a few steps, as the scale of a batch norm is."""
    is_computed = bool(steps and node.inputs) and all(is_made_of_weights(x, steps - 1) for x in node.inputs)
    return isinstance(node, ops.Stored) or is_computed


def laid_out(weights: Node, move: Callable[[np.ndarray], np.ndarray]) -> Node:
    """Stored weights, or a reordering of them, as floats in a new layout. `move` may also repeat them and add zeros."""
    match weights:
        case ops.Reverse(x, flipped):
            return laid_out(x, lambda value: move(np.flip(value, flipped)))
        case Transpose(x, order):
            return laid_out(x, lambda value: move(value.transpose(order)))
        case Reshape(x, shape):
            return laid_out(x, lambda value: move(value.reshape(shape)))
    if not isinstance(weights, Resident):
        return Constant(move(array_of(weights)))
    axes = np.indices(weights.dims, sparse=True)
    positions = weights.offset + sum(axis * stride for axis, stride in zip(axes, weights.strides, strict=True))
    picks = move(np.frombuffer(weights.picks, I32)[positions] if weights.picks else np.asarray(positions + 1, I32))
    flat = replace(weights, dims=(picks.size,), strides=(1,), offset=0, picks=Picks(picks.astype(I32).tobytes()))
    return reshape(flat, picks.shape)


def with_integers(x: Node, integers: Integers | None) -> Node:
    return replace(x, integers=integers) if isinstance(x, Constant) and integers and integers.fits_half else x


def array_of(node: Node) -> Any:
    """The array of a constant or of a broadcast of one, else None."""
    return np.broadcast_to(core.value, node.shape) if isinstance(core := unbroadcast(node), Constant) else None


def unbroadcast(node: Node) -> Node:
    return node.x if isinstance(node, Broadcast) else node


def for_host(node: Node) -> Node:
    """Asks for the host to compute a value. A later pass moves it, after equal ones, such as masks, have merged."""
    return node if isinstance(unbroadcast(node), Constant) else ops.ForHost(node)


def number(value: float, like: Node) -> Node:
    """A constant that broadcasts against `like`."""
    return constant(np.full((1,) * like.rank, value))


def folded(node: Node) -> Node:
    """The node, or a constant with its value if its operands are constants and its op can be folded."""
    values = [x.value for x in node.inputs if isinstance(x, Constant)]
    if (fold := type(node).fold) is None or len(values) < len(node.inputs):
        return node
    with np.errstate(all="ignore"):  # A value that is not finite sends the op to the host later on.
        return constant(fold(*values), node.dtype)


def elementwise(op: Callable[..., ops.Elementwise], *operands: Node | float) -> Node:
    """Builds an elementwise op, and folds it if its operands are constants. An operand may be a plain number."""
    widest = max((x for x in operands if isinstance(x, Node)), key=lambda x: x.rank)
    return folded(op(*(x if isinstance(x, Node) else number(x, widest) for x in operands)))


add = partial(elementwise, ops.Add)
subtract = partial(elementwise, ops.Subtract)
multiply = partial(elementwise, ops.Multiply)
divide = partial(elementwise, ops.Divide)


def reduce_max(x: Node, axes: Axes) -> Node:
    return constant(x.value.max(axes, keepdims=True)) if isinstance(x, Constant) else ops.ReduceMax(x, axes)


def norm_of_rows(norm: ops.Norm, x: Node) -> Node:
    """Applies the norm to x, whose last axes are the normalised ones, in the shape (1, rows, length)."""
    return reshape(replace(norm, x=reshape(x, (1, x.size // norm.length, norm.length)), axes=(2,)), x.shape)


def broadcast(x: Node, shape: Sequence[int]) -> Node:
    return x if x.shape == tuple(shape) else Broadcast(unbroadcast(x), tuple(shape))


def reshape(x: Node, shape: Sequence[int]) -> Node:
    shape = tuple(shape)
    x = x.x if isinstance(x, Reshape) else x
    match x:
        case _ if x.shape == shape:
            return x
        case Constant():
            return _rearranged(x, lambda value: value.reshape(shape))
        case Resident() if (strides := _reshaped_strides(x, shape)) is not None:
            return replace(x, dims=shape, strides=strides)
        case Broadcast(core) if (inner := regrouped(core.shape, x.shape, shape)) is not None:
            return broadcast(reshape(core, inner), shape)
    return Reshape(x, shape)


def with_rank(x: Node, rank: int) -> Node:
    """Puts axes of length 1 in front of those of x."""
    return reshape(x, (*[1] * (rank - x.rank), *x.shape))


def _reshaped_strides(x: Resident, shape: Shape) -> Shape | None:
    """The strides of the view in another shape, or None if that merges axes which are apart in its array."""
    strides = [0] * len(shape)
    for old, new in axis_groups(x.shape, shape):
        if any(x.strides[outer] != x.strides[inner] * x.shape[inner] for outer, inner in pairwise(old)):
            return None
        for number, axis in enumerate(new):
            strides[axis] = x.strides[old[-1]] * math.prod(shape[later] for later in new[number + 1 :])
    return tuple(strides)


def reshape_operand(x: Node, before: Shape, after: Shape) -> Node:
    """Reshapes x, which broadcasts to `before`, so that it broadcasts to `after`, with as few repeats as possible."""
    varying = {axis for old, _ in axis_groups(before, after) if any(x.shape[i] > 1 for i in old) for axis in old}
    wide = broadcast(x, [n if axis in varying else 1 for axis, n in enumerate(before)])
    shape: Any = regrouped(wide.shape, before, after)
    return _rearranged(wide, lambda value: value.reshape(shape)) if isinstance(x, Constant) else reshape(wide, shape)


def move_operand(x: Node, view: Node) -> Node:
    """Applies `view`, a reshape or a transpose, to an operand x that broadcasts to the view's input."""
    if isinstance(view, Transpose):
        return transpose(x, view.order)
    return reshape_operand(x, view.inputs[0].shape, view.shape)


def transpose(x: Node, order: Iterable[int]) -> Node:
    order = tuple(map(int, order))
    shape = tuple(x.shape[axis] for axis in order)
    match x:
        case Transpose(core, first):
            return transpose(core, (first[axis] for axis in order))
        case Constant():
            return _rearranged(x, lambda value: value.transpose(order))
        case Resident(_, strides):
            return replace(x, dims=shape, strides=tuple(strides[axis] for axis in order))
        case Broadcast(core):
            return broadcast(transpose(core, order), shape)
    moved = [axis for axis in order if x.shape[axis] != 1]
    return reshape(x, shape) if moved == sorted(moved) else Transpose(x, order)


def swap_last_axes(x: Node) -> Node:
    return transpose(x, (*range(x.rank - 2), x.rank - 1, x.rank - 2))


def take_ranges(x: Node, ranges: Sequence[range]) -> Node:
    if tuple(map(len, ranges)) == x.shape:
        return x
    match x:
        case Constant() | Broadcast(Constant()):
            return _rearranged(x, lambda value: value[tuple(slice(r.start, r.stop, r.step) for r in ranges)])
        case Resident(_, strides, offset):
            pairs = list(zip(ranges, strides, strict=True))
            offset += sum(r.start * stride for r, stride in pairs)
            return replace(
                x, dims=tuple(map(len, ranges)), strides=tuple(r.step * stride for r, stride in pairs), offset=offset
            )
        case Slice(core, outer):
            return take_ranges(core, [whole[r.start : r.stop : r.step] for whole, r in zip(outer, ranges, strict=True)])
    return Slice(x, tuple(ranges))


def narrow(x: Node, axis: int, start: int, stop: int, step: int = 1) -> Node:
    return take_ranges(x, [range(start, stop, step) if i == axis else range(n) for i, n in enumerate(x.shape)])


def concat(parts: Sequence[Node], axis: int) -> Node:
    parts = tuple(part for part in parts if part.size)
    return parts[0] if len(parts) == 1 else ops.Concat(parts, axis)


def reverse(x: Node, axes: Iterable[int]) -> Node:
    axes = tuple(sorted(axis for axis in axes if x.shape[axis] > 1))
    if isinstance(unbroadcast(x), Constant):
        return _rearranged(x, lambda value: np.flip(value, axes))
    if isinstance(x, ops.Reverse):
        return reverse(x.x, set(x.axes).symmetric_difference(axes))
    return ops.Reverse(x, axes) if axes else x


def pad(x: Node, widths: Sequence[tuple[int, int]], fill: float = 0.0) -> Node:
    """Pads x. Negative widths become a slice, since OpenVINO's Pad corrupts the heap on some of them."""
    kept = [range(max(0, -low), n - max(0, -high)) for n, (low, high) in zip(x.shape, widths, strict=True)]
    shape = tuple(n + low + high for n, (low, high) in zip(x.shape, widths, strict=True))
    if not all(kept):
        return constant(np.broadcast_to(fill, shape), x.dtype)
    x = take_ranges(x, kept)
    return x if x.shape == shape else ops.Pad(x, tuple((max(0, low), max(0, high)) for low, high in widths), fill)


def axis_groups(before: Shape, after: Shape) -> list[tuple[list[int], list[int]]]:
    """The smallest runs of axes that a reshape turns into each other. Axes of length 1 are in none."""
    left, right = ([axis for axis, n in enumerate(shape) if n != 1] for shape in (before, after))
    groups = []
    while left:
        old, new = [left.pop(0)], [right.pop(0)]
        while excess := math.prod(before[axis] for axis in old) - math.prod(after[axis] for axis in new):
            short, supply = (new, right) if excess > 0 else (old, left)
            short.append(supply.pop(0))
        groups.append((old, new))
    return groups


def regrouped(operand: Shape, before: Shape, after: Shape) -> Shape | None:
    """The shape that broadcasts to `after` as `operand` does to `before`, if there is one."""
    shape = [1] * len(after)
    for old, new in axis_groups(before, after):
        varies = {operand[axis] != 1 for axis in old}
        if len(varies) > 1:
            return None
        for axis in new if varies.pop() else ():
            shape[axis] = after[axis]
    return tuple(shape)
