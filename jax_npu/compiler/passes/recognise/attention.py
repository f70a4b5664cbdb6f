"""Recognises attention, and moves what scales its scores onto the queries, which are fewer."""

import numpy as np

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import (
    array_of,
    constant,
    move_operand,
    multiply,
    reshape,
    swap_last_axes,
    unviewed,
    with_rank,
)
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import I32
from jax_npu.compiler.passes.normalise.algebra import is_shifted_exp, is_weights

_MOST_STEPS = 6  # A sum is looked for this many ops before a division.


def scale_queries(node: Node) -> Node | None:
    """Scales the queries in place of the rows of the scores, if the scale is constant or the queries are smaller."""
    match node:
        case ops.Multiply(ops.Matmul(queries, keys) as scores, scale) if scores.users <= 1 and scale.shape[-1] == 1:
            if is_weights(keys) or scores.shape != node.shape or queries.rank != scores.rank:
                return None
            if isinstance(unviewed(queries), ops.Softmax):  # This product is with the values.
                return None
            if isinstance(scale, ops.Constant) or queries.size < scores.size:
                return ops.Matmul(multiply(queries, scale), keys)
    return None


def scale_after_values(node: Node) -> Node | None:
    """Turns `(softmax * c) @ values` into `(softmax @ values) * c`, if c is the same for all keys."""
    if not isinstance(node, ops.Matmul):
        return None
    for side, operand in enumerate(node.inputs):
        match unviewed(operand):
            case ops.Multiply(weights, scale) as scaled if isinstance(unviewed(weights), ops.Softmax):
                if scaled.users > 1 or weights.shape != scaled.shape or operand.rank != node.rank:
                    continue
                if (scale := viewed_as(scale, operand)).shape[-1 - side] == 1:
                    operands = viewed_as(weights, operand), node.inputs[1 - side]
                    return multiply(node.on(*(operands[::-1] if side else operands)), scale)
    return None


def divide_before_values(node: Node) -> Node | None:
    """Turns `(powers @ values) / f(sum(powers))`, as flash attention spells it, into `(powers / f(...)) @ values`."""
    if not isinstance(node, ops.Divide | ops.Multiply) or not isinstance(product := unviewed(node.x), ops.Matmul):
        return None
    for side, operand in enumerate(product.inputs):
        if operand.rank != product.rank or not (found := _by_rows(node.y, powers := unviewed(operand), _MOST_STEPS)):
            continue
        divisor, rows = found
        mine = viewed_as(_numbered(divisor), operand)
        if mine.shape[-1 - side] == 1 and np.array_equal(array_of(viewed_as(mine, node.x)), array_of(rows)):
            operands = viewed_as(node.on(powers, divisor), operand), product.inputs[1 - side]
            return viewed_as(product.on(*(operands[::-1] if side else operands)), node.x)
    return None


def divide_softmax_before_values(node: Node) -> Node | None:
    """The same for the powers of a softmax alone, which is then whole. For other powers it would only add work."""
    if isinstance(node, ops.Binary) and any(is_shifted_exp(unviewed(x)) for x in unviewed(node.x).inputs):
        return divide_before_values(node)
    return None


def _by_rows(x: Node, powers: Node, steps: int) -> tuple[Node, Node] | None:
    """For a function of `sum(powers)`: the same in the sum's own shape, and which row is at each place of x."""
    if isinstance(x, ops.ReduceSum):
        return (x, _numbered(x)) if x.x is powers else None
    if not steps or not isinstance(x, ops.Elementwise | ops.Reshape | ops.Transpose):
        return None
    found = {y: each for y in x.inputs if y.scalar is None and (each := _by_rows(y, powers, steps - 1))}
    if not found or any(y.scalar is None and y not in found for y in x.inputs):
        return None
    (inner, rows), *others = found.values()
    if not isinstance(x, ops.Elementwise):
        return inner, move_operand(rows, x)
    operands = (found[y][0] if y in found else reshape(y, [1] * inner.rank) for y in x.inputs)
    return (x.on(*operands), rows) if all(np.array_equal(array_of(rows), array_of(y)) for _, y in others) else None


def _numbered(x: Node) -> Node:
    return constant(np.arange(x.size).reshape(x.shape), I32)


def viewed_as(x: Node, view: Node) -> Node:
    """Applies all the reshapes and transposes that end in `view` to x, which broadcasts to their input."""
    return move_operand(viewed_as(x, view.x), view) if isinstance(view, ops.Reshape | ops.Transpose) else x


def steps_to(weights: Node) -> tuple[ops.Matmul, list[Node]] | None:
    """Reads attention's weights as a softmax along the keys, of a matmul's scores after reshapes and elementwise ops.

    For `softmax(tanh(q @ k) + mask)` it gives `q @ k` and [the tanh, the sum, the softmax]. None has another reader.
    """
    if not isinstance(weights, ops.Softmax) or weights.axes != (weights.rank - 1,):
        return None
    steps, x = list[Node]([weights]), weights.x
    while isinstance(x, ops.Elementwise | ops.Reshape):
        steps.insert(0, x)
        x = x.inputs[0]
    return (x, steps) if isinstance(x, ops.Matmul) and all(each.users <= 1 for each in (x, *steps)) else None


def steps_before_values(node: ops.Matmul) -> tuple[ops.Matmul, list[Node]] | None:
    """`steps_to` the weights of `weights @ values`, and a last reshape. Each step keeps the keys as its last axis."""
    if node.x.users > 1 or not (found := steps_to(unviewed(node.x, ops.Reshape))):
        return None
    product, steps = found
    steps += [node.x] if isinstance(node.x, ops.Reshape) else []
    return (product, steps) if all(step.shape[-1:] == product.shape[-1:] for step in steps) else None


def recognise(node: Node) -> Node | None:
    """Makes one op of softmax(queries @ keys + bias) @ values, with or without the bias."""
    if not isinstance(node, ops.Matmul):
        return None
    bias: Node | None
    match steps_to(node.x):
        case scores, [_]:
            bias, is_mask = None, False
        case scores, [ops.Add(_, term, is_mask), _]:
            bias = with_rank(term, 4)
        case _:
            return None
    operands = [scores.x, swap_last_axes(scores.y), node.y]
    batch, shared = node.shape[:-2], (*node.shape[:-3], 1)  # The heads of a group may share their keys and values.
    if [x.shape[:-2] for x in operands] not in ([batch, batch, batch], [batch, shared, shared]):
        return None
    if node.rank > 4 or scores.shape != node.x.shape or any(map(is_weights, operands)):
        return None
    queries, keys, values = (with_rank(x, 4) for x in operands)
    return reshape(ops.Attention(queries, keys, values, bias, is_mask), node.shape)
