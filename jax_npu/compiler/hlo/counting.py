"""Counts the FLOPs of the dots that the host runs, over the trips that its loops really make.

A loop or a branch is *open* if only running it tells how many FLOPs it does. Each open one gets one more result, an
integer with that number. The program adds these up, and hands the sum to the plugin once, so a trip costs one addition.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo as hlo

from jax_npu.compiler.hlo.dots import flops_of
from jax_npu.compiler.hlo.program import Block, Op, Program, trip_count
from jax_npu.compiler.hlo.signature import CALL_TOKEN, FLOPS_CALL, entry_function
from jax_npu.compiler.hlo.types import tensor_type
from jax_npu.compiler.hlo.write import Writer, module_of

_MOST_FLOPS = 2**63 - 1  # A loop with a huge bound must still compile.


class CountingWriter(Writer):
    """Writes a program that takes the call's token, by which it tells the plugin its FLOPs."""

    def __init__(self, program: Program, schedules: Mapping[Block, Sequence[Any]] | None = None) -> None:
        """`schedules` has the steps of each block, if they are not just its ops. Only steps that are ops count."""
        super().__init__()
        self.program, self.schedules = program, schedules or {}
        token_type = tensor_type(CALL_TOKEN.shape, CALL_TOKEN.dtype, program.module.context)
        self.token = Op("argument", (), (token_type,), CALL_TOKEN.shape)
        self.open: set[Op] = set()
        self.known: dict[Block, int] = {}  # The FLOPs of one run of each block, without those of its open ops.
        self._survey(program.main)

    def module(self, kept: Sequence[int]) -> ir.Module:
        """It takes the arguments numbered in `kept`, and then the token."""
        main, original = self.program.main, entry_function(self.program.module)
        arguments = [*(main.arguments[index] for index in kept), self.token]
        module = module_of(self.program, self, arguments, self.steps_of(main), main.results)
        attributes, context = entry_function(module).attributes, module.context
        if "arg_attrs" in original.attributes:
            selected = [original.attributes["arg_attrs"][index] for index in kept]
            attributes["arg_attrs"] = ir.ArrayAttr.get([*selected, ir.DictAttr.get({}, context)], context)
        if "res_attrs" in original.attributes:
            attributes["res_attrs"] = original.attributes["res_attrs"]
        return module

    def steps_of(self, block: Block) -> Sequence[Any]:
        return self.schedules.get(block, block.ops)

    def results_of(self, ops: Sequence[Op]) -> list[ir.Value]:
        main = self.program.main
        if ops is main.results and (self.open or self.known[main]):
            hlo.CustomCallOp(
                [],
                [self._flops(main), *self.values_of([self.token])],
                call_target_name=FLOPS_CALL,
                has_side_effect=True,
                api_version=ir.Attribute.parse("4 : i32"),  # XLA's typed FFI.
                backend_config=ir.DictAttr.get({}),
            )
        return super().results_of(ops)

    def write_op(self, op: Op, operands: list[ir.Value]) -> Sequence[ir.Value]:
        if op not in self.open:
            return super().write_op(op, operands)
        zero = _integer(0)
        carry = [zero] if op.name == "while" else []
        copy = ir.Operation.create(
            op.operation.name,
            [*op.types, zero.type],
            operands + carry,
            regions=len(op.blocks),
            loc=op.operation.location,
        )
        for region, block in zip(copy.regions, op.blocks, strict=True):
            outside, count = dict(self.values), len(block.arguments)
            target = region.blocks.append(*(x.types[0] for x in block.arguments), *(x.type for x in carry))
            with ir.InsertionPoint(target):
                values = list(target.arguments)
                results = self.write(values[:count], block.arguments, self.steps_of(block), block.results)
                if not carry:
                    results.append(self._flops(block))
                elif block is op.blocks[1]:  # Each trip of the body is followed by a run of the test.
                    results.append(hlo.add(values[count], self._flops(block, self.known[op.blocks[0]])))
                hlo.return_(results)
            self.values = outside
        return list(copy.results)

    def _flops(self, block: Block, more: int = 0) -> ir.Value:
        """Writes the FLOPs of one run of a block whose steps have been written."""
        total = _integer(min(self.known[block] + more, _MOST_FLOPS))
        for op in self._ops(block):
            if op in self.open:
                total = hlo.add(total, self.values[op][-1])
        return total

    def _survey(self, block: Block) -> bool:
        """Fills `known` and `open` for the block and those inside it. Returns whether the block has an open op."""
        total = 0
        for op in self._ops(block):
            has_open_ops = any([self._survey(inner) for inner in op.blocks])
            flops = [self.known[inner] for inner in op.blocks]
            total += flops_of(op) if op.is_dot else flops[0] if op.name == "while" else 0  # A loop's first test.
            if not (has_open_ops or any(flops)):
                continue
            if has_open_ops or (trips := trip_count(op)) is None:
                self.open.add(op)
            else:
                total += trips * sum(flops)
        self.known[block] = min(total, _MOST_FLOPS)
        return not self.open.isdisjoint(self._ops(block))

    def _ops(self, block: Block) -> list[Op]:
        return [step for step in self.steps_of(block) if isinstance(step, Op)]


def _integer(value: int) -> ir.Value:
    return hlo.constant(ir.Attribute.parse(f"dense<{value}> : tensor<i64>"))
