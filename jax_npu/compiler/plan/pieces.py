"""Cuts a region that repeats itself into pieces, so that Intel's compiler gets each kind of piece only once.

The pieces are cut from the finished graph. So they compute what the whole does, from the same device copies.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import unviewed
from jax_npu.compiler.ir.copies import Compression, copies_of
from jax_npu.compiler.ir.graph import walk
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import F32, FLOATS, Shape
from jax_npu.compiler.ir.wiring import Launch, Wiring
from jax_npu.compiler.passes import meaning
from jax_npu.compiler.plan import cost
from jax_npu.compiler.plan.cuts import segments_of
from jax_npu.compiler.plan.region import Region

Compressions = Mapping[Node, Compression]

_LEAST_SHARE_SPARED = 1 / 3  # The whole is compiled too if the function gets hot, so the pieces must be well ahead.
_SECONDS_A_LAUNCH = 0.03  # What one more launch costs in the calls before the whole takes over.
_PAGE = 2048  # In elements of f16. The NPU reads in place only what starts on a page.
# These take a port in place of a constant. Intel's compiler needs others, such as a convolution's kernel, laid out.
_TAKE_PORTS = ops.Add | ops.Attention | ops.Broadcast | ops.Matmul | ops.Multiply | ops.Subtract


class Piece(NamedTuple):
    region: Region  # Only its graph is the piece's own.
    compressions: Compressions


class Chain(NamedTuple):
    pieces: list[Piece]
    constants: list[np.ndarray]  # Those that differ between the launches of a piece.
    wiring: Wiring


class _Step(NamedTuple):
    """A node of a segment. Equal segments have equal keys, in the same order."""

    node: Node
    operands: tuple[int, ...]  # The numbers of earlier steps. A value from outside has none.
    key: object


@dataclass(frozen=True)
class _Port:
    """The source of a piece's input."""

    step: int
    shape: Shape
    dtype: np.dtype
    is_transposed: bool  # A matmul takes its weights by rows.


def chain_of(region: Region, compressions: Compressions) -> Chain | None:
    """The region in pieces, or None unless they would spare a long compile and their launches cost little."""
    if cost.compile_seconds(region.nodes) < cost.LONG_COMPILE_SECONDS:
        return None
    segments = segments_of(region.outputs)
    if len(segments) < 2 or any(not node.inputs or _part_of_input(node) for node in region.outputs):
        return None
    computed = {node for segment in segments for node in segment}
    segments[-1] += [node for node in region.outputs if node not in computed]

    bodies = [_steps(segment, computed, compressions) for segment in segments]
    kinds = _kinds(bodies)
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
    return _chain(region, [_steps(nodes, computed, compressions) for nodes in joined], compressions)


def _kinds(bodies: list[list[_Step]]) -> list[int]:
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(tuple((x.key, x.operands) for x in body), len(numbers)) for body in bodies]


def _groupings(kinds: list[int]) -> Iterator[list[slice]]:
    """Ways to join neighbouring segments: those that only ever come together, or all from one of a kind to the next."""
    after, before = defaultdict(set), defaultdict(set)
    for a, b in pairwise([-1, *kinds, -1]):
        after[a].add(b)
        before[b].add(a)
    places = range(1, len(kinds))
    choices = [[i for i in places if len(after[kinds[i - 1]]) > 1 or len(before[kinds[i]]) > 1]]
    choices += ([i for i in places if kinds[i - side] == kind] for kind in sorted({*kinds}) for side in (0, 1))
    for cuts in choices:
        yield [slice(*ends) for ends in pairwise([0, *cuts, len(kinds)])]


def _steps(segment: list[Node], computed: set[Node], compressions: Compressions) -> list[_Step]:
    """`computed` has the nodes of all segments. Each use of a constant is a step, since two may be equal by chance."""
    own, read = set(segment), {x for node in segment for x in node.inputs}

    def is_port(node: Node) -> bool:
        return (node in computed and node not in own) or bool(_part_of_input(node))

    steps, numbers = list[_Step](), dict[Node, int]()
    for node in walk((x for x in segment if x not in read), lambda x: () if is_port(x) else x.inputs):
        compression, operands = compressions.get(node), []
        key: object
        if isinstance(node, ops.Constant):
            continue
        if is_port(node):
            key = node.shape, node.dtype, _port_type(node)
        elif isinstance(node, ops.Resident):
            key = node.shape, compression, *((x.integers, x.dtype) for x in copies_of(node, compression))
        else:
            key = type(node), compression, *(getattr(node, name) for name in node.attribute_fields)
            for x in node.inputs:
                if isinstance(x, ops.Constant):
                    may_differ = isinstance(node, _TAKE_PORTS) and x.dtype == F32 and not (x.integers or compression)
                    numbers[x] = len(steps)
                    steps.append(_Step(x, (), x.shape if may_differ else _value_key(x)))
                operands.append(numbers[x])
        numbers[node] = len(steps)
        steps.append(_Step(node, tuple(operands), key))
    return steps


def _value_key(node: Node) -> Hashable:
    """The passes have made one node of equal constants, except for small ones that they add last."""
    return (
        (node.shape, node.dtype, node.value.tobytes()) if isinstance(node, ops.Constant) and node.size <= 64 else node
    )


