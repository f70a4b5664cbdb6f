"""Unrolls the loops that run over a stack of layers.

A weight that is indexed at run time cannot become a constant, and XLA copies every slice for a custom call.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from jax_npu.compiler.hlo.dots import has_batch_axes, terms
from jax_npu.compiler.hlo.groups import RECASTS, SUMS
from jax_npu.compiler.hlo.locations import is_recomputed
from jax_npu.compiler.hlo.program import Block, Op, Program, counters_of, trip_count, viewed

UNROLL_BUDGET = 50_000  # The most ops that unrolling may add to one program.
MOST_TRIPS = 128  # The deepest published models have fewer, so a longer loop runs over time or over data.


def unroll_layers(program: Program) -> None:
    if any(op.name == "while" for op in program.main.all_ops()):
        program.main = Unroller(partial(_layers_of, activations=_activations(program.main))).copy_block(program.main)


def _activations(main: Block) -> set[Op]:
    """The ops that depend on a dot or a loop. An argument plus a product, as in a merged adapter, stays a weight."""
    found: set[Op] = set()
    for op in main.all_ops():
        is_merged = op.name in SUMS and any(x.name == "argument" for x in op.inputs)
        if op.is_dot or op.blocks or (not is_merged and not found.isdisjoint(op.inputs)):
            found.add(op)
    return found


def _layers_of(loop: Op, starts: list[Op], activations: set[Op]) -> int | None:
    trips = trip_count(loop)
    return trips if trips and trips <= MOST_TRIPS and _runs_over_layers(loop, activations) else None


def _runs_over_layers(loop: Op, activations: set[Op]) -> bool:
    """Whether a dot multiplies the carry by a slice of a stack of weights. In a loop over time, the slice is data."""
    body = loop.blocks[1]
    counters = counters_of(loop)
    by_carry, by_counter, of_weights = set(body.arguments) - counters, counters, set[Op]()
    for op in body.all_ops():
        if not by_carry.isdisjoint(op.inputs):
            by_carry.add(op)
        elif not by_counter.isdisjoint(op.inputs):
            by_counter.add(op)
            is_slice = op.name in ("dynamic_slice", "gather") and op.inputs[0] not in activations
            if is_slice or (not op.is_dot and not of_weights.isdisjoint(op.inputs)):
                of_weights.add(op)

    dots = [op for op in body.all_ops() if op.is_dot and not by_carry.isdisjoint(op.inputs)]
    # A training step reads its batch twice: once forwards, and once for the gradient of the carried weights.
    # A checkpoint's second forward pass reads a layer's weights once more too, but that does not count.
    reads = Counter(viewed(x, RECASTS) for op in dots if not is_recomputed(op) for x in op.inputs)
    return any(
        x in of_weights and reads[viewed(x, RECASTS)] <= 1 and _is_layer(op, x) for op in dots for x in op.inputs
    )


def _is_layer(dot: Op, weights: Op) -> bool:
    """Whether one matrix or kernel serves all samples."""
    if dot.name == "convolution":
        return weights is dot.inputs[1]
    return not has_batch_axes(dot) and 1 < terms(dot) < weights.size


class Unroller:
    def __init__(self, trips_of: Callable[[Op, list[Op]], int | None]) -> None:
        """`trips_of` gets a loop, and the copies of its first values. It gives None if the loop is to stay."""
        self.trips_of = trips_of
        self.budget = UNROLL_BUDGET
        self.copies: dict[Op, Op] = {}
        self.unrolled: dict[Op, list[Op]] = {}

    def copy_block(self, block: Block) -> Block:
        copy = Block([replace(argument) for argument in block.arguments])
        copy.results = self._copy_into(copy, block, copy.arguments)
        return copy

    def _copy_into(self, target: Block, block: Block, arguments: list[Op]) -> list[Op]:
        self.copies.update(zip(block.arguments, arguments, strict=True))
        for op in block.ops:
            if op.name == "result" and op.inputs[0] in self.unrolled:
                self.copies[op] = self.unrolled[op.inputs[0]][op.index]
                continue
            inputs = [self.copies[x] for x in op.inputs]
            if (trips := self._trips_to_unroll(op, inputs)) is not None:
                for _ in range(trips):
                    inputs = self._copy_into(target, op.blocks[1], inputs)
                self.unrolled[op] = inputs
            else:
                self.unrolled.pop(op, None)  # An earlier copy may have been unrolled, while the budget lasted.
                self.copies[op] = replace(op, inputs=tuple(inputs), blocks=tuple(map(self.copy_block, op.blocks)))
                target.ops.append(self.copies[op])
        return [self.copies[x] for x in block.results]

    def _trips_to_unroll(self, op: Op, starts: list[Op]) -> int | None:
        if op.name != "while" or op.has_effect or (trips := self.trips_of(op, starts)) is None:
            return None
        added = trips * sum(1 for _ in op.blocks[1].all_ops())
        if added > self.budget:
            return None
        self.budget -= added
        return trips
