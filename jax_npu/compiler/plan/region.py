"""A part of the program that runs on the device."""

from dataclasses import dataclass, field

from jax_npu.compiler.hlo.program import Block, Op
from jax_npu.compiler.ir.graph import nodes_of
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.ops import Input, Resident
from jax_npu.compiler.ir.types import Axes
from jax_npu.compiler.lowering.state import State
from jax_npu.compiler.passes.tune.rows_in_use import Mask
from jax_npu.target import Target


@dataclass(frozen=True)
class Fork:
    """What a region's shorter models are made from. Each reads only the first rows of the region's KV caches."""

    outputs: list[Node]  # The graph after the pass that pipeline.py names as the fork.
    normalised: list[int]  # The indices of the outputs that a norm on the host reads.
    masks: list[Mask]  # They tell which rows a call uses.
    lengths: list[int]  # The rows that each shorter model reads, in rising order.


@dataclass(eq=False, kw_only=True)
class Region:
    ops: list[Op]  # In program order.
    results: list[Op]
    outputs: list[Node]  # One for each result, then the NaN checks: scalars that must stay below the limit.
    inputs: list[Op]
    conditions: list[Op]  # Booleans that the graph assumes to be all true.
    extras: list[Op]  # What only a fallback or a check reads, and the rows that states replace.
    weights: list[Op]  # The constant and resident arguments that the original ops read.
    states: dict[Op, State]  # The inputs whose device copies are patched.
    scaled: set[Op]  # The inputs and results that cross times the loss scale: seeds, and the gradients from them.
    units: list[float]  # Each result is its output times its unit, since a residual stream may be beyond f16's range.
    flops: int  # The FLOPs of one call.
    target: Target
    history: list[str]  # The graph's text after each pass, if that is to be dumped.
    fork: Fork | None = None
    cache_rows: int | None = None  # In a shorter model, the rows of the KV caches that it reads.
    name: str = ""
    ends: list[Op] = field(default_factory=list)  # What the host makes of the results. A check judges these too.
    magnified: set[Op] = field(default_factory=set)  # The results that reach a log, a root or a divisor on the host.

    @property
    def operands(self) -> list[Op]:
        return self.inputs + self.conditions + self.extras

    @property
    def residents(self) -> list[Resident]:
        return [node for node in self.nodes if isinstance(node, Resident)]

    @property
    def orders(self) -> dict[Op, Axes]:
        """For each input, the order in which its port has its axes."""
        inputs = (node for node in self.nodes if isinstance(node, Input))
        return {node.source: node.order or tuple(range(len(node.source.shape))) for node in inputs}

    @property
    def dots(self) -> list[Op]:
        return [op for op in self.ops if op.is_dot]

    @property
    def nodes(self) -> list[Node]:
        return nodes_of(self.outputs)


# What each block runs, in order.
Schedules = dict[Block, list[Op | Region]]
