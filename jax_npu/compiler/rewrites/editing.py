"""What the rewrites of a program share. Above all, they add ops to it before it is planned."""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func
from jax.extend.mlir.dialects import stablehlo as hlo

from jax_npu.compiler.hlo.program import Block, Op, Program
from jax_npu.compiler.hlo.read import read_inline
from jax_npu.compiler.hlo.types import with_shape


class Editor:
    """Collects new ops, in program order. They get the source line of the op `like`."""

    def __init__(self, program: Program, like: Op) -> None:
        self.program, self.location, self.callers = program, like.operation.location, like.callers
        self.ops: list[Op] = []

    def add(self, build: Callable[..., Any], *inputs: Op) -> Op:
        """Adds the ops that `build` writes, given a value for each input, and returns the last."""
        with self.location:
            function: Any = func.FuncOp("added", ([op.types[0] for op in inputs], []))
            with ir.InsertionPoint(body := function.add_entry_block()):
                func.ReturnOp([build(*body.arguments)])
        self.program.added.append(function)
        self.ops += read_inline(function, inputs, self.callers)
        return self.ops[-1]

    def reshape(self, x: Op, shape: Sequence[int]) -> Op:
        return self.add(lambda value: hlo.reshape(with_shape(value.type, shape), value), x)

    def transpose(self, x: Op, order: Sequence[int]) -> Op:
        return self.add(lambda value: hlo.transpose(value, list(order)), x)

    def copy(self, op: Op, inputs: Sequence[Op], shape: Sequence[int], element: Op, **attributes: Any) -> Op:
        """Adds a copy of the op, with other inputs and attributes. Its result has the element type of `element`."""

        def build(*values: ir.Value) -> ir.Value:
            copy: Any = op.operation.clone().operation
            for number, value in enumerate(values):
                copy.operands[number] = value
            for name, attribute in attributes.items():
                copy.attributes[name] = attribute
            copy.results[0].set_type(with_shape(element.types[0], shape))
            return copy.results[0]

        return self.add(build, *inputs)

    def finish_as(self, op: Op) -> list[Op]:
        """Overwrites `op` with the last added op, so that its readers see the new value. Returns the new ops."""
        *steps, last = self.ops
        op.name, op.inputs, op.operation = last.name, last.inputs, last.operation
        return [*steps, op]


def replace_ops(program: Program, rule: Callable[[Op], list[Op] | None]) -> None:
    """Replaces each op by those that the rule gives for it, if it gives any."""
    for block in program.blocks():
        block.ops = [new for op in block.ops for new in rule(op) or [op]]


def redirect(block: Block, replacements: Mapping[Op, Op]) -> None:
    """Drops these ops from the block and its inner blocks. Their readers get the replacements."""
    block.ops = [op for op in block.ops if op not in replacements]
    block.results = [replacements.get(x, x) for x in block.results]
    for op in block.ops:
        op.inputs = tuple(replacements.get(x, x) for x in op.inputs)
        for inner in op.blocks:
            redirect(inner, replacements)


def drop_unread(block: Block, candidates: Container[Op]) -> None:
    """Removes those of the candidates that nothing reads any more."""
    reads, unread = block.reads(), set()
    for op in reversed(block.ops):
        if op in candidates and not reads[op]:
            unread.add(op)
            reads.subtract(op.inputs)
    block.ops = [op for op in block.ops if op not in unread]


def is_zero(op: Op) -> bool:
    return (value := op.literal()) is not None and not value.any()
