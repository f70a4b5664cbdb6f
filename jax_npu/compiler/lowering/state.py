"""Finds the values of which a function, or a trip of a loop, replaces only some rows, as it does in a KV cache.

The device copy of such a *state* is patched: the rows that are listed here are copied to it from the new value. So
listing a row that did not change is harmless. What must be proved is that no other row changes or moves.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo as hlo

from jax_npu.compiler.hlo.caches.stacks import Parts
from jax_npu.compiler.hlo.caches.writes import can_be_cache, window_of
from jax_npu.compiler.hlo.groups import RUNS, SUMS, WRITES
from jax_npu.compiler.hlo.locations import source_line
from jax_npu.compiler.hlo.program import Block, Op, downstream, upstream, viewed
from jax_npu.compiler.hlo.types import compare, tensor_type
from jax_npu.compiler.ir.graph import walk
from jax_npu.compiler.ir.ops import Input
from jax_npu.compiler.ir.types import I32
from jax_npu.compiler.lowering.positions import positions_from
from jax_npu.compiler.lowering.rules import Operands

Write = tuple[int, Op]  # An axis, and a helper op that lists positions along it.
Nest = Sequence[tuple[Op, Block]]  # The loops and branches around a block, innermost first, each with its block.

_LEAST_BYTES = 2**14  # A smaller input is not worth a reason.


@dataclass(frozen=True)
class State:
    block: Block
    writes: tuple[Write, ...]
    argument: int  # The function's argument that is its first value, or -1.
    result: int  # The function's result that is its last value, or -1.
    views: tuple[Op, ...]  # The ops that show a part of it.
    restart: Op | None = None  # A helper op that is 1 in a trip in which an inner loop starts from a new value.

    @property
    def helpers(self) -> list[Op]:
        """What a region that reads the state must be given."""
        return [*(rows for _, rows in self.writes), *filter(None, [self.restart])]


def states_of(main: Block, node: Operands) -> dict[Op, State]:
    """The states among the function's arguments, and among the values that its loops carry."""
    states = {}
    for block, nest in _blocks(main, ()):
        for source, state in _states_in(block, node):
            if not nest:
                states[source] = state
            elif state.result == source.index and (carried := _carried(state, main, nest)):
                states[source] = carried
    return states


def _blocks(block: Block, nest: Nest) -> Iterator[tuple[Block, Nest]]:
    yield block, nest
    for op in block.ops:
        for inner in op.blocks[op.name == "while" :]:
            yield from _blocks(inner, [(op, inner), *nest])


def _states_in(block: Block, node: Operands) -> Iterator[tuple[Op, State]]:
    """Yields each argument of which a result is an update, as if the block were the function."""
    parts, late = (
        Parts(block, (op for op in block.arguments if can_be_cache(op) and op not in node.known)),
        _late(block),
    )
    for index, op in enumerate(block.results):
        if (part := parts.of.get(op)) and part.is_whole and op.shape == part.source.shape and part.writes:
            rows = [_rows(write, parts, late, node) for write in parts.of if write in part.writes]
            if all(rows):
                views = tuple(x for x in block.ops if x.name in RUNS and _source_shown_by(x, parts) is part.source)
                yield part.source, State(block, (*dict.fromkeys(filter(None, rows)),), part.source.index, index, views)


def _source_shown_by(op: Op, parts: Parts) -> Op | None:
    """The argument that the op shows a part of. A region converts an int8 cache itself, so that may lie between."""
    part = parts.of.get(op) or parts.of.get(viewed(op, RUNS | WRITES | {"convert"}))
    return part.source if part else None


def _late(block: Block) -> set[Op]:
    """A region is told the rows as it starts, so they must not depend on these ops, which a region may compute."""
    return downstream(block.ops, (op for op in block.ops if op.is_dot or op.blocks))


def _rows(write: Op, parts: Parts, late: set[Op], node: Operands) -> Write | None:
    """The rows that a write replaces. Of its axes whose index varies, it takes the one with the fewest rows to copy."""
    part, (lengths, starts), choices = parts.of[write], window_of(write), []
    for axis, own in part.axes.items():
        if axis in starts and starts[axis][0] not in late and write.shape[axis] == part.source.shape[own]:
            start, pick = starts[axis]
            rows = positions_from(start, write.shape[axis] - lengths[axis], lengths[axis], node, pick)
            if isinstance(rows, Input):
                choices.append((rows.size / write.shape[axis], own, rows.source))
    return min(choices, key=lambda choice: choice[0])[1:] if choices else None


