"""Makes one graph, a *piece*, for each kind of segment, and wires the pieces' launches into a *chain*."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.copies import Compressions, copies_of
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import F32, Shape
from jax_npu.compiler.ir.wiring import Launch, Wiring
from jax_npu.compiler.passes import meaning
from jax_npu.compiler.plan.pieces.steps import Step, kinds_of, part_of_input, port_type, value_key
from jax_npu.compiler.plan.region import Region


class Piece(NamedTuple):
    region: Region  # A copy of the whole region, with the piece's graph as its outputs.
    compressions: Compressions


class Chain(NamedTuple):
    pieces: list[Piece]
    constants: list[np.ndarray]  # Those that differ between the launches of a piece.
    wiring: Wiring


@dataclass(frozen=True)
class _Port:
    """The source of a piece's input."""

    step: int
    shape: Shape
    dtype: np.dtype
    is_transposed: bool  # A matmul's constant (inputs, outputs) becomes a port of (outputs, inputs).


def wired(region: Region, bodies: list[list[Step]], compressions: Compressions) -> Chain | None:
    """`bodies` has the steps of each launch. None if a value that is not a float would pass between two of them."""
    kinds = kinds_of(bodies)
    passed = {x.node for body in bodies for x in body if x.node.inputs and not x.operands and not part_of_input(x.node)}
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
            if part := part_of_input(node := body[port.step].node):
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
    region: Region, bodies: Sequence[list[Step]], wanted: set[Node], compressions: Compressions
) -> tuple[Piece, list[int], list[int]]:
    """The piece that serves these equal segments, the steps that are its resident weights, and its output steps.

    A step is an output if its node is `wanted` in any of the segments.
    """
    nodes, outputs = list[Node](), list[int]()

    def port(step: int, shape: Shape, is_transposed: bool = False) -> Node:
        node = bodies[0][step].node
        return ops.Input(shape, _Port(step, shape, port_type(node), is_transposed), node.dtype)

    for number, twins in enumerate(zip(*bodies, strict=True)):
        node, operands, _ = twins[0]
        if not operands:
            is_shared = isinstance(node, ops.Constant) and len({value_key(x.node) for x in twins}) == 1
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

    # With ports in place of constants, the graph may match a pattern that Intel's compiler gets wrong, so the last pass
    # runs again. It may replace nodes, so the weights and compressed layers go through it as further outputs.
    marked = [
        number for number, x in enumerate(bodies[0]) if isinstance(x.node, ops.Resident) or x.node in compressions
    ]
    kept = meaning.keep([nodes[number] for number in outputs + marked], region.target)
    steps = dict(zip(kept[len(outputs) :], marked, strict=True))
    graph = replace(region, outputs=kept[: len(outputs)], history=[])
    own = {node: compressions[old] for node, number in steps.items() if (old := bodies[0][number].node) in compressions}
    return Piece(graph, own), [steps[node] for node in graph.residents], outputs
