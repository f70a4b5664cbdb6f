"""Turns `f(x @ w)[rows]` into `f(x[rows] @ w)`, as for the logits of a prompt's last token.

The host computes f, and would need every row of the dot. With the pick before it, the device computes only those rows.
"""

from collections.abc import Sequence
from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo as hlo

from jax_npu.compiler.hlo.dots import contracted_axes, has_batch_axes
from jax_npu.compiler.hlo.groups import PICKS, POINTWISE
from jax_npu.compiler.hlo.program import Block, Op, Program, after_dots, upstream
from jax_npu.compiler.ir.graph import walk
from jax_npu.compiler.ir.types import FLOATS, Shape
from jax_npu.compiler.rewrites.editing import Editor


def pick_rows_first(program: Program) -> None:
    for block in program.blocks():
        last = _last_ops(block)
        for op in _picks(block, last):
            block.substitute(_Pick(op, last).moved(program))
        for op in _picks(block, _last_ops(block)):
            block.substitute(_before_dot(program, block, op))


def _last_ops(block: Block) -> set[Op]:
    """The ops after a dot that lead to no other, unless by way of a choice, such as that of the next token."""
    leading = upstream((op for op in block.ops if op.is_dot), lambda op: op.dtype not in FLOATS)
    return after_dots(block.ops).difference(leading)


def _picks(block: Block, among: set[Op]) -> list[Op]:
    return [op for op in block.ops if op in among and op.name in PICKS and 0 < op.size < op.inputs[0].size]


def _before_dot(program: Program, block: Block, pick: Op) -> dict[Op, list[Op]]:
    """What takes the place of a pick of whole rows of a dense layer, and of that layer. Empty for any other pick."""
    whole = pick.inputs[0]
    dot = whole.inputs[0] if whole.name == "reshape" else whole
    if dot.name != "dot_general" or has_batch_axes(dot) or dot not in block.ops:  # A dot must not move into a loop.
        return {}
    (x, weights), (summed, other) = dot.inputs, contracted_axes(dot)
    is_dense = len(weights.shape) == 2 and summed == [len(x.shape) - 1] and dot.shape[-1:] == whole.shape[-1:]
    if not is_dense or not _takes_whole_rows(pick):
        return {}
    if (reads := program.main.reads())[dot] > 1 or reads[whole] > 1:
        return {}
    editor, key, width = Editor(program, dot), "limit_indices" if pick.name == "slice" else "slice_sizes", x.shape[-1]
    with dot.operation.context:
        sizes: Any = {key: ir.DenseI64ArrayAttr.get([*pick.ints(key)[:-1], width])}
        numbers = hlo.DotDimensionNumbers.get([], [], [len(pick.shape) - 1], other)
    x = editor.reshape(x, (*whole.shape[:-1], width))
    rows = editor.copy(pick, [x, *pick.inputs[1:]], (*pick.shape[:-1], width), x, **sizes)
    editor.copy(dot, [rows, weights], pick.shape, dot, dot_dimension_numbers=numbers)
    pick.callers, pick.waives_precision = dot.callers, dot.waives_precision
    return {dot: [], whole: [], pick: editor.finish_as(pick)}


def _takes_whole_rows(pick: Op) -> bool:
    """Whether the pick's last axis is all of its input's last axis."""
    width = pick.inputs[0].shape[-1]
    if pick.name != "gather":
        return pick.shape[-1] == width > 1
    offsets = hlo.GatherDimensionNumbers(pick.attribute("dimension_numbers")).offset_dims
    return pick.ints("slice_sizes")[-1] == width > 1 and offsets[-1] == len(pick.shape) - 1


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
