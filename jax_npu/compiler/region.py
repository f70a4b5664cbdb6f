"""A part of the program that runs on the device."""

from dataclasses import dataclass

from jax_npu.compiler.cost import SEEDS
from jax_npu.compiler.graph import Node, nodes_of
from jax_npu.compiler.program import Block, Op


@dataclass(eq=False)
class Region:
    ops: list[Op]  # In program order.
    results: list[Op]
    outputs: list[Node]  # One for each result, then witnesses: scalars that must turn out finite.
    inputs: list[Op]
    conditions: list[Op]  # Booleans that the graph assumes to be all true.
    extras: list[Op]  # What only the original ops read, when a call is handed back to the host.
    weights: list[Op]  # The bound arguments that the original ops read.
    flops: int  # Of one call.
    name: str = ""

    @property
    def operands(self) -> list[Op]:
        return self.inputs + self.conditions + self.extras

    @property
    def seeds(self) -> list[Op]:
        return [op for op in self.ops if op.name in SEEDS]

    @property
    def nodes(self) -> list[Node]:
        return nodes_of(self.outputs)


# What each block runs, in order.
Schedules = dict[Block, list[Op | Region]]
