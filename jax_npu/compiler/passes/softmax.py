"""Recognises softmax and log-softmax."""

from jax_npu.compiler.graph import Node
from jax_npu.compiler.nodes import along
from jax_npu.compiler.passes.algebra import factors, is_reduction, product, without


def _shifted(total: Node) -> Node | None:
    """The x of sum(exp(x - max(x))) along one axis. Without the shift it overflows, and so is something else."""
    if total.op != "reduce_sum" or len(total.attrs["axes"]) != 1 or (power := total.inputs[0]).op != "exp":
        return None
    if (difference := power.inputs[0]).op != "subtract":
        return None
    x, peak = difference.inputs
    return x if is_reduction(peak, "max", x, total.attrs["axes"]) else None


def softmax(node: Node) -> Node | None:
    every = factors(node)
    for total, power in every:
        if (
            power < 0
            and (x := _shifted(total))
            and (rest := without(every, (total, -1), (total.inputs[0], 1))) is not None
        ):
            return product(along("softmax", x, total.attrs["axes"]), rest)
    return None


def log_softmax(node: Node) -> Node | None:
    """(x - max) - log(sum), or x - (log(sum) + max) as `logsumexp` has it."""
    if node.op != "subtract":
        return None
    left, right = node.inputs
    terms = right.inputs if right.op == "add" else (right,)
    for logarithm in (term for term in terms if term.op == "log"):
        total = logarithm.inputs[0].inputs[0] if logarithm.inputs[0].op == "abs" else logarithm.inputs[0]
        if x := _shifted(total):
            difference = total.inputs[0].inputs[0]
            shifted_first = left is difference and right is logarithm
            if shifted_first or (left is x and difference.inputs[1] in terms):
                return along("log_softmax", x, total.attrs["axes"])
    return None


def exp_of_log_softmax(node: Node) -> Node | None:
    if node.op == "exp" and (inner := node.inputs[0]).op == "log_softmax":
        return along("softmax", inner.inputs[0], inner.attrs["axes"])
    return None


RULES = (softmax, log_softmax, exp_of_log_softmax)
