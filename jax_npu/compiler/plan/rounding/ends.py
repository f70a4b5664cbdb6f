"""Finds what the host makes of a region's results, so that a check can judge what the user gets.

A logarithm or a sine on the host magnifies errors that are small in the region's own results.
"""

from collections.abc import Collection, Sequence

from jax_npu.compiler.hlo.groups import JUMPS, SPLICES, VIEWS
from jax_npu.compiler.hlo.program import Block, Op, with_sources
from jax_npu.compiler.ir.graph import walk
from jax_npu.compiler.ir.types import F16, F32, FLOATS
from jax_npu.compiler.plan.region import Region

_MOVES = (*VIEWS, *SPLICES, "convert", "gather", "scatter")
_MAGNIFYING = ("divide", "log", "log2", "power", "rsqrt", "sqrt")


def follow_results(block: Block, steps: Sequence[Op | Region], backward: Collection[Op]) -> None:
    """Gives each region among the block's `steps` its `ends` and `magnified`, and the `extras` that the ends need."""
    pure = {step for step in steps if isinstance(step, Op) and _is_pure(step)}
    for place, region in enumerate(steps):
        if isinstance(region, Region):
            region.ends, rerun = _ends(region, block, steps[place + 1 :], backward), pure.difference(region.operands)
            region.magnified = _magnified(region, rerun)
            region.extras += _sources(region, rerun)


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
        elif followed.isdisjoint(step.inputs) or _tests_for_nan(step):
            continue
        elif _is_smooth(step) and (step in backward or not any(x in backward for x in followed & {*step.inputs})):
            followed.add(step)
        else:
            used += step.inputs
            not_followed.add(step)

    # Values are judged before they are moved, so that no other data hides their error, as in a cache.
    computed = followed.difference(region.results)
    last = walk(used, lambda op: op.inputs if op in computed and op.name in _MOVES else ())
    return [op for op in last if op in computed and op.name not in _MOVES and op.dtype.kind == "f"]


def _magnified(region: Region, rerun: Collection[Op]) -> set[Op]:
    """The results whose least values matter, since they reach a logarithm, a root or a divisor on the host."""
    after = [op for op in walk(region.ends, lambda op: op.inputs if op in rerun else ()) if op in rerun]
    operands = [op.inputs[op.name == "divide"] for op in after if op.name in _MAGNIFYING]
    # An exponential makes 1 of any small value, as in a softmax.
    return set(walk(operands, lambda op: op.inputs if op in rerun and op.name != "exponential" else ())) & {
        *region.results
    }


def _sources(region: Region, rerun: Collection[Op]) -> list[Op]:
    """What the ends need beyond the region's ports. The check reruns the host's ops, so no call stores more for it."""
    given = {*region.operands, *region.results}
    needed = walk(region.ends, lambda op: op.inputs if op in rerun else ())
    return [op for op in needed if op not in rerun and op not in given]


def _is_pure(op: Op) -> bool:
    """Whether a check can run the op again, on operands that the plugin can hand over."""
    is_opaque = bool(op.blocks) or op.has_effect or op.name in ("call", "custom_call", "result")
    return not is_opaque and all(x.dtype in FLOATS or (x.dtype and x.dtype.kind != "V") for x in (op, *op.inputs))


def _tests_for_nan(op: Op) -> bool:
    """Such a test, as in `softplus` or `logsumexp`, is no choice that rounding could tip."""
    return op.name == "is_finite" or (op.name == "compare" and op.inputs[0] is op.inputs[1])


def _is_smooth(op: Op) -> bool:
    return op.dtype.kind in "fc" and op.dtype != F16 and op.name not in (*JUMPS, "remainder")
