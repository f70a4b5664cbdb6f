"""Lets a softmax over a varying axis take one select, on its scores, just as one with a user's mask does.

Its maximum needs scores whose padding is -inf. Those also serve the steps after it: `-inf - max` is -inf, the exp of
that is 0, and `0 / sum` is 0. So neither the sum nor the dot with the values needs a select for the weights. Such a
step gives NaN instead if the maximum is -inf or the sum is 0, but then it does so for the row's real entries too.
"""

import math
from collections import defaultdict
from typing import Any

import jax.numpy as jnp
from jax.extend import core

from jax_npu.buckets.rules.table import Op, Write

_APPLIED_BY = {"reduce_max": "sub", "reduce_sum": "div"}  # As in `x - max(x)` and `x / sum(x)`.
_COPIES = "convert_element_type", "stop_gradient", "transpose"  # `vmap` puts transposes inside a softmax.
# Ops between a reduction and its use. `max` applies jnp.max's `initial`, and
# `select_n` replaces a maximum that is not finite.
_AFTER_A_REDUCTION = "broadcast_in_dim", "max", "reshape", "select_n", *_COPIES


def shifts_in(jaxpr: Any) -> set[core.Var]:
    """Each m of an `exp(x - m)`, and what that is made from, back to a maximum."""
    exponents, shifts = set[core.Var](), set[core.Var]()
    for equation in reversed(jaxpr.eqns):
        name, inputs = equation.primitive.name, [x for x in equation.invars if isinstance(x, core.Var)]
        if name == "exp":
            exponents.update(inputs)
        elif name == "sub" and equation.outvars[0] in exponents:
            shifts.update(inputs[-1:])
        elif name != "reduce_max" and not shifts.isdisjoint(equation.outvars):
            shifts.update(inputs)
    return shifts


def normalisations_in(jaxpr: Any) -> set[core.Var]:
    """Each `x - max(x)` and `x / sum(x)`. Another divisor could be 0, and so make NaN of the padding alone."""
    originals, found = dict[core.Var, core.Var](), set[core.Var]()
    reductions = defaultdict[core.Var, set[tuple[str, core.Var]]](set)  # For `sum(x)` or a copy of it, ("div", x).
    for equation in jaxpr.eqns:
        name, inputs = equation.primitive.name, [x for x in equation.invars if isinstance(x, core.Var)]
        if not inputs or len(equation.outvars) != 1:
            continue
        result, first = equation.outvars[0], originals.get(inputs[0], inputs[0])
        if name in _COPIES:
            originals[result] = first
        if name in _APPLIED_BY:
            reductions[result] = {(_APPLIED_BY[name], first)}
        elif name in _AFTER_A_REDUCTION:
            reductions[result] = {each for x in inputs for each in reductions[x]}
        elif (name, first) in reductions[inputs[-1]]:
            found.add(result)
    return found


def written(op: Op, operands: list[Any], write: Write) -> Any:
    """The op's results. Notes what their padding holds, if that follows from the first operand's."""
    twin = op.padding.twin_of(operands[0]) if operands else None
    if not twin or not (after := _padding_after(op, *twin[:2])):
        return write(op, *operands)
    on_twin = write(op, twin[2], *operands[1:])
    # Zeros harm no other reader, but -inf could make a NaN in the padding.
    result = on_twin if after[1] == 0 else write(op, *operands)
    op.padding.note_twin(result, *after, on_twin)
    return result


def _padding_after(op: Op, axis: int, fill: float) -> tuple[int, float] | None:
    """The result's axis and what its padding holds, if this axis of the first operand has `fill`."""
    shape, result = op.shapes[0], op.results[0] if op.results else ()
    match op.name:
        case "sub" | "div" if fill == (0 if op.name == "div" else -math.inf):
            is_one_for_the_row = not op.shapes[1] or op.shapes[1][axis] == 1
            return (axis, fill) if is_one_for_the_row and op.is_in_a_softmax else None
        case "exp" if fill == -math.inf:
            return axis, 0
        case "convert_element_type" if fill == 0 and jnp.issubdtype(op.params["new_dtype"], jnp.floating):
            return axis, 0
        case "stop_gradient" if fill == 0:
            return axis, 0
        case "transpose":
            return op.params["permutation"].index(axis), fill
        case "broadcast_in_dim" if fill == 0:
            return op.params["broadcast_dimensions"][axis], 0
        case "reshape" | "squeeze" if fill == 0 and (op.name == "squeeze" or op.params["dimensions"] is None):
            places = [(math.prod(result[:i]), size) for i, size in enumerate(result)]
            own = math.prod(shape[:axis]), shape[axis]
            return (places.index(own), 0) if own in places else None
    return None
