"""Cuts parts out of a region, so that each can be compiled alone, and traces their nodes back to the program."""

from collections.abc import Hashable
from dataclasses import replace

from jax_npu.compiler.checks.blame import twin_key
from jax_npu.compiler.hlo.program import VIEWS, Op
from jax_npu.compiler.ir.graph import nodes_of, walk
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.ops import Input, Movement, Stored
from jax_npu.compiler.plan.region import Region


def steps_of(region: Region) -> list[Node]:
    """The nodes that compute something."""
    return [node for node in region.nodes if not isinstance(node, Input | Stored | Movement)]


def kind_of(node: Node) -> Hashable:
    """A key that is equal for the same node in each layer of a model."""
    return node.name, tuple(x.shape for x in node.inputs), node.shape, node.origin and twin_key(node.origin)


def part_of(region: Region, nodes: list[Node]) -> Region:
    """A region of these nodes, and of the movements of their operands, which a refusal often depends on."""
    chosen = set(nodes)

    def is_kept(node: Node) -> bool:
        return node in chosen or isinstance(node, Input | Stored | Movement)

    copies: dict[Node, Node] = {}
    for node in walk(nodes, lambda node: node.inputs if is_kept(node) else ()):
        # A dropped node becomes an input. It serves as its own source, since a port needs only a shape and a dtype.
        copies[node] = (
            node.on(*map(copies.__getitem__, node.inputs)) if is_kept(node) else Input(node.shape, node, node.dtype)
        )
    read = {x for node in copies if is_kept(node) for x in node.inputs}
    return replace(region, outputs=[copies[node] for node in nodes if node not in read])


def ops_of(nodes: list[Node], region: Region) -> list[Op]:
    """The program's ops that these nodes compute, dots first. A node such as a norm stands for many ops."""
    # A NaN check has no origin, so the op that it checks takes the blame.
    last = [op for node in nodes for op in [x.origin for x in nodes_of([node]) if x.origin][-1:]]
    swallowed = set(region.ops) - {node.origin for node in steps_of(region)}
    # The walk passes through views, since broadcasts lie between a norm's ops but are not among the region's.
    ops = walk(last, lambda op: [x for x in op.inputs if x in swallowed or x.name in VIEWS])
    return sorted((op for op in reversed(ops) if op in swallowed or op in last), key=lambda op: not op.is_dot)
