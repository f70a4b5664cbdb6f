"""Searches and sorts in an exported model: `argmax`, `top_k` and `sort`."""

from typing import Any

from jax.extend.mlir.dialects import stablehlo as hlo

from jax_npu.compiler.hlo.program import Op
from jax_npu.compiler.ir.builders import reshape
from jax_npu.compiler.ir.hostless_ops import TakeAlongAxis, TopK
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.ordering import along, sort_keys, stable_order
from jax_npu.compiler.lowering.hostless.integers import ordered
from jax_npu.compiler.lowering.hostless.rules import lowers_without_host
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


def _in_order(
    op: Op, node: Operands, axis: int, count: int, is_rising: bool, nan_is_first: bool, is_stable: bool
) -> Node:
    """The positions, along the axis, of the op's first `count` elements in that order.

    A stable order costs several searches. It is not needed to pick the op's own values.
    """
    keys = sort_keys(ordered(node(op), op.dtype), is_rising, nan_is_first)
    return along([axis], lambda rows: (stable_order if is_stable else TopK)(rows, count), keys)


@lowers_without_host("reduce")
def _argmax(op: Op, node: Operands) -> Node | None:
    reduce = op.holder
    first, *rest = _steps(reduce)
    if len(reduce.types) != 2 or first not in ("GT", "LT") or rest != _REST_OF_ARGMAX:
        return None
    (x, counts, *_), (axis, *others) = reduce.inputs, reduce.ints("dimensions")
    if others or counts.name != "iota" or counts.attribute("iota_dimension").value != axis:
        return None
    positions = _in_order(x, node, axis, 1, is_rising=first == "LT", nan_is_first=True, is_stable=bool(op.index))
    return reshape(positions if op.index else along([axis], TakeAlongAxis, node(x), positions), op.shape)


@lowers_without_host("top_k")
def _top_k(op: Op, node: Operands) -> Node:
    (x,), axis = op.holder.inputs, len(op.shape) - 1
    positions = _in_order(x, node, axis, op.shape[axis], is_rising=False, nan_is_first=True, is_stable=bool(op.index))
    return positions if op.index else along([axis], TakeAlongAxis, node(x), positions)


@lowers_without_host("sort")
def _sort(op: Op, node: Operands) -> Node | None:
    """Lowers a sort as `lax.sort` writes it. Its keys are the first operands, which are those that it compares."""
    sort = op.holder
    is_read = [bool(list(x.uses)) for x in sort.operation.regions[0].blocks[0].arguments][::2]
    keys, axis = sort.inputs[: sum(is_read)], sort.attribute("dimension").value
    if _steps(sort).count("LT") != len(keys) or not all(is_read[: len(keys)]):
        return None
    length, is_stable = op.shape[axis], len(keys) > 1 or op.index > 0
    order = _in_order(keys[-1], node, axis, length, is_rising=True, nan_is_first=False, is_stable=is_stable)
    for key in keys[-2::-1]:
        values = sort_keys(ordered(node(key), key.dtype), is_rising=True, nan_is_first=False)
        order = along(
            [axis],
            lambda rows, order: TakeAlongAxis(order, stable_order(TakeAlongAxis(rows, order), length)),
            values,
            order,
        )
    return along([axis], TakeAlongAxis, node(sort.inputs[op.index]), order)
