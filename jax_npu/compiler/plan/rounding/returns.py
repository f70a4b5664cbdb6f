"""Decides which of a region's values the host may use as the device has rounded them.

The yardstick is JAX's default precision on a TPU, which rounds the operands of a dot to bf16 and nothing else. So the
device may compute anything on its way to a dot, but the host takes only the values below, and computes all others from
these in f32. Each rule argues from a bound on the error, or from what it would cost the host.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np

from jax_npu.compiler.hlo.caches.writes import is_plain_set, update_of
from jax_npu.compiler.hlo.groups import EXACT, RECASTS, REDUCTIONS, SCALINGS, SUMS, VIEWS, WRITES
from jax_npu.compiler.hlo.program import Block, Op, after_dots, combines_by, downstream, upstream, viewed
from jax_npu.compiler.hlo.streams import LONGEST_SUM_ON_HOST, carried_ops
from jax_npu.compiler.ir.types import BF16, BOOL, F16, FLOATS, without_repeats

_LINEAR_ONLY_IN_ALL_INPUTS = SUMS | {"concatenate", "select"}
_LINEAR_IN_ONE_INPUT = EXACT | REDUCTIONS | SCALINGS | {"fma", "scatter", "select_and_scatter"}


def returnable(block: Block, ops: Sequence[Op], feeding: Collection[Op], backward: Collection[Op]) -> set[Op]:
    """Those of the device's `ops`, which are in program order, that the host may use. `feeding` ones lead to a dot."""
    after_a_dot = after_dots(block.ops)
    found = {op for op in ops if op.is_dot or op.may_return_rounded}
    found |= _gradients(ops, backward, after_a_dot) | _rounded_by_the_program(block, ops, feeding, backward)
    rounded_anyway = (_costly_to_repeat(ops) | _new_keys_and_values(ops, after_a_dot)).intersection(feeding)
    found |= rounded_anyway - carried_ops(block, backward)

    def is_held_exactly(x: Op) -> bool:
        return x in found or _is_half_literal(x) or (x.dtype not in FLOATS and x not in after_a_dot)

    for op in ops:
        # A reduction's second input is its initial value, such as -inf.
        if _is_exact(op) and all(map(is_held_exactly, op.inputs[:1] if op.name in REDUCTIONS else op.inputs)):
            found.add(op)
    return found


def _is_exact(op: Op) -> bool:
    return op.name in EXACT or (op.name in REDUCTIONS and not _is_sum(op))


def _is_sum(op: Op) -> bool:
    return op.name in REDUCTIONS and combines_by(op) == "add"


def _is_half_literal(op: Op) -> bool:
    """Whether the op is a number that f16 holds exactly, such as the 0 and the 6 of a ReLU6."""
    if (value := viewed(op, RECASTS).literal()) is None or (value := without_repeats(value)).size > 1:
        return False
    with np.errstate(over="ignore"):
        return bool(np.isfinite(value).all() and (value.astype(F16) == value).all())


def _gradients(ops: Sequence[Op], backward: Collection[Op], after_a_dot: Collection[Op]) -> set[Op]:
    """The values of a backward pass that are linear in its dots' results, and the gradients of its biases.

    A TPU's error in a dot's result passes to these in proportion, and f16 rounds eight times as finely. A bias's
    gradient sums what a dot reads, so it is a dot with ones.
    """
    operands = {viewed(x) for op in ops if op.is_dot for x in op.inputs}
    linear: set[Op] = set()
    for op in (op for op in ops if op in backward):
        floats = [x for x in op.inputs if x.dtype != BOOL and not _is_half_literal(x)]
        if op.name in _LINEAR_ONLY_IN_ALL_INPUTS:
            is_linear = bool(floats) and linear.issuperset(floats)
        else:
            is_linear = op.name in _LINEAR_IN_ONE_INPUT and not linear.isdisjoint(floats)
        if is_linear or op.is_dot or (_is_sum(op) and viewed(op.inputs[0], (*VIEWS, "negate")) in operands):
            linear.add(op)
    # In `g * c`, where c follows no dot, the host multiplies: c may not fit f16.
    return {op for op in linear if op.name not in SCALINGS or all(x in after_a_dot for x in op.inputs)}


def _rounded_by_the_program(
    block: Block, ops: Sequence[Op], feeding: Collection[Op], backward: Collection[Op]
) -> set[Op]:
    """The values in bf16 or f16, but for final sums and an optimiser's arithmetic, which need bf16's range."""
    wide = downstream(block.ops, backward).difference(feeding)
    sums: set[Op] = set()
    for op in (op for op in ops if op not in feeding):
        # The sum in a norm or a softmax is not final: it is broadcast over its row again.
        if (op.name == "reduce" and _is_sum(op)) or any(x in sums and x.size >= op.size for x in op.inputs):
            sums.add(op)
    return {op for op in ops if op.dtype in (BF16, F16)} - wide - sums


def _costly_to_repeat(ops: Sequence[Op]) -> set[Op]:
    """The sums for which the host would need many times their size in dots' results.

    They are a residual stream after its first few layers, and sums along the first axis, as in a batch norm.
    """
    dots: dict[Op, frozenset[Op]] = defaultdict(frozenset)  # The nearest dots behind each op.
    found = set()
    for op in ops:
        dots[op] = frozenset([op]) if op.is_dot else frozenset().union(*(dots[x] for x in op.inputs))
        large = [dot.size for dot in dots[op] if dot.size >= op.size]
        is_stream = op.name in SUMS and all(dots[x] and viewed(x).size == op.size for x in op.inputs)
        is_statistic = op.name == "reduce" and 0 in op.ints("dimensions") and op.size > 1
        if (len(large) if is_stream else sum(large) / op.size if is_statistic else 0) > LONGEST_SUM_ON_HOST:
            found.add(op)
    return found


def _new_keys_and_values(ops: Sequence[Op], after_a_dot: Collection[Op]) -> set[Op]:
    """The rows written into an operand of attention, which is taken to be a dot whose operands both follow a dot."""
    operands = (x for op in ops if op.is_dot and all(x in after_a_dot for x in op.inputs) for x in op.inputs)
    caches = upstream(operands, lambda op: op.name not in EXACT | WRITES)
    return {update_of(op) for op in caches if op.name in WRITES and is_plain_set(op)}
