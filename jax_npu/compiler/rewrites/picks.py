"""Turns `f(dot)[rows]` into `f(dot[rows])`, as for the logits of a prompt's last token.

The host computes f, and would need every row of the dot. With the pick next to it, the device computes only those rows.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from jax.extend.mlir import ir

from jax_npu.compiler.hlo.program import Op, Program, downstream
from jax_npu.compiler.hlo.types import with_shape
from jax_npu.compiler.ir.graph import walk
from jax_npu.compiler.ir.types import Shape
from jax_npu.compiler.rewrites.editing import Editor

_ELEMENTWISE = {"abs", "add", "compare", "convert", "divide", "exponential", "log", "log_plus_one", "logistic"}
_ELEMENTWISE |= {"is_finite", "maximum", "minimum", "multiply", "negate", "power", "rsqrt", "select", "sqrt"}
_ELEMENTWISE |= {"exponential_minus_one", "square", "subtract", "tanh"}


def pick_rows_first(program: Program) -> None:
    for block in program.blocks():
        dots = [op for op in block.ops if op.is_dot]
        last = downstream(block.ops, dots).difference(walk(dots, lambda op: op.inputs))
        for op in [op for op in block.ops if op in last and op.name in ("dynamic_slice", "gather", "slice")]:
            if 0 < op.size < op.inputs[0].size and (replaced := _Pick(op, last).moved(program)):
                block.ops = [new for old in block.ops for new in replaced.get(old, [old])]


class _Pick:
    def __init__(self, op: Op, after_last_dots: set[Op]) -> None:
        self.op, self.after_last_dots, self.full_shape = op, after_last_dots, op.inputs[0].shape
        # A gather may change the rank, so it passes only ops of one shape. A slice passes all that keep these axes.
        self.axes = [] if op.name == "gather" else [i for i, n in enumerate(op.shape) if n < self.full_shape[i]]

    def moved(self, program: Program) -> dict[Op, list[Op]]:
        """What takes the place of the pick, and of each op that it passes. Empty if no dot would get smaller."""
        order = walk(self.op.inputs[:1], lambda op: self._rows_of(op) or ())
        passed = {op for op in order if self._rows_of(op) is not None}
        sources = [op for op in order if op not in passed]
        if not passed or not any(op.is_dot for op in sources) or any(op.shape != self.full_shape for op in sources):
            return {}
        reads = Counter(x for block in program.blocks() for op in block.ops for x in op.inputs)
        reads.update(x for block in program.blocks() for x in block.results)
        reads.subtract([self.op.inputs[0], *(x for op in passed for x in self._rows_of(op) or ())])
        if any(reads[op] for op in order if op.is_dot or (op in passed and op in self.after_last_dots)):
            return {}

        editor, picked = Editor(program, self.op), dict[Op, Op]()
        for op in order:
            rows = self._rows_of(op)
            inputs = [op, *self.op.inputs[1:]] if rows is None else [picked[x] if x in rows else x for x in op.inputs]
            picked[op] = _copy(editor, self.op if rows is None else op, inputs, self._shape_of(op), op)
        return {op: [] for op in passed & self.after_last_dots} | {self.op: [*editor.finish_as(self.op), self.op]}

    def _rows_of(self, op: Op) -> Sequence[Op] | None:
        """The inputs whose picked rows give the op's picked rows, or None if the pick cannot pass the op."""
        if op.operation is None or op.operation.name != f"stablehlo.{op.name}":
            return None
        if op.name in _ELEMENTWISE:
            return (
                [x for x in op.inputs if x.shape] if op in self.after_last_dots or op.shape != self.full_shape else None
            )
        if not self.axes or not op.inputs:
            return None
        x, depth = op.inputs[0], self.axes[-1] + 1
        keeps_rows = x.shape[:depth] == op.shape[:depth]
        match op.name:
            case "broadcast_in_dim":
                places = op.ints("broadcast_dimensions")
                if all(n == 1 for n, place in zip(x.shape, places, strict=True) if place in self.axes):
                    return []
                return [x] if keeps_rows and places[:depth] == tuple(range(depth)) else None
            case "reduce" if len(op.inputs) == 2 and min(op.ints("dimensions"), default=0) >= depth:
                return [x]
            case "reshape" if keeps_rows and len(x.shape) >= depth:
                return [x]
        return None

    def _shape_of(self, op: Op) -> Shape:
        return (
            tuple(self.op.shape[i] if i in self.axes else n for i, n in enumerate(op.shape))
            if self.axes
            else self.op.shape
        )


def _copy(editor: Editor, op: Op, inputs: Sequence[Op], shape: Shape, type_from: Op) -> Op:
    """Adds a copy of the op on other inputs. Its result has this shape, and the element type of `type_from`."""

    def build(*values: ir.Value) -> ir.Value:
        copy: Any = op.operation.clone().operation
        for number, value in enumerate(values):
            copy.operands[number] = value
        copy.results[0].set_type(with_shape(type_from.types[0], shape))
        return copy.results[0]

    return editor.add(build, *inputs)
