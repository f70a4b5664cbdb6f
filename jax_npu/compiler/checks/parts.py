"""Cuts parts out of a region, so that each can be compiled alone, and traces their nodes back to the program."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import replace

from jax_npu.compiler.hlo.groups import VIEWS
from jax_npu.compiler.hlo.locations import source_position
from jax_npu.compiler.hlo.program import Op
from jax_npu.compiler.ir.graph import nodes_of, walk
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.ops import Input, Movement, Stored
from jax_npu.compiler.plan.region import Region


def steps_of(region: Region) -> list[Node]:
    """The nodes that compute something."""
    return [node for node in region.nodes if not isinstance(node, Input | Stored | Movement)]


def twin_key(op: Op) -> Hashable:
    """A key that is equal for the ops that one piece of source code makes in each layer of a model."""
    position = source_position(op)
    return (op.name, op.shape, op.dtype, position) if position else op


def kind_of(node: Node) -> Hashable:
    """A key that is equal for the same node in each layer of a model."""
    return node.name, tuple(x.shape for x in node.inputs), node.shape, node.origin and twin_key(node.origin)


def by_kind(nodes: list[Node]) -> dict[Hashable, list[Node]]:
    kinds = defaultdict(list)
    for node in nodes:
        kinds[kind_of(node)].append(node)
    return kinds


def part_of(region: Region, nodes: list[Node]) -> Region:
    """A region of these nodes, and of the movements of their operands, which a refusal often depends on."""
    read = set(_past_movements(x for node in nodes for x in node.inputs))
    return _part(region, nodes, [node for node in nodes if node not in read])


def part_within(region: Region, nodes: list[Node]) -> tuple[Region, list[Node]]:
    """Like `part_of`, but it gives all that the rest of the region reads. Also returns the node of each output."""
    chosen = set(nodes)
    operands = (x for node in steps_of(region) if node not in chosen for x in node.inputs)
    outputs = [node for node in _past_movements([*region.outputs, *operands]) if node in chosen]
    return _part(region, nodes, outputs), outputs


def _past_movements(nodes: Iterable[Node]) -> list[Node]:
    return walk(nodes, lambda node: node.inputs if isinstance(node, Movement) else ())


def _part(region: Region, nodes: list[Node], outputs: list[Node]) -> Region:
    chosen = set(nodes)

    def is_kept(node: Node) -> bool:
        return node in chosen or isinstance(node, Input | Stored | Movement)

    copies: dict[Node, Node] = {}
    for node in walk(outputs, lambda node: node.inputs if is_kept(node) else ()):
        if is_kept(node):
            copies[node] = node.on(*map(copies.__getitem__, node.inputs)) if node.inputs else node
        else:  # A dropped node becomes an input. It is its own source, since a port needs only a shape and a dtype.
            copies[node] = Input(node.shape, node, node.dtype)
    return replace(region, outputs=[copies[node] for node in outputs])


def ops_of(nodes: list[Node], region: Region) -> list[Op]:
    """The program's ops that these nodes compute, dots first. A node such as a norm stands for many ops."""
    # A NaN check has no origin, so the op that it checks takes the blame.
    last = [op for node in nodes for op in [x.origin for x in nodes_of([node]) if x.origin][-1:]]
    swallowed = set(region.ops) - {node.origin for node in steps_of(region)}
    # The walk passes through views, since broadcasts lie between a norm's ops but are not among the region's.
    ops = walk(last, lambda op: [x for x in op.inputs if x in swallowed or x.name in VIEWS])
    return sorted((op for op in reversed(ops) if op in swallowed or op in last), key=lambda op: not op.is_dot)
