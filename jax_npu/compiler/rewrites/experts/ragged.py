"""Finds `lax.ragged_dot` and its gradients in the form that JAX lowers them to, which an exported function has too.

That form repeats x for every group, zeroes the rows that are not the group's, and multiplies all of it:
`einsum("gmk,gkn->mn", where((starts <= row) & (row < ends), x, 0), w)`, where `ends` is `cumsum(group_sizes)`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jax.extend.mlir.dialects import stablehlo as hlo

from jax_npu.compiler.hlo.axes import axis_in_result
from jax_npu.compiler.hlo.dots import DotAxes, axes_of
from jax_npu.compiler.hlo.groups import RECASTS, VIEWS
from jax_npu.compiler.hlo.program import Op, Program, combines_by, viewed
from jax_npu.compiler.hlo.types import compare, with_shape
from jax_npu.compiler.rewrites.editing import Editor, is_zero
from jax_npu.compiler.rewrites.experts import tiles
from jax_npu.compiler.rewrites.experts.arrays import Spread, like, segment_sums, spread, summed, taken

_LEAST_HEIGHT_OF_SUMS = 8  # Each tile's product is a whole matrix, which the host must add to its group's.


@dataclass(frozen=True)
class _Masked:
    """An operand that holds x in the group of each row, and zeros in the other groups."""

    operand: Op
    x: Spread
    row: int  # The operand's axis of rows...
    group: int  # ...and of groups.
    ends: Spread

    def varies_along(self, axes: Sequence[int]) -> bool:
        return not {self.row, *self.ends.places.values()}.isdisjoint(axes)

    def values(self, editor: Editor, *groups: Sequence[int]) -> Op:
        x = self.x.merged(editor, *groups)
        return x if x.dtype == self.operand.dtype else editor.copy(self.operand, [x], x.shape, self.operand)

    def ids(self, editor: Editor, batch: Sequence[int], rows: Sequence[int]) -> tuple[Op, Op]:
        """Each row's group, and whether it has one. Each member of the batch has its own groups, numbered in turn.

        No group's size may be negative, which `ragged_dot` leaves undefined.
        """
        groups, members = self.operand.shape[self.group], math.prod(self.operand.shape[axis] for axis in batch)

        def passed(ends: Any, row: Any) -> Any:
            return summed(tiles.as_int32(compare(ends, row, "LE")), 2)

        def numbered(own: Any, has_group: Any) -> Any:
            first = hlo.multiply(hlo.iota(own.type, 0), like(own, groups))
            return hlo.select(has_group, hlo.add(first, own), like(own, members * groups))

        shape, sizes = self.operand.shape, self.ends.source.types[0]
        row = Spread(editor.add(lambda: hlo.iota(with_shape(sizes, [shape[self.row]]), 0)), {0: self.row}, shape)
        own = editor.add(passed, *(x.merged(editor, batch, rows, [self.group]) for x in (self.ends, row)))
        has_group = editor.add(lambda own: compare(own, like(own, groups), "LT"), own)
        ids = editor.add(numbered, own, has_group)
        return editor.reshape(ids, [ids.size]), editor.reshape(has_group, [ids.size])


def of_ragged_groups(program: Program, dot: Op) -> list[Op] | None:
    if not (left := _masked(dot.inputs[0])):
        return None
    axes = axes_of(dot, 0), axes_of(dot, 1)
    if left.group in axes[0].inner:
        return _rows_by_group(Editor(program, dot), dot, left, *axes)
    right = _masked(dot.inputs[1])
    return _sums_by_group(Editor(program, dot), dot, left, right, *axes) if right else None


def _rows_by_group(editor: Editor, dot: Op, masked: _Masked, left: DotAxes, right: DotAxes) -> list[Op] | None:
    """Each row times its group's matrix."""
    place = left.inner.index(masked.group)
    inner, inputs = (axes.inner[:place] + axes.inner[place + 1 :] for axes in (left, right))
    if masked.varies_along(inner):
        return None
    ids, has_group = masked.ids(editor, left.batch, left.free)
    x = masked.values(editor, left.batch + left.free, [], inner)
    stack_axes = [*right.batch, right.inner[place]], inputs, right.free
    product = tiles.by_expert(editor, dot, x, ids, Spread.of(dot.inputs[1]), stack_axes)
    return tiles.finish(editor, dot, tiles.filled(editor, product, has_group, 0), range(len(dot.shape)))


