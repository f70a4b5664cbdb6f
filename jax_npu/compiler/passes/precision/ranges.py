"""Keeps out of a region what the device cannot hold. The NPU would silently clamp a large constant."""

import math
from typing import Any

import numpy as np

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import elementwise, unbroadcast
from jax_npu.compiler.ir.graph import Unsupported, nodes_of
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import F32, HALF_LEAST, HALF_MAX, HALF_TINY
from jax_npu.compiler.passes.normalise.algebra import is_shifted_exp

LEAST_EPSILON = 2.0**-20  # Half precision holds the usual 1e-6 to 1.3%, and 1e-7 only to 19%.


def require_half_precision_suffices(outputs: list[Node], has_host: bool = True) -> list[Node]:
    """Raises Unsupported for the ops that need a constant or an epsilon which half precision cannot hold.

    Without a host, an epsilon that only keeps a division from being 0 / 0 passes, for `keep_above_zero`.
    """
    order = nodes_of(outputs)
    uses = [(x, node) for node in order if not isinstance(node, ops.Broadcast) for x in node.inputs]
    faults = _lost_epsilons(order, has_host)
    for x, user in uses + [(x, x) for x in outputs]:
        if reason := _why_out_of_range(unbroadcast(x), user):
            faults[user.origin] = reason
    if faults:
        raise Unsupported(next(iter(faults.values())), faults)
    return outputs


def keep_above_zero(node: Node) -> Node | None:
    """Keeps `max(norm, 1e-12)` from being 0 where half precision loses the epsilon. In f32 this changes nothing."""
    if isinstance(node, ops.Input | ops.Select) or not 0 < (_epsilon_of(node) or 0) < HALF_LEAST:
        return None
    return elementwise(ops.Select, elementwise(ops.Equal, node, 0), HALF_LEAST, node)


def _lost_epsilons(order: list[Node], has_host: bool) -> dict[Any, str]:
    """The ops from a tiny epsilon to the division, root or logarithm that it guards.

    All of them must go to the host, since a tiny divisor or its huge inverse could not cross to the device either.
    """
    at_zero: dict[Node, float] = {}  # Values at x = 0 that f16 cannot hold, such as 1e12 for 1 / (x + 1e-12).
    paths: dict[Node, list[Node]] = {}
    faults = {}
    for node in order:
        if epsilon := _epsilon_of(node):
            at_zero[node], paths[node] = epsilon, [node]
            continue
        for x in filter(at_zero.__contains__, node.inputs):
            path = [*paths[x], node]
            is_divisor = isinstance(node, ops.Divide) and x is node.y
            is_guarded = isinstance(node, ops.Log | ops.Power) or (has_host and (is_divisor or type(node) is ops.Sqrt))
            if (is_guarded and at_zero[path[0]] < LEAST_EPSILON) or at_zero[x] > HALF_MAX:
                reason = f"an epsilon of {at_zero[path[0]]:g} is too small for half precision"
                faults.update({step.origin: reason for step in path if not isinstance(step, ops.Input)})
            if (value := _passed_on(node, x, at_zero[x])) and not HALF_TINY <= value <= HALF_MAX:
                at_zero[node], paths[node] = value, path
    return faults


def _epsilon_of(node: Node) -> float | None:
    """The tiny constant, if any, with which the node keeps a value away from zero."""
    match node:
        case ops.Input():  # The host may have applied the epsilon already.
            candidates = list(node.epsilons)
        case ops.Clamp(_, low):
            candidates = [low]
        case ops.Add(ops.ReduceSum(x, axes)) | ops.Maximum(ops.ReduceSum(x, axes)) if is_shifted_exp(x, axes):
            return None  # The denominator of a softmax is at least 1, so an epsilon changes nothing.
        case ops.Add() | ops.Maximum(may_round=False) | ops.Select():
            constants = (x.value for x in node.inputs if isinstance(x, ops.Constant) and x.dtype == F32)
            candidates = [float(np.abs(value).max()) for value in constants]
        case _:
            return None
    return next((value for value in candidates if 0 < value < HALF_TINY), None)


def _passed_on(node: Node, x: Node, value: float) -> float | None:
    """The magnitude of the node when its operand x has this value, if that is known."""
    match node:
        case ops.Movement() | ops.Abs() | ops.Minimum():
            return value
        case ops.Sqrt():
            return math.sqrt(value)
        case ops.Multiply(_, ops.Constant(scalar=float(scale))) if scale:
            return value * abs(scale)
        case ops.Divide(ops.Constant(scalar=float(dividend)), divisor) if dividend and divisor is x:
            return abs(dividend) / value
    return None


def _why_out_of_range(x: Node, user: Node) -> str | None:
    """Why half precision cannot hold the constant x, or the fill of a pad, if it cannot."""
    value = np.array(user.fill) if isinstance(user, ops.Pad) else x.value if isinstance(x, ops.Constant) else None
    if value is None or x.dtype != F32:
        return None
    is_mask = isinstance(user, ops.Add | ops.Attention) and user.is_mask  # Clamping a mask does no harm.
    extreme = max(value.max(), 0 if is_mask else value.min(), key=abs)
    vanishes = isinstance(user, ops.Multiply | ops.Layer) and 0 < abs(extreme) < HALF_TINY
    if vanishes or not abs(extreme) <= HALF_MAX:
        return f"a weight or constant of {extreme:g} is beyond half precision"
    return None
