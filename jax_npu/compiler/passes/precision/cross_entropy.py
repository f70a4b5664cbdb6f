"""Keeps the gradient of a cross-entropy over many classes from underflowing.

That gradient is (probabilities - labels) / tokens. Over a vocabulary, most of its elements are too small for half
precision, yet together they move the next dot by a few percent. So each row is enlarged before the probabilities are
multiplied in, and shrunk again after the dot.
"""

from dataclasses import replace
from functools import reduce

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import add, broadcast, divide, elementwise, multiply, reshape
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.passes.normalise.algebra import Factor, factors, is_shifted_exp, product, terms, without

_MANY_CLASSES = 1024
_ROW_TOTAL = 2.0**8  # The magnitudes in an enlarged row add up to this, which leaves room for weights up to 255.
_LARGEST_GAIN = 2.0**14


def drop_sign_of_total(node: Node) -> Node | None:
    """Drops what `logsumexp` does for a negative sum of exponentials, which hides the quotient to be enlarged."""
    match node:
        case ops.Abs(ops.ReduceSum(ops.Exp()) as total):
            return total
        case ops.Select(ops.GreaterEqual(ops.ReduceSum(ops.Exp()), ops.Constant(scalar=0)), on_true):
            return broadcast(on_true, node.shape)
    return None


def enlarge_gradient(node: Node) -> Node | None:
    """Scales up each row of a cross-entropy's gradient before a dot, and scales the dot's result back down."""
    if not isinstance(node, ops.Matmul) or node.is_enlarged or (left := node.x).shape[-1] < _MANY_CLASSES:
        return None
    gradient = left.x if isinstance(left, ops.Reshape) else left
    every = terms(gradient)
    if len(every) < 2 or gradient.shape[-1] != left.shape[-1] or not any(_weighted(x) for x, _ in every):
        return None
    if any(x.shape != gradient.shape for x, _ in every):
        return None
    sizes: list[Node] = [ops.ReduceSum(elementwise(ops.Abs, x), (x.rank - 1,)) for x, _ in every]
    gain = divide(_ROW_TOTAL, elementwise(ops.Maximum, reduce(add, sizes), _ROW_TOTAL / _LARGEST_GAIN))
    enlarged = reduce(add, (_times(x, gain if sign > 0 else multiply(gain, -1)) for x, sign in every))
    result = replace(node, x=reshape(enlarged, left.shape), is_enlarged=True)
    return divide(result, reshape(gain, (*[1] * (node.rank - left.rank), *left.shape[:-1], 1)))


def _weighted(term: Node) -> tuple[Node, list[Factor]] | None:
    """Reads a term as probabilities times factors that are the same along a row."""
    every = factors(term)
    for x, power in every:
        rest = without(every, (x, power))
        if power > 0 and _is_probabilities(x) and rest and all(y.shape[-1] == 1 for y, _ in rest):
            return x, rest
    return None


def _is_probabilities(x: Node) -> bool:
    """Whether x is a softmax along the last axis, or one that has yet to be divided by its sum."""
    last = (x.rank - 1,)
    return is_shifted_exp(x, last) or (isinstance(x, ops.Softmax) and x.axes == last)


def _times(term: Node, gain: Node) -> Node:
    """Multiplies a term by the gain. Any probabilities go in last, so that no product on the way underflows."""
    found = _weighted(term)
    return multiply(found[0], product(gain, found[1])) if found else multiply(term, gain)


RULES = (drop_sign_of_total, enlarge_gradient)