def _sums_by_group(editor: Editor, dot: Op, x: _Masked, y: _Masked, left: DotAxes, right: DotAxes) -> list[Op] | None:
    """`x[rows].T @ y[rows]` for the rows of each group, which is the gradient of the groups' matrices."""
    if x.group not in left.batch or x.varies_along(left.free) or y.varies_along(right.free):
        return None
    paired = dict(zip(right.batch + right.inner, left.batch + left.inner, strict=True))
    if _mask_of(x, {axis: axis for axis in paired.values()}) != _mask_of(y, paired):
        return None
    batches = [axis for axis in left.batch if axis != x.group], [axis for axis in right.batch if axis != y.group]
    groups = math.prod(x.operand.shape[axis] for axis in left.batch)
    ids, _ = x.ids(editor, batches[0], left.inner)
    if (height := tiles.height_for(ids.size, groups)) < _LEAST_HEIGHT_OF_SUMS:
        return None
    dealt = tiles.deal(editor, ids, groups, height)
    xs, ys = (
        x.values(editor, batches[0] + left.inner, left.free),
        y.values(editor, batches[1] + right.inner, right.free),
    )

    def products_of(rows: Op) -> Op:
        is_used = editor.add(lambda rows: compare(rows, like(rows, 0), "GE"), rows)
        both = (tiles.filled(editor, editor.add(taken, values, rows), is_used, 0) for values in (xs, ys))
        x, y = (editor.reshape(each, [rows.size // height, height, each.shape[1]]) for each in both)
        return tiles.batched(editor, dot, x, y, (1, 1), is_summed=True)

    own, spare = map(products_of, tiles.own_and_spare(editor, dealt.rows, groups, height))
    sums = editor.add(lambda own, spare, ids: hlo.add(own, segment_sums(spare, ids, groups)), own, spare, dealt.spares)
    first: Any = [axis_in_result(dot, 0, axis) for axis in (*batches[0], x.group)]
    return tiles.finish(editor, dot, sums, [*first, *range(len(first), len(dot.shape))])


def _mask_of(masked: _Masked, places: dict[int, int]) -> object:
    """What is equal for operands with the same mask, once their axes are at these places."""
    ends = {axis: places[place] for axis, place in masked.ends.places.items()}
    return spread(masked.ends.source.inputs[0]), ends, places[masked.group], places[masked.row]


def _masked(operand: Op) -> _Masked | None:
    select = spread(operand.inputs[0] if operand.name == "convert" else operand)
    if select.source.name != "select" or select.source.size != operand.size:
        return None
    mask, x, zeros = select.source.inputs
    if mask.name != "and" or mask.shape != x.shape or not is_zero(viewed(zeros, RECASTS)):
        return None
    if [test.direction for test in mask.inputs] != ["LE", "LT"]:
        return None
    starts, row, same_row, ends = (select.deeper(each) for test in mask.inputs for each in test.inputs)
    if (axis := _axis_of_sums(ends.source)) is None or not _is_shifted(starts.source, ends.source, axis):
        return None
    if starts.places != ends.places or row != same_row or row.source.name != "iota":
        return None
    counted, group, values = row.source.attribute("iota_dimension").value, ends.places[axis], select.deeper(x)
    if group in (row.places.get(counted), *values.places.values()) or counted not in row.places:
        return None
    return _Masked(operand, values, row.places[counted], group, ends)


def _axis_of_sums(ends: Op) -> int | None:
    """The axis along which the op is a `cumsum` of integers, if it is one."""
    if ends.name != "reduce_window" or ends.dtype.kind not in "iu" or combines_by(ends) != "add":
        return None
    axes = [axis for axis, n in enumerate(ends.ints("window_dimensions")) if n > 1]
    if len(axes) != 1 or ends.shape != ends.inputs[0].shape or not is_zero(viewed(ends.inputs[1])):
        return None
    length = ends.shape[axes[0]]
    is_running = ends.ints("window_dimensions")[axes[0]] == length == list(ends.attribute("padding"))[2 * axes[0]] + 1
    return axes[0] if is_running else None


def _is_shifted(starts: Op, ends: Op, axis: int) -> bool:
    """Whether `starts` is `ends - sizes`, or as JAX 0.10 has it, `concatenate([0, ends[:-1]])` along the axis."""
    if starts.name == "subtract":
        return starts.inputs == (ends, ends.inputs[0])
    if starts.name != "concatenate" or starts.shape != ends.shape or len(starts.inputs) != 2:
        return False
    first, rest = starts.inputs
    is_cut = rest.name == "slice" and rest.inputs[0] is ends and not any(rest.ints("start_indices"))
    is_cut = is_cut and rest.shape[axis] == rest.ints("limit_indices")[axis] == ends.shape[axis] - 1
    return is_cut and is_zero(viewed(first, VIEWS | {"slice"}))
