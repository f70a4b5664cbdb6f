"""Writes ops back to StableHLO for the host: the whole program around its regions, or a part of it."""

from collections.abc import Sequence
from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func
from jax.extend.mlir.dialects import stablehlo as hlo

from jax_npu.compiler.hlo.program import Block, Op, Program
from jax_npu.compiler.hlo.read import captured_operands
from jax_npu.compiler.hlo.signature import CALL_TOKEN, entry_function
from jax_npu.compiler.ir.graph import walk
from jax_npu.compiler.plan.region import Region, Schedules

REGION_CALL = "jax_npu.region"


def host_module(program: Program, schedules: Schedules, regions: Sequence[Region], kept: Sequence[int]) -> ir.Module:
    """The program with a custom call for each region. It takes the arguments numbered in `kept`, then a token."""
    original = entry_function(program.module)
    with program.module.context, ir.Location.unknown():
        token = Op(
            "argument",
            (),
            (ir.RankedTensorType.get(CALL_TOKEN.shape, ir.IntegerType.get_unsigned(8)),),
            CALL_TOKEN.shape,
        )
    arguments = [*(program.main.arguments[index] for index in kept), token]
    module = _module(
        program, Writer(schedules, regions, token), arguments, schedules[program.main], program.main.results
    )
    attributes = entry_function(module).attributes
    if "arg_attrs" in original.attributes:
        selected = [original.attributes["arg_attrs"][index] for index in kept]
        attributes["arg_attrs"] = ir.ArrayAttr.get([*selected, ir.DictAttr.get({}, module.context)], module.context)
    if "res_attrs" in original.attributes:
        attributes["res_attrs"] = original.attributes["res_attrs"]
    return module


def part_module(
    program: Program, arguments: Sequence[Op], results: Sequence[Op], writer: "Writer | None" = None
) -> ir.Module:
    """The original ops that lead from `arguments` to `results`."""
    given = set(arguments)
    ops = [op for op in walk(results, lambda op: () if op in given else op.inputs) if op not in given]
    return _module(program, writer or Writer(), arguments, ops, results)


def _module(
    program: Program, writer: "Writer", arguments: Sequence[Op], steps: Sequence[Op | Region], results: Sequence[Op]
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
    def __init__(
        self, schedules: Schedules | None = None, regions: Sequence[Region] = (), token: Op | None = None
    ) -> None:
        self.schedules, self.regions, self.token = schedules or {}, regions, token
        self.values: dict[Op, Sequence[ir.Value]] = {}

    def write(
        self, values: Any, arguments: Sequence[Op], steps: Sequence[Op | Region], results: Sequence[Op]
    ) -> list[ir.Value]:
        self._define(arguments, values)
        for step in steps:
            if isinstance(step, Region):
                self._define(step.results, self._call(step))
            elif step.name == "result":
                self.values[step] = [self.values[step.inputs[0]][step.index]]
            else:
                self.values[step] = self.write_op(step, self.values_of(step.inputs))
        return self.results_of(results)

    def results_of(self, ops: Sequence[Op]) -> list[ir.Value]:
        return self.values_of(ops)

    def _define(self, ops: Sequence[Op], values: Any) -> None:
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
            hlo.return_(self.write(target.arguments, block.arguments, self.schedules[block], block.results))
        self.values = outside

    def _call(self, region: Region) -> Sequence[ir.Value]:
        def row_major(ops: Sequence[Op]) -> ir.ArrayAttr:
            layouts = (f"[{', '.join(map(str, reversed(range(len(op.shape)))))}]" if op.shape else "" for op in ops)
            texts = (
                f"dense<{layout}> : tensor<{len(op.shape)}xindex>" for layout, op in zip(layouts, ops, strict=True)
            )
            return ir.ArrayAttr.get([ir.Attribute.parse(text) for text in texts])

        assert self.token
        operands = [*region.operands, self.token]
        return hlo.CustomCallOp(
            [op.types[0] for op in region.results],
            self.values_of(operands),
            call_target_name=REGION_CALL,
            has_side_effect=bool(region.states),  # XLA must not skip it in a trip, or a patch would be missed.
            api_version=ir.Attribute.parse("4 : i32"),  # XLA's typed FFI.
            backend_config=ir.Attribute.parse(f"{{number = {self.regions.index(region)} : i64}}"),
            operand_layouts=row_major(operands),
            result_layouts=row_major(region.results),
            loc=ir.Location.name(region.name),
        ).results
