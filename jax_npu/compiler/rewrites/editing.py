"""What the rewrites of a program share. Above all, they add ops to it before it is planned."""

from collections.abc import Callable, Sequence
from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func
from jax.extend.mlir.dialects import stablehlo as hlo

from jax_npu.compiler.hlo.program import Op, Program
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

    def dot_like(self, dot: Op, operands: Sequence[Op], shape: Sequence[int], element: Op, **changes: Any) -> Op:
        """Adds a copy of a dot, with some attributes changed. The result has the element type of `element`."""
        names = (getattr(attribute, "name", attribute) for attribute in dot.operation.attributes)
        attributes = {name: dot.attribute(name) for name in names} | changes

        def build(*values: ir.Value) -> ir.Value:
            result = with_shape(element.types[0], shape)
            return ir.Operation.create(dot.operation.name, [result], values, attributes).result

        return self.add(build, *operands)

    def finish_as(self, op: Op) -> list[Op]:
        """Overwrites `op` with the last added op, so that its readers see the new value. Returns the ops before it."""
        *steps, last = self.ops
        op.name, op.inputs, op.operation = last.name, last.inputs, last.operation
        return steps


def is_comparison(op: Op, *directions: str) -> bool:
    return (
        op.name == "compare" and hlo.ComparisonDirectionAttr(op.attribute("comparison_direction")).value in directions
    )
