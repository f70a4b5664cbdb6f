"""Finds where an exported model may hold a mask's fill, such as -inf or -1e9, as it is written.

The passes keep attention's fills out of the model. But after the last dot a program also sorts, scales and returns its
masked logits. There the NPU's clamping of a fill to -65504 does no harm, and the CPU device gives just what JAX does.
"""

from collections.abc import Collection, Mapping

import numpy as np

from jax_npu.compiler.hlo.groups import EXPONENTIALS, RECASTS, SCALINGS, SUMS
from jax_npu.compiler.hlo.program import Block, Op, after_dots, combines_by, downstream, upstream, viewed
from jax_npu.compiler.ir.types import F32, FLOATS, without_repeats
from jax_npu.compiler.passes.hostless.masks.splitting import LEAST_FILL


def may_hold_fills(main: Block, known: Mapping[Op, np.ndarray], choices: Collection[Op]) -> set[Op]:
    """The masked logits, and the ops whose values reach a result only by a choice, a maximum or a minimum."""
    by_order = {*choices, *filter(_is_extreme, main.ops)}
    by_value = set(upstream(main.results, by_order.__contains__)) - by_order
    return _masked_logits(main, known) | {op for op in main.ops if op not in by_value and not op.is_dot}


def under_a_temperature(main: Block, known: Mapping[Op, np.ndarray]) -> set[Op]:
    """The masked logits of each softmax that a number scales which is known only at run time.

    The passes would hide a masked logit by subtracting about 60,000, which a low temperature would outweigh.
    """
    rounded, tail = after_dots(main.ops), _tail(main)

    def is_temperature(x: Op) -> bool:
        return x not in rounded and x not in known and viewed(x, RECASTS).shape[-1:] in ((), (1,))

    scaled = (op for op in tail if op.name in SCALINGS and op in rounded and any(map(is_temperature, op.inputs)))
    peaks = filter(_is_extreme, downstream(tail, scaled))
    return _masked_logits(main, known).intersection(upstream(op.inputs[0] for op in peaks))


def _masked_logits(main: Block, known: Mapping[Op, np.ndarray]) -> set[Op]:
    """The ops after the last dot that bring in a fill, and those that follow from them up to an exponential."""

    def is_fill(x: Op) -> bool:
        return x in known and x.dtype in FLOATS and np.abs(without_repeats(known[x]).astype(F32)).max() >= LEAST_FILL

    tail, rounded = _tail(main), after_dots(main.ops)
    # A product is a mask only as in `logits + (1 - mask) * -1e9`. Any other large factor must not be clamped.
    terms = {viewed(x, RECASTS) for op in tail if op.name in SUMS and op in rounded for x in op.inputs}
    masks = {op for op in terms if op.name == "multiply" and op not in rounded}
    masking = (op for op in tail if (op in masks or op.name in ("select", *SUMS)) and any(map(is_fill, op.inputs)))
    filled = downstream((op for op in tail if op.name not in EXPONENTIALS), masking)
    return filled | {op for op in tail if not filled.isdisjoint(op.inputs)}


def _tail(main: Block) -> list[Op]:
    before_a_dot = set(upstream(op for op in main.ops if op.is_dot))
    return [op for op in main.ops if op not in before_a_dot]


def _is_extreme(op: Op) -> bool:
    return op.name == "reduce" and combines_by(op) in ("maximum", "minimum")
