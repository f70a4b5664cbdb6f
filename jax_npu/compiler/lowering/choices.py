"""Searches, sorts and exact reductions in an exported model, such as `argmax`, `top_k`, `cumsum` and `any`."""

from typing import Any

import numpy as np
from jax.extend.mlir.dialects import stablehlo as hlo

from jax_npu.compiler.hlo.program import Op, combines_by
from jax_npu.compiler.ir import builders, ops
from jax_npu.compiler.ir import exact_builders as exact
from jax_npu.compiler.ir.builders import elementwise, reshape
from jax_npu.compiler.ir.exact_builders import along, sort_keys, stable_order
from jax_npu.compiler.ir.exact_ops import Pick, RunningSum
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import BOOL, long_axes
from jax_npu.compiler.lowering.contraction import padding_of
from jax_npu.compiler.lowering.exact import holder_of, lowers_exactly
from jax_npu.compiler.lowering.integers import ordered, wrapped
from jax_npu.compiler.lowering.rules import Operands

# The reducer of `jnp.argmax` and `jnp.argmin`, after its first comparison. NaN wins, and then the lower index.
_REST_OF_ARGMAX = ["NE", "or", "EQ", "LT", "and", "or", "select", "select", "return"]


def _steps(op: Op) -> list[str]:
    """The ops of a reducer or a comparator, each by its name, or a comparison by its direction."""

    def name_of(step: Any) -> str:
        if step.name != "stablehlo.compare":
            return step.name.removeprefix("stablehlo.")
        return hlo.ComparisonDirectionAttr(step.attributes["comparison_direction"]).value

    return [name_of(view.operation) for view in op.operation.regions[0].blocks[0]]


def _in_order(op: Op, node: Operands, axis: int, count: int, is_rising: bool, nan_is_first: bool) -> Node:
    """The positions, along the axis, of the op's first `count` elements in that order."""
    keys = sort_keys(ordered(node(op), op.dtype), is_rising, nan_is_first)
    return along([axis], lambda rows: stable_order(rows, count), keys)


@lowers_exactly("reduce")
def _argmax(op: Op, node: Operands) -> Node | None:
    reduce = holder_of(op)
    first, *rest = _steps(reduce)
    if len(reduce.types) != 2 or first not in ("GT", "LT") or rest != _REST_OF_ARGMAX:
        return None
    (x, counts, *_), (axis, *others) = reduce.inputs, reduce.ints("dimensions")
    if others or counts.name != "iota" or counts.attribute("iota_dimension").value != axis:
        return None
    positions = _in_order(x, node, axis, 1, is_rising=first == "LT", nan_is_first=True)
    return reshape(positions if op.index else along([axis], Pick, node(x), positions), op.shape)


@lowers_exactly("top_k")
def _top_k(op: Op, node: Operands) -> Node:
    (x,), axis = holder_of(op).inputs, len(op.shape) - 1
    positions = _in_order(x, node, axis, op.shape[axis], is_rising=False, nan_is_first=True)
    return positions if op.index else along([axis], Pick, node(x), positions)


@lowers_exactly("sort")
def _sort(op: Op, node: Operands) -> Node | None:
    """Lowers a sort by one key, as `jnp.sort` and `jnp.argsort` write it."""
    sort = holder_of(op)
    others = list(sort.operation.regions[0].blocks[0].arguments)[2:]
    if _steps(sort)[-2] != "LT" or any(list(x.uses) for x in others):
        return None
    axis = sort.attribute("dimension").value
    positions = _in_order(sort.inputs[0], node, axis, op.shape[axis], is_rising=True, nan_is_first=False)
    return along([axis], Pick, node(sort.inputs[op.index]), positions)


@lowers_exactly("reduce")
def _reduce(op: Op, node: Operands) -> Node | None:
    """Reduces integers or booleans, or takes an extreme of floats that has its own initial value."""
    if op.name != "reduce":
        return None
    (x, initial), axes, name = map(node, op.inputs), op.ints("dimensions"), combines_by(op)
    if not axes:
        return None
    initial = builders.with_rank(initial, x.rank)
    if op.dtype == BOOL and name in ("and", "or"):
        reduction, logic = (ops.ReduceMax, ops.LogicalOr) if name == "or" else (ops.ReduceMin, ops.LogicalAnd)
        flags = reduction(elementwise(ops.ToFloat, x), tuple(sorted(axes)))
        result = elementwise(logic, elementwise(ops.Greater, flags, 0), initial)
    elif op.is_integer and name == "add":  # OpenVINO's own sum rounds integers to f32.
        total = along(axes, lambda rows: builders.narrow(RunningSum(rows), 1, rows.shape[1] - 1, rows.shape[1]), x)
        result = wrapped(exact.add(total, initial), op.dtype)
    elif op.is_integer and name in ("maximum", "minimum"):
        found = exact.extreme(ordered(x, op.dtype), axes, is_least=name == "minimum")
        result = ordered(getattr(exact, name)(found, ordered(initial, op.dtype)), op.dtype)
    else:
        return None
    return reshape(result, op.shape)


@lowers_exactly("reduce_window")
def _cumulative_sum(op: Op, node: Operands) -> Node | None:
    if op.name != "reduce_window" or combines_by(op) != "add" or op.dtype == BOOL:
        return None
    (x, initial), window = op.inputs, op.ints("window_dimensions")
    steps = op.ints("window_strides") + op.ints("base_dilations") + op.ints("window_dilations")
    if len(axes := long_axes(window)) != 1 or set(steps) - {1} or x.shape != op.shape:
        return None
    (axis,), pads = axes, padding_of(op, len(window))
    length = x.shape[axis]
    if window[axis] != length or np.count_nonzero(pads) != 1 or node.scalar(initial, "initial value"):
        return None
    flipped = [axis] if pads[axis][1] else []
    sums = builders.reverse(along(axes, RunningSum, builders.reverse(node(x), flipped)), flipped)
    return wrapped(sums, op.dtype) if op.is_integer else sums
