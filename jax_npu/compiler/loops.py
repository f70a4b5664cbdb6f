"""Counts the trips of loops, and unrolls those that run over a stack of layers."""

from dataclasses import replace

from jax_npu.compiler.cost import SEEDS
from jax_npu.compiler.program import Block, Op

# Ops that unrolling may add to one program: enough for a few hundred transformer layers.
UNROLL_BUDGET = 50_000


def trip_count(loop: Op) -> int | None:
    """Known for a counter that runs between constants, as in `scan` and `fori_loop`."""
    counter = _counter(loop)
    if counter is None:
        return None
    start, stop = loop.inputs[counter].literal(), loop.blocks[0].results[0].inputs[1].literal()
    return None if start is None or stop is None else max(0, int(stop) - int(start))


def _counter(loop: Op) -> int | None:
    """Which carried value is tested with `<` and goes up by one."""
    condition, body = loop.blocks
    test = condition.results[0]
    if test.name != "compare" or " LT" not in str(test.attribute("comparison_direction")):
        return None
    if test.inputs[0] not in condition.arguments or test.inputs[0].dtype.kind not in "iu":
        return None
    return test.inputs[0].index if _counts(body, test.inputs[0].index) else None


def _counts(body: Block, index: int) -> bool:
    step = body.results[index]
    if step.name != "add" or step.shape or step.inputs[0] is not body.arguments[index]:
        return False
    return bool(step.inputs[1].literal() == 1)


def unroll_layers(main: Block) -> Block:
    """A weight that is indexed at run time cannot become a constant, and XLA copies every slice for a custom call."""
    return _Unroller().copy_block(main)


def _runs_over_layers(loop: Op) -> bool:
    """Whether a dot multiplies the carry by a slice of something fixed. In a recurrent network, the slice is data."""
    body = loop.blocks[1]
    by_counter = {x for x in body.arguments if _counts(body, x.index) and loop.inputs[x.index].name == "constant"}
    by_carry = set(body.arguments) - by_counter
    for op in body.all_ops():
        carried = [x in by_carry for x in op.inputs]
        sliced = [x in by_counter and x not in by_carry for x in op.inputs]
        if op.name in SEEDS and any(carried) and any(sliced):
            return True
        if any(carried):
            by_carry.add(op)
        elif any(sliced):
            by_counter.add(op)
    return False


class _Unroller:
    def __init__(self) -> None:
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
            if trips := self._trips_to_unroll(op):
                for _ in range(trips):
                    inputs = self._copy_into(target, op.blocks[1], inputs)
                self.unrolled[op] = inputs
            else:
                self.unrolled.pop(op, None)  # An earlier copy of it may have had the budget.
                self.copies[op] = replace(op, inputs=tuple(inputs), blocks=tuple(map(self.copy_block, op.blocks)))
                target.ops.append(self.copies[op])
        return [self.copies[x] for x in block.results]

    def _trips_to_unroll(self, op: Op) -> int:
        if op.name != "while" or op.has_effect or not (trips := trip_count(op)) or not _runs_over_layers(op):
            return 0
        added = trips * sum(1 for _ in op.blocks[1].all_ops())
        if added > self.budget:
            return 0
        self.budget -= added
        return trips