def _port_type(node: Node) -> np.dtype:
    """A frame crosses as bytes, although its node has floats."""
    return node.source.dtype if isinstance(node, ops.Input) and node.source.dtype not in FLOATS else node.dtype


def _part_of_input(node: Node) -> tuple[ops.Input, int, int] | None:
    """If the node is an input or an equal part of one, as a layer of a stacked cache is: the input, part and parts."""
    if isinstance(node, ops.Input):
        return node, 0, 1
    if not isinstance(node, ops.Slice) or not isinstance(whole := unviewed(node.x, ops.Reshape), ops.Input):
        return None
    first, last = (int(np.ravel_multi_index([each[end] for each in node.ranges], node.x.shape)) for end in (0, -1))
    is_a_run = last - first + 1 == node.size and not (first % node.size or whole.size % node.size or node.size % _PAGE)
    return (whole, first // node.size, whole.size // node.size) if is_a_run and _port_type(whole) == F32 else None


def _chain(region: Region, bodies: list[list[_Step]], compressions: Compressions) -> Chain | None:
    kinds = _kinds(bodies)
    passed = {
        x.node for body in bodies for x in body if x.node.inputs and not x.operands and not _part_of_input(x.node)
    }
    if any(node.dtype != F32 for node in passed):
        return None
    alike = [[body for body, its in zip(bodies, kinds, strict=True) if its == kind] for kind in range(max(kinds) + 1)]
    built = [_piece(region, each, passed.union(region.outputs), compressions) for each in alike]

    # Each value's key is an op for an input, a pair for a weight or a constant, and a node for the rest.
    constants: dict[Hashable, np.ndarray] = {}
    made: list[Hashable] = []
    reads: list[list[tuple[Hashable, int, int]]] = []
    for kind, body in zip(kinds, bodies, strict=True):
        piece, residents, outputs = built[kind]
        reads.append([])
        for port in piece.region.orders:
            assert isinstance(port, _Port)
            if part := _part_of_input(node := body[port.step].node):
                reads[-1].append((part[0].source, *part[1:]))
            elif isinstance(node, ops.Constant):
                constants[node, port.is_transposed] = node.value.swapaxes(-1, -2) if port.is_transposed else node.value
                reads[-1].append(((node, port.is_transposed), 0, 1))
            else:
                reads[-1].append((node, 0, 1))
        for node in (body[step].node for step in residents):
            assert isinstance(node, ops.Resident)
            reads[-1] += [((node, copy), 0, 1) for copy in copies_of(node, compressions.get(node))]
        made += [body[step].node for step in outputs]

    weights = ((node, copy) for node in region.residents for copy in copies_of(node, compressions.get(node)))
    values = [*region.orders, *weights, *constants, *made]
    numbers = {value: number for number, value in reversed([*enumerate(values)])}
    launches = [Launch(kind, [(numbers[x], i, n) for x, i, n in each]) for kind, each in zip(kinds, reads, strict=True)]
    wiring = Wiring([op.size for op in region.orders], launches, [numbers[node] for node in region.outputs])
    return Chain([piece for piece, _, _ in built], [*constants.values()], wiring)


def _piece(
    region: Region, bodies: Sequence[list[_Step]], wanted: set[Node], compressions: Compressions
) -> tuple[Piece, list[int], list[int]]:
    """The piece that serves these equal segments, and the steps that are its resident weights and its outputs.

    It gives each value that is `wanted` of any of them.
    """
    nodes, outputs = list[Node](), list[int]()

    def port(step: int, shape: Shape, is_transposed: bool = False) -> Node:
        node = bodies[0][step].node
        return ops.Input(shape, _Port(step, shape, _port_type(node), is_transposed), node.dtype)

    for number, twins in enumerate(zip(*bodies, strict=True)):
        node, operands, _ = twins[0]
        if not operands:
            is_shared = isinstance(node, ops.Constant) and len({_value_key(x.node) for x in twins}) == 1
            nodes.append(node if is_shared or isinstance(node, ops.Resident) else port(number, node.shape))
            continue
        nodes.append(copy := node.on(*(nodes[x] for x in operands)))
        if isinstance(copy, ops.Matmul) and isinstance(node.inputs[1], ops.Constant) and copy.y is not node.inputs[1]:
            *batch, inputs, features = copy.y.shape
            nodes[-1] = replace(
                copy, y=port(operands[1], (*batch, features, inputs), True), swapped=(copy.swapped[0], True)
            )
        if any(x.node in wanted for x in twins):
            outputs.append(number)

    # A port that was a constant may be part of a pattern that Intel's compiler gets wrong.
    marked = [
        number for number, x in enumerate(bodies[0]) if isinstance(x.node, ops.Resident) or x.node in compressions
    ]
    kept = meaning.keep([nodes[number] for number in outputs + marked], region.target)
    steps = dict(zip(kept[len(outputs) :], marked, strict=True))
    graph = replace(region, outputs=kept[: len(outputs)], history=[])
    own = {node: compressions[old] for node, number in steps.items() if (old := bodies[0][number].node) in compressions}
    return Piece(graph, own), [steps[node] for node in graph.residents], outputs
