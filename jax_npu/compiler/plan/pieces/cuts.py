"""Finds where a device graph is narrow, as it is between two layers of a model, and cuts it there into segments."""

from bisect import bisect_left
from collections import defaultdict
from itertools import accumulate

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.graph import nodes_of, walk
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import F32

# A place is *narrow* if only one value passes it. Values that all layers share, such as a mask or an encoder's output,
# do not count. They are those that are read at this many depths or more, or that live across this share of the dots.
_MANY_DEPTHS, _LONG_LIFE = 3, 1 / 3


def segments_of(outputs: list[Node]) -> list[list[Node]]:
    """The dots and all nodes that depend on a dot, in segments that can run in turn.

    Any other node, such as a view of a mask, is cheap. It is left out, and each segment that reads it computes it.
    """
    order, depths = nodes_of(outputs), dict[Node, int]()  # The most dots on a path from an input to each node.
    for node in order:
        if isinstance(node, ops.Input) or not depths.keys().isdisjoint(node.inputs):
            depths[node] = max((depths.get(x, 0) for x in node.inputs), default=0) + _is_dot(node)

    def deepest_first(nodes: list[Node] | tuple[Node, ...]) -> list[Node]:
        return sorted((x for x in nodes if x in depths), key=lambda x: -depths[x])

    # The *trunk* is what the deepest output needs, with each node as late as it can be. A *place* is an index into it.
    # Any other node, such as a cache's new row, takes the place of its last operand.
    trunk = walk(deepest_first(outputs)[:1], lambda node: deepest_first(node.inputs))
    places = {node: place for place, node in enumerate(trunk)}
    for node in order:
        if depths.get(node) and node not in places:
            places[node] = max((places.get(x, 0) for x in node.inputs), default=0)

    cuts = _narrow_places(trunk, places, depths)
    segments: list[list[Node]] = [[] for _ in range(len(cuts) + 1)]
    at_cuts = {trunk[place] for place in cuts}
    for node in order:
        if depths.get(node) or node in at_cuts:
            segments[bisect_left(cuts, places[node])].append(node)
    return [segment for segment in segments if segment]


def _narrow_places(trunk: list[Node], places: dict[Node, int], depths: dict[Node, int]) -> list[int]:
    """The places to cut after: the first and the last narrow one between each two dots."""
    dots, last_reads = list(accumulate(map(_is_dot, trunk))), dict(places)
    read_at: dict[Node, set[int]] = defaultdict(set)
    for node, place in places.items():
        for x in places.keys() & node.inputs:
            last_reads[x] = max(last_reads[x], place)
            read_at[x].add(depths[node])
    passing = [0] * (len(trunk) + 1)  # Its running sum is the number of earlier values that pass each place.
    for node, place in places.items():
        last = last_reads[node]
        if last > place and len(read_at[node]) < _MANY_DEPTHS and dots[last] - dots[place] <= _LONG_LIFE * dots[-1]:
            passing[place + (node is trunk[place])] += 1
            passing[last] -= 1
    counts = zip(trunk, accumulate(passing), strict=False)
    narrow = [place for place, (node, count) in enumerate(counts) if not count and node.inputs and node.dtype == F32]
    first, last_before = ({dots[place]: place for place in each} for each in (reversed(narrow), narrow))
    return sorted({*first.values(), *last_before.values()})


def _is_dot(node: Node) -> bool:
    return isinstance(node, ops.Layer | ops.Attention)
