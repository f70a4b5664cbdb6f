"""Decides whether a region starts in pieces, and which neighbouring segments of its graph make one piece."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

from jax_npu.compiler.ir.copies import Compressions
from jax_npu.compiler.plan import cost
from jax_npu.compiler.plan.pieces.chain import Chain, wired
from jax_npu.compiler.plan.pieces.cuts import segments_of
from jax_npu.compiler.plan.pieces.steps import kinds_of, part_of_input, steps_of
from jax_npu.compiler.plan.region import Region

_LEAST_SHARE_SPARED = 1 / 3  # Of the whole's compile time. A busy region compiles the whole too, so less would not pay.
_SECONDS_A_LAUNCH = 0.03  # The cost of one more launch in each call, summed over the calls until the whole takes over.


def chain_of(region: Region, compressions: Compressions) -> Chain | None:
    """The region in pieces, or None unless they would spare a long compile and their launches cost little."""
    if cost.compile_seconds(region.nodes) < cost.LONG_COMPILE_SECONDS:
        return None
    segments = segments_of(region.outputs)
    if len(segments) < 2 or any(not node.inputs or part_of_input(node) for node in region.outputs):
        return None
    computed = {node for segment in segments for node in segment}
    segments[-1] += [node for node in region.outputs if node not in computed]

    bodies = [steps_of(segment, computed, compressions) for segment in segments]
    kinds = kinds_of(bodies)
    seconds = {
        kind: cost.compile_seconds(x.node for x in body if x.operands) for kind, body in zip(kinds, bodies, strict=True)
    }

    def compile_seconds(runs: list[slice]) -> float:
        return sum(
            cost.SECONDS_OF_ANY_COMPILE + sum(map(seconds.__getitem__, run)) for run in {(*kinds[x],) for x in runs}
        )

    most = cost.most_launches(region.nodes, region.target)
    choices = (runs for runs in _groupings(kinds) if len(runs) <= most)
    if not (runs := min(choices, key=lambda runs: compile_seconds(runs) + _SECONDS_A_LAUNCH * len(runs), default=None)):
        return None
    whole = compile_seconds([slice(None)])
    if whole - compile_seconds(runs) < max(cost.LONG_COMPILE_SECONDS, _LEAST_SHARE_SPARED * whole):
        return None
    joined = [[node for segment in segments[run] for node in segment] for run in runs]
    return wired(region, [steps_of(nodes, computed, compressions) for nodes in joined], compressions)


def _groupings(kinds: list[int]) -> Iterator[list[slice]]:
    """Ways to join neighbouring segments into pieces, given each segment's kind.

    The first joins two kinds if they never occur apart. The others cut before, or after, every segment of one kind.
    For the kinds 0 1 2 1 2 3, the first is 0|12|12|3, and a cut before each 2 gives 01|21|23.
    """
    after, before = defaultdict(set), defaultdict(set)
    for a, b in pairwise([-1, *kinds, -1]):
        after[a].add(b)
        before[b].add(a)
    places = range(1, len(kinds))
    choices = [[i for i in places if len(after[kinds[i - 1]]) > 1 or len(before[kinds[i]]) > 1]]
    choices += ([i for i in places if kinds[i - side] == kind] for kind in sorted({*kinds}) for side in (0, 1))
    for cuts in choices:
        yield [slice(*ends) for ends in pairwise([0, *cuts, len(kinds)])]
