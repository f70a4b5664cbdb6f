"""Prints a program, one line an op, in the order of `Program.ops`."""

from collections.abc import Iterator, Mapping

from jax.extend.mlir import ir

from jax_npu.compiler.hlo.program import Block, Op, Program


def printed(program: Program) -> list[str]:
    """A line for each op, such as `%2 = add %0 %1 : f32[2,3]`. The blocks of a loop or a branch follow it, indented."""
    # Reading `program.ops` here would cache the ops of a program that later rewrites still change.
    numbers = {op: f"%{number}" for number, op in enumerate(program.main.listed())}
    return list(_lines(program.main, numbers, ""))


def _lines(block: Block, numbers: Mapping[Op, str], indent: str) -> Iterator[str]:
    for op in (*block.arguments, *block.ops):
        words = [op.name, *(numbers[x] for x in op.inputs), *_details(op)]
        yield f"{indent}{numbers[op]} = {' '.join(words)} : {', '.join(map(_type, op.types))}"
        for inner in op.blocks:
            yield from _lines(inner, numbers, indent + "  ")
    yield " ".join([f"{indent}return", *(numbers[x] for x in block.results)])


def _details(op: Op) -> Iterator[str]:
    if op.name in ("argument", "result"):
        yield str(op.index)
    if op.size == 1 and (value := op.literal()) is not None:
        yield f"{float(value.item()):g}"
    yield from (flag for flag in ("waives_precision", "may_return_rounded") if getattr(op, flag))


def _type(mlir_type: ir.Type) -> str:
    if not isinstance(mlir_type, ir.RankedTensorType):
        return str(mlir_type)
    return f"{mlir_type.element_type}[{','.join(map(str, mlir_type.shape))}]"
