"""Finds what the host makes of a region's results, so that a check can judge what the user gets.

A logarithm or a sine on the host magnifies errors that are small in the region's own results.
"""

from collections.abc import Collection, Sequence

from jax_npu.compiler.hlo.groups import JUMPS, MOVES, ROOTS
from jax_npu.compiler.hlo.program import Block, Op, upstream, with_sources
from jax_npu.compiler.ir.types import F16, F32, FLOATS
from jax_npu.compiler.plan.region import Region

_MAGNIFYING = ROOTS | {"divide", "log", "log2"}  # Near zero, these magnify an error in their input or divisor.


def follow_results(block: Block, steps: Sequence[Op | Region], backward: Collection[Op]) -> None:
    """Gives each region among the block's `steps` its `ends` and `magnified`, and the `extras` that the ends need."""
    pure = {step for step in steps if isinstance(step, Op) and _is_pure(step)}
    for place, region in enumerate(steps):
        if isinstance(region, Region):
            region.ends = _ends(region, block, steps[place + 1 :], backward)
            _trace_back(region, pure.difference(region.operands))


def _ends(region: Region, block: Block, later: Sequence[Op | Region], backward: Collection[Op]) -> list[Op]:
    """The last values that follow smoothly from the region's f32 results.

    They end at the next region, at the end of the block, at a discrete choice, and at a finished gradient, since an
    optimiser such as Adam makes a step of any sign.
    """
    followed = {op for op in region.results if op.dtype == F32}
    not_followed = set(region.results) - followed
    used = list(block.results)
    for step in later:
        if isinstance(step, Region):
            used += (x for op in step.inputs for x in with_sources(op))
            not_followed.update(step.results)
        elif not _is_pure(step) or not not_followed.isdisjoint(step.inputs):
            # The arms of a choice are not judged: `where(x > 0, log(x), 0)` drops the NaNs that rounding may make.
            used += step.inputs if step.name != "select" else ()
            not_followed.add(step)
        elif followed.isdisjoint(step.inputs) or step.tests_for_nan:
            continue
        elif _is_smooth(step) and (step in backward or not any(x in backward for x in followed & {*step.inputs})):
            followed.add(step)
        else:
            used += step.inputs
            not_followed.add(step)

    # Of `cache.at[i].set(row)`, the end is the row. In the whole cache, the other rows would hide its error.
    computed = followed.difference(region.results)
    last = upstream(used, lambda op: op not in computed or op.name not in MOVES)
    return [op for op in last if op in computed and op.name not in MOVES and op.dtype.kind == "f"]


def _trace_back(region: Region, rerun: set[Op]) -> None:
    """Follows the ends back through the host's ops that a check can `rerun`, so that no call has to store them."""
    needed, ports = upstream(region.ends, lambda op: op not in rerun), {*region.operands, *region.results}
    region.extras += [op for op in needed if op not in rerun and op not in ports]
    operands = [op.inputs[op.name == "divide"] for op in needed if op in rerun and op.name in _MAGNIFYING]
    # An exponential makes 1 of any small value, as in a softmax.
    sources = upstream(operands, lambda op: op not in rerun or op.name == "exponential")
    region.magnified = set(sources).intersection(region.results)


def _is_pure(op: Op) -> bool:
    """Whether a check can run the op again, on operands that the plugin can hand over."""
    is_opaque = bool(op.blocks) or op.has_effect or op.name in ("call", "custom_call", "result")
    return not is_opaque and all(x.dtype in FLOATS or (x.dtype and x.dtype.kind != "V") for x in (op, *op.inputs))


def _is_smooth(op: Op) -> bool:
    return op.dtype.kind in "fc" and op.dtype != F16 and op.name not in (*JUMPS, "remainder")
