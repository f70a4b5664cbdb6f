"""Writes ops of a Program back to StableHLO, for the host to run."""

from collections.abc import Sequence
from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func
from jax.extend.mlir.dialects import stablehlo as hlo

from jax_npu.compiler.hlo.program import Block, Op, Program, upstream
from jax_npu.compiler.hlo.read import captured_operands
from jax_npu.compiler.hlo.signature import entry_function


def part_module(
    program: Program, arguments: Sequence[Op], results: Sequence[Op], writer: "Writer | None" = None
) -> ir.Module:
    """The original ops that lead from `arguments` to `results`."""
    given = set(arguments)
    ops = [op for op in upstream(results, given.__contains__) if op not in given]
    return module_of(program, writer or Writer(), arguments, ops, results)


def module_of(
    program: Program, writer: "Writer", arguments: Sequence[Op], steps: Sequence[Any], results: Sequence[Op]
) -> ir.Module:
    with program.module.context, ir.Location.unknown():
        module = ir.Module.create()
        for attribute in program.module.operation.attributes:
            name = getattr(attribute, "name", attribute)
            module.operation.attributes[name] = program.module.operation.attributes[name]
        with ir.InsertionPoint(module.body):
            for view in program.module.body:  # Copy meshes, and functions that reducers or composites call.
                if view != entry_function(program.module):
                    view.operation.clone()
            main: Any = func.FuncOp("main", ([op.types[0] for op in arguments], [op.types[0] for op in results]))
        with ir.InsertionPoint(main.add_entry_block()):
            func.ReturnOp(writer.write(main.arguments, arguments, steps, results))
    return module


def _update_bits(x: Any, update: Any, *starts: ir.Value) -> ir.Value:
    """Updates bf16 as integers. XLA:CPU would convert all of a bf16 cache to f32 and back, to write one row."""
    integers = (ir.RankedTensorType.get(y.type.shape, ir.IntegerType.get_unsigned(16)) for y in (x, update))
    old, new = map(hlo.bitcast_convert, integers, (x, update))
    return hlo.bitcast_convert(x.type, hlo.dynamic_update_slice(old, new, list(starts)))


class Writer:
    """Copies ops into a new function. A subclass may change them as it does."""

    def __init__(self) -> None:
        self.values: dict[Op, Sequence[ir.Value]] = {}

    def write(
        self, values: Any, arguments: Sequence[Op], steps: Sequence[Any], results: Sequence[Op]
    ) -> list[ir.Value]:
        self.define(arguments, values)
        for step in steps:
            self.write_step(step)
        return self.results_of(results)

    def write_step(self, op: Any) -> None:
        if op.name == "result":
            self.values[op] = [self.values[op.inputs[0]][op.index]]
        else:
            self.values[op] = self.write_op(op, self.values_of(op.inputs))
        if op.is_fenced:
            self.values[op] = hlo.OptimizationBarrierOp(self.values[op]).results

    def steps_of(self, block: Block) -> Sequence[Any]:
        return block.ops

    def results_of(self, ops: Sequence[Op]) -> list[ir.Value]:
        return self.values_of(ops)

    def define(self, ops: Sequence[Op], values: Any) -> None:
        self.values.update((op, [value]) for op, value in zip(ops, values, strict=True))

    def values_of(self, ops: Sequence[Op]) -> list[ir.Value]:
        return [self.values[op][0] for op in ops]

    def write_op(self, op: Op, operands: list[ir.Value]) -> Sequence[ir.Value]:
        if op.build:
            return [op.build(*operands)]
        if op.name == "dynamic_update_slice" and isinstance(ir.ShapedType(operands[0].type).element_type, ir.BF16Type):
            return [_update_bits(*operands)]
        if op.blocks:
            copy = ir.Operation.create(
                op.operation.name, list(op.types), operands, regions=len(op.blocks), loc=op.operation.location
            )
            for region, block in zip(copy.regions, op.blocks, strict=True):
                self._block(region, block)
        else:
            copy = op.operation.clone().operation
            uses = [(copy, i) for i in range(len(copy.operands))]
            for (user, i), value in zip(uses + captured_operands(copy), operands, strict=True):
                user.operands[i] = value
        return list(copy.results)

    def _block(self, region: ir.Region, block: Block) -> None:
        outside = dict(self.values)  # Restored below, since a helper op may be both in this block and outside it.
        target = region.blocks.append(*(op.types[0] for op in block.arguments))
        with ir.InsertionPoint(target):
            hlo.return_(self.write(target.arguments, block.arguments, self.steps_of(block), block.results))
        self.values = outside
