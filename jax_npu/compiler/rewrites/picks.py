"""Turns `f(dot)[rows]` into `f(dot[rows])`, as for the logits of a prompt's last token.

The host computes f, and would need every row of the dot. With the pick next to it, the device computes only those rows.
"""

from collections.abc import Sequence

from jax_npu.compiler.hlo.groups import PICKS, POINTWISE
from jax_npu.compiler.hlo.program import Op, Program, after_dots, upstream
from jax_npu.compiler.ir.graph import walk
from jax_npu.compiler.ir.types import Shape
from jax_npu.compiler.rewrites.editing import Editor


def pick_rows_first(program: Program) -> None:
    for block in program.blocks():
        last = after_dots(block.ops).difference(upstream(op for op in block.ops if op.is_dot))
        for op in [op for op in block.ops if op in last and op.name in PICKS]:
            if 0 < op.size < op.inputs[0].size and (replaced := _Pick(op, last).moved(program)):
                block.substitute(replaced)


class _Pick:
    def __init__(self, op: Op, after_last_dots: set[Op]) -> None:
        self.op, self.after_last_dots, self.full_shape = op, after_last_dots, op.inputs[0].shape
        # `axes` are those that a slice shortens. A gather may change the rank, so it passes only pointwise ops.
        self.axes = [] if op.name == "gather" else [i for i, n in enumerate(op.shape) if n < self.full_shape[i]]

    def moved(self, program: Program) -> dict[Op, list[Op]]:
        """What takes the place of the pick, and of each op that it passes. Empty if no dot would get smaller."""
        order = walk(self.op.inputs[:1], lambda op: self._rows_of(op) or ())
        passed = {op for op in order if self._rows_of(op) is not None}
        sources = [op for op in order if op not in passed]
        if not passed or not any(op.is_dot for op in sources) or any(op.shape != self.full_shape for op in sources):
            return {}
        reads = program.main.reads()
        reads.subtract([self.op.inputs[0], *(x for op in passed for x in self._rows_of(op) or ())])
        if any(reads[op] for op in order if op.is_dot or (op in passed and op in self.after_last_dots)):
            return {}

        editor, picked = Editor(program, self.op), dict[Op, Op]()
        for op in order:
            rows = self._rows_of(op)
            inputs = [op, *self.op.inputs[1:]] if rows is None else [picked[x] if x in rows else x for x in op.inputs]
            picked[op] = editor.copy(self.op if rows is None else op, inputs, self._shape_of(op), op)
        return {op: [] for op in passed & self.after_last_dots} | {self.op: editor.finish_as(self.op)}

    def _rows_of(self, op: Op) -> Sequence[Op] | None:
        """The inputs whose picked rows give the op's picked rows, or None if the pick cannot pass the op."""
        if op.operation is None or op.operation.name != f"stablehlo.{op.name}":
            return None
        if op.name in POINTWISE:
            is_passed = op in self.after_last_dots or op.shape != self.full_shape
            return [x for x in op.inputs if x.shape] if is_passed else None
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
        shape = tuple(self.op.shape[i] if i in self.axes else n for i, n in enumerate(op.shape))
        return shape if self.axes else self.op.shape