def _carried(state: State, main: Block, nest: Nest) -> State | None:
    """Follows a loop's state out through the loops and branches around it, to the function's argument and result."""
    (loop, _), *outer = nest
    first, index, holder = loop.inputs[state.result], state.result, loop
    for around, block in outer:
        index = _place_among_results(block, holder, index)
        if around.name == "while":
            # The next run of the inner loop continues this one only if nothing else can write in between.
            if holder.name != "while" or index < 0 or block.arguments[index:][:1] != [first]:
                restart = _is_first_trip(loop)
                return replace(state, argument=-1, result=-1, restart=restart) if restart else None
            first = around.inputs[index]
        holder = around
    argument = first.index if first.name == "argument" else -1
    return replace(state, argument=argument, result=_place_among_results(main, holder, index))


def _place_among_results(block: Block, holder: Op, index: int) -> int:
    """Where the block returns that result of a loop or a branch, or -1."""
    origins = [(op.inputs[0], op.index) if op.name == "result" else (op, 0) for op in block.results]
    return origins.index((holder, index)) if (holder, index) in origins else -1


def _is_first_trip(loop: Op) -> Op | None:
    """A helper op that is 1 when the loop's counter has its starting value. A false 1 only costs a full copy."""
    body = loop.blocks[1]
    steps = zip(body.arguments, body.results, strict=True)
    counters = (x for x, step in steps if step.name in SUMS and not x.shape and x.dtype.kind in "iu")
    if not (counter := next(counters, None)):
        return None
    flag = tensor_type((), I32, counter.types[0].context)

    def build(now: ir.Value, first: ir.Value) -> ir.Value:
        return hlo.convert(flag, compare(now, first, "EQ"))

    return Op("compare", (counter, loop.inputs[counter.index]), (flag,), (), I32, build=build)


def why_copied_whole(main: Block, states: Collection[Op], copied: Collection[Op]) -> dict[Op, str]:
    """The reason for each argument or carry that looks like a cache, and of which the `copied` inputs are made."""
    large = (op for op in copied if op.nbytes >= _LEAST_BYTES)
    read = set(walk(large, lambda op: () if op.is_dot else [x for x in op.inputs if 4 * x.size >= op.size]))
    reasons = {}
    for block, nest in _blocks(main, ()):
        for source in (op for op in block.arguments if op in read):
            results = block.results[source.index :][:1] if nest else block.results
            for result in (op for op in results if op.types == source.types):
                before = set(upstream([result], lambda op: op.is_dot))
                after = downstream((op for op in block.ops if op in before and not op.is_dot), [source])
                if any(map(_puts_rows, after)):
                    reasons[source] = _reason(block, source, result, after, source in states)
    return reasons


def _puts_rows(op: Op) -> bool:
    if op.name == "select":
        return any(x.name == "broadcast_in_dim" and x.inputs[0].shape for x in op.inputs[1:])
    return op.name in WRITES or op.name == "concatenate"


def _reason(block: Block, source: Op, result: Op, between: set[Op], is_state: bool) -> str:
    if is_state:
        return "a region gets it from the host's ops, or inside a branch or a loop that does not carry it"
    if not can_be_cache(source):
        return f"the device cannot hold {source.dtype}"
    parts, late = Parts(block, [source]), _late(block)
    if lost := next((op for op in block.ops if op in between and op not in parts.of), None):
        return f"{lost.name} at {source_line(lost)} may change or move any of its rows"
    if not (part := parts.of[result]).is_whole or not part.writes:
        return "it is put together in another order"
    for write in (op for op in parts.of if op in part.writes):
        varying = [x for x, pick in window_of(write)[1].values() if parts.known(x, pick) is None]
        if not varying:
            return f"{write.name} at {source_line(write)} writes at a fixed place, not at a position that is given"
        if late.issuperset(varying):
            return f"{write.name} at {source_line(write)} writes at a position that a dot or a loop decides"
    return "its rows are counted within a slice of it, or its inner loop has no counter"
