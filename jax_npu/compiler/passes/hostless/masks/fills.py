"""Computes in half precision what the host would compute in f32 from a mask with fills such as -1e9 or -inf.

Each element of a mask has a *level*: 0, a fill, or a sum of fills. A softmax needs only the order of the levels in a
row, so the model holds their ranks. For `where(seen, scores, -1e9)` the rank is `seen` itself, and the mask becomes
`(seen - max(seen)) * step`, with a step that hides any score and that half precision can hold.
"""

import numpy as np

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import add, elementwise, multiply, reduce_max, subtract, unbroadcast
from jax_npu.compiler.ir.graph import nodes_of, rewrite
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import F32, Axes
from jax_npu.compiler.passes.hostless.masks.cases import Index, Table, combined, holds, largest, looked_up, ranked
from jax_npu.compiler.passes.hostless.masks.splitting import Splitter, apart, fold_of, may_hold_fills, without_bias
from jax_npu.compiler.passes.normalise import simplify
from jax_npu.compiler.passes.precision import guards, masks

_LOWEST = float(np.finfo(F32).min)


def shifted(mask: Node, unscaled: Node, axes: Axes, lowest: float) -> tuple[Node, Node]:
    """The mask, shifted so that each row's peak is 0, and a factor for the row's scores: 0 where f32 would absorb them.

    A row of nothing but -inf is NaN in both, as in JAX.
    """
    mask, unscaled = map(unbroadcast, _simplified(mask, unscaled))
    if isinstance(mask, ops.Constant):
        return masks.shifted_in_f32(mask, unscaled, axes, lowest)
    splitter = Splitter(input_fills=(_input_fill(mask),))
    peaks = largest(splitter[unscaled].level, unscaled, axes)
    factor = looked_up(peaks.map(lambda peak: abs(peak) < masks.ABSORBING), unscaled)

    level, bias, rest = apart(Splitter(input_fills=())[mask], mask)
    if level.entries.any():
        level, bias, rest = apart(splitter[mask], mask)
    levels, ((rank, start),) = ranked(level, mask)
    peak = reduce_max(rank, axes)
    is_nan = holds(Table(~np.isfinite(levels), (Index(peak, start),)), mask)
    peak, factor = (elementwise(ops.Select, is_nan, np.nan, x) for x in (peak, factor))
    gaps = np.diff(levels[np.isfinite(levels)].astype(np.float64))
    result = multiply(subtract(rank, peak), gaps.min(initial=-lowest / max(len(levels) - 1, 1)))
    if len(levels) == 1 and any(map(may_hold_fills, nodes_of([bias]))):
        # The only fills come from an input. Raising -inf to the lowest float keeps `mask - peak` from being NaN.
        result = elementwise(ops.Maximum, masks.minus_peak(elementwise(ops.Maximum, bias, _LOWEST), axes), lowest)
    elif bias.scalar != 0:
        result = masks.minus_peak(add(bias, result), axes)
    result, factor = _simplified(add(result, rest), factor)
    return result, factor


def row_totals(total: Node, peak: Node) -> Node:
    """Rewrites `total` without large constants. It is what a guarded softmax's rows sum to, given the mask's `peak`."""
    if isinstance(total, ops.Constant):
        return total

    def tabulated(*input_fills: float) -> Table:
        splitter, known = Splitter(input_fills), {peak}
        if isinstance(peak, ops.ReduceMax):  # No guard acts on a row that has a score, so the bias does not count.
            (mask,) = _simplified(peak.x)
            splitter.masks[peak] = without_bias(largest(splitter[mask].level, mask, peak.axes), peak)
        for x in nodes_of([total]):
            if not known.isdisjoint(x.inputs):
                known.add(x)
                if isinstance(x, ops.Comparison):
                    splitter.masks[x] = without_bias(combined(fold_of(x), *map(splitter.table, x.inputs)), x)
        return splitter.table(total)

    # In f16, an input's -1e9 and -inf look alike. Both count as -inf, unless that would make the row NaN.
    totals = tabulated(fill := _input_fill(peak), -np.inf)
    return looked_up(tabulated(fill) if np.isnan(totals.entries).any() else totals, total)


def _input_fill(mask: Node) -> float:
    """What a fill in an input is taken to be: the same as the program's own, if that has one."""
    own = (float(x.value.min()) for x in nodes_of([mask]) if isinstance(x, ops.Constant) and x.dtype == F32)
    fills = [fill for fill in own if -np.inf < fill < -masks.ABSORBING and fill != F32.type(guards.EMPTY)]
    return max(fills, default=_LOWEST)


def _simplified(*nodes: Node) -> list[Node]:
    return rewrite([*nodes], *simplify.RULES)
