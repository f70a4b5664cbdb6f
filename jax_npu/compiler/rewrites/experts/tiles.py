"""Multiplies each row by its expert's matrix, in shapes that do not depend on which experts are chosen.

With few rows, as for a token, each row gathers its matrix. More rows are dealt into *tiles* of one height. Each expert
has a tile of its own, which needs no gather, and its further rows go to *spare* tiles, which gather their matrices.
`(rows - 1) // height` spares are enough even if one expert gets every row.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jax.extend.mlir.dialects import stablehlo as hlo

from jax_npu.compiler.hlo.program import Op
from jax_npu.compiler.hlo.types import compare, tensor_type, with_shape
from jax_npu.compiler.ir.types import F32, FLOATS, I32
from jax_npu.compiler.rewrites.editing import Editor
from jax_npu.compiler.rewrites.experts.arrays import (
    Spread,
    like,
    repeated,
    reshaped,
    running_sums,
    segment_sums,
    summed,
    taken,
)

_TALLEST = 256  # With this many rows, the arithmetic takes longer than reading the matrix, so more would gain nothing.


class Tiles(NamedTuple):
    spares: Op  # The expert of each spare tile.
    slots: Op  # For each row, `tile * height + its place in the tile`. It is past the end if the row has no expert.
    rows: Op  # For each slot, the number of its row, or -1.


def height_for(rows: int, experts: int, tallest: int = _TALLEST) -> int:
    """A power of two, up to twice an expert's fair share. The tiles then hold less than three times the rows."""
    return 2 ** int(math.log2(max(1, min(2 * rows // experts, rows - 1, tallest)))) if rows > 2 * experts else 1


def deal(editor: Editor, ids: Op, experts: int, height: int) -> Tiles:
    """`ids` has the expert of each row. A row with the number `experts` has none."""
    spares = (ids.size - 1) // height
    slots = (experts + spares) * height

    def one_hot(ids: Any) -> Any:
        table = repeated(ids, [*ids.type.shape, experts], [0])
        return hlo.convert(table.type, compare(table, hlo.iota(table.type, 1), "EQ"))

    def spares_of_each(hot: Any) -> Any:
        sizes = summed(hot, 0)
        return hlo.divide(hlo.subtract(sizes, like(sizes, 1)), like(sizes, height))  # -1 / height is 0.

    def slots_of(ids: Any, hot: Any, needed: Any, ends: Any) -> Any:
        place = hlo.subtract(summed(hlo.multiply(hot, running_sums(hot)), 1), like(ids, 1))  # Among its expert's rows.
        before_spares = hlo.add(taken(hlo.subtract(ends, needed), ids), like(ids, experts - 1))
        tile = hlo.select(compare(place, like(ids, height), "LT"), ids, before_spares)
        slot = hlo.add(hlo.multiply(tile, like(ids, height)), place)
        return hlo.select(compare(ids, like(ids, experts), "LT"), slot, like(ids, slots))

    def experts_of(ends: Any) -> Any:
        table = repeated(ends, [spares, experts], [1])
        return summed(as_int32(compare(table, hlo.iota(table.type, 0), "LE")), 1)

    def rows_of(places: Any) -> Any:
        counted = segment_sums(hlo.add(hlo.iota(places.type, 0), like(places, 1)), places, slots)
        return hlo.subtract(counted, like(counted, 1))

    hot = editor.add(one_hot, ids)
    needed = editor.add(spares_of_each, hot)
    ends = editor.add(running_sums, needed)
    places = editor.add(slots_of, ids, hot, needed, ends)
    return Tiles(editor.add(experts_of, ends), places, editor.add(rows_of, places))


def own_and_spare(editor: Editor, rows: Op, experts: int, height: int) -> list[Op]:
    """Cuts a vector with an element for each slot into the part for the experts' own tiles, and that for the spares."""
    ends = [0, experts * height], [experts * height, rows.size]
    return [editor.add(partial(hlo.slice, start_indices=[a], limit_indices=[b], strides=[1]), rows) for a, b in ends]


def batched(editor: Editor, dot: Op, x: Op, y: Op, inner: tuple[int, int], is_summed: bool = False) -> Op:
    """A dot like `dot`, of two stacks of matrices. If the results are to be summed, they are at least f32."""
    with (context := dot.types[0].context):
        numbers = hlo.DotDimensionNumbers.get([0], [0], [inner[0]], [inner[1]])
    element = replace(dot, types=(tensor_type((), F32, context),)) if is_summed and dot.dtype in FLOATS else dot
    shape = x.shape[0], x.shape[3 - inner[0]], y.shape[3 - inner[1]]
    return editor.copy(dot, [x, y], shape, element, dot_dimension_numbers=numbers)


def by_expert(
    editor: Editor, dot: Op, x: Op, ids: Op, stack: Spread, axes: Sequence[Sequence[int]], is_summed: bool = False
) -> Op:
    """`x[i] @ stack[ids[i]]` for each matrix of x. `axes` are the stack's axes of experts, of inputs and of outputs."""
    numbering, inputs, outputs = axes
    is_swapped = max(inputs, default=0) > max(outputs, default=0)  # The host need not transpose all the experts.
    matrices = stack.merged(editor, numbering, *((outputs, inputs) if is_swapped else (inputs, outputs)))
    (count, rows, width), experts, inner = x.shape, matrices.shape[0], (2, 2 if is_swapped else 1)
    if (height := height_for(count, experts, _TALLEST // rows)) == 1:
        return batched(editor, dot, x, _picked(editor, matrices, ids), inner, is_summed)
    tiles = deal(editor, ids, experts, height)
    flat, products = reshaped(editor, x, [count, rows * width]), []
    parts = own_and_spare(editor, tiles.rows, experts, height)
    for part, weights in zip(parts, (matrices, _picked(editor, matrices, tiles.spares)), strict=True):
        dealt = editor.reshape(editor.add(taken, flat, part), [weights.shape[0], height * rows, width])
        product = batched(editor, dot, dealt, weights, inner, is_summed)
        products.append(editor.reshape(product, [part.size, product.size // part.size]))
    return editor.add(lambda own, spare, slots: taken(hlo.concatenate([own, spare], 0), slots), *products, tiles.slots)


def _picked(editor: Editor, matrices: Op, experts: Op) -> Op:
    gather = editor.add(taken, matrices, experts)
    gather.picks_experts = True
    return gather


def filled(editor: Editor, x: Op, keeps: Op, fill: float) -> Op:
    """x, with `fill` in each row that `keeps` is false for."""
    return editor.add(lambda x, keeps: hlo.select(repeated(keeps, x.type.shape, [0]), x, like(x, fill)), x, keeps)


def as_int32(x: Any) -> Any:
    return hlo.convert(tensor_type(x.type.shape, I32), x)


def finish(editor: Editor, dot: Op, x: Op, order: Sequence[int]) -> list[Op]:
    """Makes x the value of `dot`. x holds its elements with the result's axes in this order."""
    x = editor.reshape(x, [dot.shape[axis] for axis in order])
    if list(order) != sorted(order):
        x = editor.transpose(x, np.argsort(order).tolist())
    if x.dtype != dot.dtype:
        editor.add(lambda value: hlo.convert(with_shape(dot.types[0], dot.shape), value), x)
    return editor.finish_as(dot)
