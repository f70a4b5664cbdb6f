"""Recognises softmax and log-softmax."""

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import divide, subtract
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.passes.normalise.algebra import factors, is_reduction, is_shifted_exp, product, without


def softmax(node: Node) -> Node | None:
    """Finds exp(x - max(x)) over its sum along one axis. Without the shift it overflows, which a softmax does not."""
    every = factors(node)
    for factor in every:
        match factor:
            case ops.ReduceSum(ops.Exp(ops.Subtract(x)) as exps, [axis]), -1 if is_shifted_exp(exps, (axis,)):
                if (rest := without(every, factor, (exps, 1))) is not None:
                    return product(ops.Softmax(x, (axis,)), rest)
    return None


def log_softmax(node: Node) -> Node | None:
    """Finds (x - max) - log(sum), or x - (log(sum) + max) as `logsumexp` spells it."""
    match node:
        case ops.Subtract(x, ops.Add(ops.Log(total), peak) | ops.Add(peak, ops.Log(total))) | ops.Subtract(
            ops.Subtract(x, peak), ops.Log(total)
        ):
            match total.x if isinstance(total, ops.Abs) else total:
                case ops.ReduceSum(ops.Exp(ops.Subtract() as shifted), [axis]) if shifted.inputs == (x, peak):
                    is_peak = is_reduction(_if_finite(peak), ops.ReduceMax, x, (axis,))
                    return ops.LogSoftmax(x, (axis,)) if is_peak else None
    return None


def _if_finite(node: Node) -> Node:
    """The x of `where(isfinite(x), x, 0)`, which `logsumexp` makes of its peak. Any other node is itself."""
    match node:
        case ops.Select(ops.IfFinite(tested, True), x) if tested is x:
            return x
    return node


def exp_of_log_softmax(node: Node) -> Node | None:
    """Turns the exponential of a log-softmax into a softmax."""
    match node:
        case ops.Exp(ops.LogSoftmax(x, axes)):
            return ops.Softmax(x, axes)
    return None


def from_logsumexp(node: Node) -> Node | None:
    """Writes `exp(x - logsumexp(x))` as powers over their sum, the form in which a softmax's mask is found."""
    if isinstance(node, ops.Exp) and node.x.users <= 1 and isinstance(found := log_softmax(node.x), ops.LogSoftmax):
        powers = ops.Exp(subtract(found.x, ops.ReduceMax(found.x, found.axes)))
        return divide(powers, ops.ReduceSum(powers, found.axes))
    return None


RULES = (softmax, log_softmax, exp_of_log_softmax)
