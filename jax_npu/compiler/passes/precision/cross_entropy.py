"""Keeps the digits of a cross-entropy's gradient, `weight * probabilities - weight * labels`, as a model converges.

In f16 the probability of the right class rounds to 1, so that its difference from the label is lost, and the other
probabilities underflow before the weight enlarges them.
"""

from functools import reduce

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import add, broadcast, elementwise, multiply, number, subtract
from jax_npu.compiler.ir.graph import nodes_of
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.passes.normalise.algebra import factors, is_known_beforehand, product, terms, without
from jax_npu.compiler.passes.recognise import softmax

_LIKELY = -0.5  # The logarithm of a probability above one half, which only one class of a row can have.


def drop_sign_of_total(node: Node) -> Node | None:
    """Drops what `logsumexp` does for a negative sum of exponentials, which hides the softmax in its gradient."""
    match node:
        case ops.Abs(ops.ReduceSum(ops.Exp()) as total):
            return total
        case ops.Select(ops.GreaterEqual(ops.ReduceSum(ops.Exp()), ops.Constant(scalar=0)), on_true):
            return broadcast(on_true, node.shape)
    return None


def subtract_labels_first(node: Node) -> Node | None:
    """Computes `w * p + labels` as `(w + labels) - sum(w * p of the other classes)` for the likeliest class."""
    every = terms(node)
    for term, sign in every:
        if sign < 0 or not (found := _weighted_softmax(term)) or term.shape != node.shape:
            continue
        others = without(every, (term, sign))
        if not others or not all(is_known_beforehand(x) for x, _ in others):
            continue
        probabilities, weight = found
        labels = reduce(add, (x if sign > 0 else multiply(x, -1) for x, sign in others))
        logarithm = ops.LogSoftmax(probabilities.x, probabilities.axes)
        is_likely, root = elementwise(ops.Greater, logarithm, _LIKELY), ops.Exp(multiply(logarithm, 0.5))
        # The root of p stays in range down to p = 1e-14, and the weight goes in between its two factors.
        unlikely = elementwise(ops.Select, is_likely, 0, multiply(multiply(root, weight), root))
        likely = subtract(add(labels, weight), ops.ReduceSum(unlikely, probabilities.axes))
        return elementwise(ops.Select, is_likely, likely, add(labels, unlikely))
    return None


def _weighted_softmax(term: Node) -> tuple[ops.Softmax, Node] | None:
    """Reads a term as a softmax times a weight for each row, which comes from the seed of a backward pass."""
    every = factors(term)
    for x, power in every:
        if isinstance(x, ops.Softmax) and power > 0 and (rest := without(every, (x, power))):
            weight = product(number(1, x), rest)
            if weight.shape[x.axes[0]] == 1 and any(isinstance(y, ops.Input) and y.is_seed for y in nodes_of([weight])):
                return x, weight
    return None


RULES = (drop_sign_of_total, *softmax.RULES, subtract_labels_first)
