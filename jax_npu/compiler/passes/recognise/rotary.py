"""Makes one matmul of a token's rotary embedding, which is otherwise a dozen small ops, however it is spelled.

The embedding is linear in a head's features. So the same ops are applied to an identity matrix, once for all heads and
layers, and each head is multiplied by the result. That needs all rows to share their angles, as in decoding.
"""

import functools
import math
from dataclasses import replace

import numpy as np

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import for_host, multiply, reshape, swap_last_axes, unviewed
from jax_npu.compiler.ir.graph import walk
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import F32, long_axes
from jax_npu.compiler.passes.normalise.algebra import is_known_beforehand

_MOST_FEATURES = 256
_MOST_FEATURES_ON_HOST = 64  # The device makes a larger matrix itself, so that only the sines and cosines are copied.
_MOST_STEPS = 6  # The slices of the features are looked for this many ops before the result.


def as_matmul(node: Node) -> Node | None:
    if not isinstance(node, ops.Add | ops.Concat | ops.Subtract) or not (x := _source_of_slices(node, _MOST_STEPS)):
        return None
    if x.size != node.size or x.dtype != F32 or is_known_beforehand(x) or not _is_linear(node, x, _MOST_STEPS + 1):
        return None
    steps: list[Node] = walk([node], lambda y: () if y is x else _linear_operands(y))
    steps.remove(x)
    factors = [y for step in steps for y in step.inputs if y is not x and y not in steps]
    # A node without both a sine and a cosine is only part of an embedding. A later node matches all of it.
    if sum(not isinstance(y, ops.Constant) for y in factors) < 2:
        return None
    # The axes before the first that any step cuts, joins or scales along are the heads, which are all treated alike.
    first = min(
        axis for y in (*steps, *factors) for axis in (long_axes(y.shape) if y in factors else _cut_or_joined_axes(y))
    )
    heads, features = x.shape[:first], math.prod(x.shape[first:])
    if not first or features > _MOST_FEATURES or any(step.shape[:first] != heads for step in steps):
        return None

    rows = (*[1] * (first - 1), features)
    replayed = {x: reshape(_identity(features), (*rows, *x.shape[first:]))}
    for step in steps:
        match step:
            case ops.Reshape(y):
                replayed[step] = reshape(replayed[y], (*rows, *step.shape[first:]))
            case ops.Slice(y, ranges):
                replayed[step] = replace(step, x=replayed[y], ranges=(*map(range, rows), *ranges[first:]))
            case _:
                replayed[step] = step.on(*(replayed.get(y, y) for y in step.inputs))
    matrix = swap_last_axes(reshape(replayed[node], (features, features)))
    matrix = for_host(matrix) if features <= _MOST_FEATURES_ON_HOST else matrix
    return reshape(ops.Matmul(reshape(x, (math.prod(heads), features)), swap_last_axes(matrix)), node.shape)


def scale_matrix(node: Node) -> Node | None:
    """Scales the matrix, which all layers share, in place of a scale of the queries by one number."""
    match node:
        case ops.Multiply(ops.Reshape(ops.Matmul(x, ops.Transpose(ops.ForHost(matrix))) as product) as view, scale):
            if scale.size == 1 and max(product.users, view.users) <= 1 and is_known_beforehand(scale):
                scaled = for_host(multiply(matrix, reshape(scale, (1,) * matrix.rank)))
                return view.on(product.on(x, product.y.on(scaled)))
        case ops.Multiply(ops.Reshape(ops.Matmul(x, matrix) as product) as view, ops.Constant(scalar=float(scale))):
            is_square = matrix.shape == (x.shape[-1],) * 2 and _MOST_FEATURES_ON_HOST < x.shape[-1] <= _MOST_FEATURES
            is_made = isinstance(unviewed(matrix), ops.Add | ops.Concat | ops.Subtract) and is_known_beforehand(matrix)
            if is_square and is_made and max(product.users, view.users) <= 1:
                return view.on(product.on(x, multiply(matrix, scale)))
    return None


def _linear_operands(node: Node) -> tuple[Node, ...]:
    """The operands that the node is linear in."""
    match node:
        case ops.Add() | ops.Subtract() | ops.Concat() | ops.Reshape() | ops.Slice():
            return node.inputs
        case ops.Multiply(x, y) if x.shape == node.shape and y.size <= _MOST_FEATURES and is_known_beforehand(y):
            return (x,)
        case ops.Multiply(x, y) if y.shape == node.shape and x.size <= _MOST_FEATURES and is_known_beforehand(x):
            return (y,)
    return ()


def _source_of_slices(node: Node, steps: int) -> Node | None:
    if isinstance(node, ops.Slice):
        return node.x
    return next((x for y in _linear_operands(node) if steps and (x := _source_of_slices(y, steps - 1))), None)


def _is_linear(node: Node, x: Node, steps: int) -> bool:
    operands = _linear_operands(node) if steps else ()
    return node is x or (bool(operands) and all(_is_linear(y, x, steps - 1) for y in operands))


def _cut_or_joined_axes(step: Node) -> list[int]:
    match step:
        case ops.Slice():
            return step.cut_axes
        case ops.Concat(_, axis):
            return [axis]
    return []


@functools.cache
def _identity(size: int) -> Node:
    """The same node for every layer, so that their matrices merge."""
    return ops.Constant(np.eye(size, dtype=F32))


RULES = (as_matmul, scale_matrix)
