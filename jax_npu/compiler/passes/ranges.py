"""Keeps out of a region what the device cannot hold. The NPU would clamp a large constant without a word."""

import math

import numpy as np

from jax_npu.compiler.graph import Node, Unsupported, nodes_of
from jax_npu.compiler.nodes import MOVEMENT, unbroadcast
from jax_npu.compiler.passes.affine import LAYERS
from jax_npu.compiler.passes.algebra import is_shifted_exp
from jax_npu.compiler.program import VIEWS, Op, viewed
from jax_npu.compiler.types import F32, HALF_MAX, HALF_TINY, without_repeats

_VIEWS = (*VIEWS, "convert")
_LEAST_EPSILON = 2.0**-20  # Half precision holds the usual 1e-6 to 1.3%, and 1e-7 only to 19%.


def require_half_precision_suffices(outputs: list[Node]) -> None:
    uses = [(x, node) for node in nodes_of(outputs) if node.op != "broadcast" for x in node.inputs]
    faults = _lost_epsilons(nodes_of(outputs))
    for x, user in uses + [(x, x) for x in outputs]:
        if reason := _why_not(unbroadcast(x), user):
            faults[user.origin] = reason
    if faults:
        raise Unsupported(next(iter(faults.values())), faults)


def _lost_epsilons(order: list[Node]) -> dict[Op | None, str]:
    """The ops from a tiny epsilon to the division, root or logarithm that it guards.

    All of them must go to the host, since a tiny divisor or its huge inverse could not cross to the device either.
    """
    at_zero: dict[Node, float] = {}  # What a value is when only the epsilon is left of it, if f16 cannot hold that.
    paths: dict[Node, list[Node]] = {}
    faults = {}
    for node in order:
        if epsilon := _epsilon_of(node):
            at_zero[node], paths[node] = epsilon, [node]
            continue
        for x in filter(at_zero.__contains__, node.inputs):
            path = [*paths[x], node]
            divides = node.op == "divide" and x is node.inputs[1]
            is_guarded = divides or node.op in ("log", "power", "sqrt")
            if (is_guarded and at_zero[path[0]] < _LEAST_EPSILON) or at_zero[x] > HALF_MAX:
                reason = f"an epsilon of {at_zero[path[0]]:g} is too small for half precision"
                faults.update({step.origin: reason for step in path if step.op != "input"})
            if (value := _passed_on(node, x, at_zero[x])) and not HALF_TINY <= value <= HALF_MAX:
                at_zero[node], paths[node] = value, path
    return faults


def _epsilon_of(node: Node) -> float | None:
    if node.op == "input":  # The host may have applied it already.
        source = viewed(node.attrs["source"], _VIEWS)
        literals = (viewed(x, _VIEWS).literal() for x in source.inputs if source.name in ("add", "clamp", "maximum"))
        candidates = [float(np.abs(without_repeats(value)).max()) for value in literals if value is not None]
    elif node.op == "clamp":
        candidates = [node.attrs["low"]]
    elif node.op in ("add", "maximum", "select") and not node.attrs.get("may_round"):
        constants = (x.value for x in node.inputs if x.op == "constant" and x.dtype == F32)
        candidates = [] if _is_at_least_one(node.inputs[0]) else [float(np.abs(c).max()) for c in constants]
    else:
        return None
    return next((value for value in candidates if 0 < value < HALF_TINY), None)


def _is_at_least_one(node: Node) -> bool:
    """As the denominator of a softmax is, so that an epsilon beside it changes nothing."""
    return node.op == "reduce_sum" and is_shifted_exp(node.inputs[0], node.attrs["axes"])


def _passed_on(node: Node, x: Node, value: float) -> float | None:
    if node.op in (*MOVEMENT, "abs", "minimum"):
        return value
    if node.op == "sqrt":
        return math.sqrt(value)
    if node.op == "multiply" and (scale := node.inputs[1].scalar):
        return value * abs(scale)
    if node.op == "divide" and x is node.inputs[1] and (dividend := node.inputs[0].scalar):
        return abs(dividend) / value
    return None


def _why_not(x: Node, user: Node) -> str | None:
    value = np.array(user.attrs["value"]) if user.op == "pad" else x.value
    if value is None or x.dtype != F32:
        return None
    extreme = max(value.max(), 0 if user.attrs.get("is_mask") else value.min(), key=abs)
    vanishes = user.op in ("multiply", *LAYERS) and 0 < abs(extreme) < HALF_TINY
    if vanishes or not abs(extreme) <= HALF_MAX:
        return f"a weight or constant of {extreme:g} is beyond half precision"
    return None
