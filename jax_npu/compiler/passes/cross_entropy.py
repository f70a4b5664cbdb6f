"""Keeps the gradient of a cross-entropy over many classes from underflowing.

That gradient is (probabilities - labels) / tokens. Over a vocabulary, most of its elements are too small for half
precision, yet together they move the next dot by a few percent. So each row is enlarged before the probabilities are
multiplied in, and shrunk again after the dot.
"""

from functools import reduce

from jax_npu.compiler.graph import Node
from jax_npu.compiler.nodes import add, along, broadcast, divide, elementwise, multiply, reshape
from jax_npu.compiler.passes.algebra import Factor, factors, is_shifted_exp, product, terms, without

_MANY_CLASSES = 1024
_ROW_TOTAL = 2.0**8  # What the magnitudes in an enlarged row add up to. It leaves room for weights of up to 255.
_LARGEST_GAIN = 2.0**14


def drop_sign_of_total(node: Node) -> Node | None:
    """`logsumexp` allows for a negative sum of exponentials, and so hides the quotient that has to be enlarged."""
    if node.op == "abs" and _is_total(node.inputs[0]):
        return node.inputs[0]
    if node.op == "select" and (test := node.inputs[0]).op == "greater_equal" and _is_total(test.inputs[0]):
        return broadcast(node.inputs[1], node.shape) if test.inputs[1].scalar == 0 else None
    return None


def _is_total(node: Node) -> bool:
    return node.op == "reduce_sum" and node.inputs[0].op == "exp"


def enlarge_gradient(node: Node) -> Node | None:
    if node.op != "matmul" or node.attrs.get("enlarged") or (left := node.inputs[0]).shape[-1] < _MANY_CLASSES:
        return None
    gradient = left.inputs[0] if left.op == "reshape" else left
    every = terms(gradient)
    if len(every) < 2 or gradient.shape[-1] != left.shape[-1] or not any(_weighted(x) for x, _ in every):
        return None
    if any(x.shape != gradient.shape for x, _ in every):
        return None
    total = reduce(add, (along("reduce_sum", elementwise("abs", x), [x.rank - 1]) for x, _ in every))
    gain = divide(_ROW_TOTAL, elementwise("maximum", total, _ROW_TOTAL / _LARGEST_GAIN))
    enlarged = reduce(add, (_times(x, gain if sign > 0 else multiply(gain, -1)) for x, sign in every))
    result = node.on(reshape(enlarged, left.shape), node.inputs[1], enlarged=True)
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
    """They may still lack the division by their sum."""
    last = (x.rank - 1,)
    return is_shifted_exp(x, last) or (x.op == "softmax" and x.attrs["axes"] == last)


def _times(term: Node, gain: Node) -> Node:
    found = _weighted(term)
    return multiply(found[0], product(gain, found[1])) if found else multiply(term, gain)


RULES = (drop_sign_of_total, enlarge_gradient)
