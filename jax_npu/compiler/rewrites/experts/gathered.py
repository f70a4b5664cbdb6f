"""Finds dots whose weights are picked from a stack by an index, as in `einsum("td,tkdf->tkf", x, w[chosen])`.

As written, that makes a matrix for each token and choice. The pick may be an index, `take`, `take_along_axis` or a
`dynamic_slice`, and views and arithmetic may follow it: `q[chosen] * scales[chosen]` is `(q * scales)[chosen]`.
"""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
from jax.extend.mlir.dialects import stablehlo as hlo

from jax_npu.compiler.hlo.axes import axis_in_result
from jax_npu.compiler.hlo.dots import DotAxes, axes_of
from jax_npu.compiler.hlo.groups import RECASTS, SCALINGS, SUMS, VIEWS, WRITES
from jax_npu.compiler.hlo.program import Op, Program, combines_by, upstream, viewed
from jax_npu.compiler.hlo.types import tensor_type
from jax_npu.compiler.ir.builders import axis_groups
from jax_npu.compiler.ir.types import FLOATS, Shape, long_axes
from jax_npu.compiler.rewrites.editing import Editor
from jax_npu.compiler.rewrites.experts import tiles
from jax_npu.compiler.rewrites.experts.arrays import Spread, like, repeated, reshaped, spread, summed

_ARITHMETIC = SUMS | SCALINGS | {"convert", "negate"}  # Each keeps a NaN.
_UNPACKING = {"and", "bitcast_convert", "compare", "concatenate", "or", "select", "xor"}
_UNPACKING |= {"shift_left", "shift_right_arithmetic", "shift_right_logical"}
_PICKING = {"dynamic_slice", "gather"}
_MOST_STEPS = 16


@dataclass(frozen=True)
class _Picked:
    """A value that is `stack[ids]`."""

    indices: tuple[tuple[Op, int], ...]  # The positions along each axis that numbers the experts, and its length.
    axes: tuple[int, ...]  # The value's long axes along which the positions lie, in their order.
    # Adds the stack to the program. Its shape is (experts, *the value's shape), with 1 for each of the `axes`.
    stack: Callable[[Editor], Op]
    sources: tuple[Op, ...]  # What the stack is made from.
    in_range: Op | None = None  # From `jnp.take`, which fills a pick where this is false...
    fills_nan: bool = False  # ...and does so with NaN, unless it picks integers.

    def stack_shape(self, op: Op) -> Shape:
        experts = math.prod(length for _, length in self.indices)
        return experts, *(1 if axis in self.axes else n for axis, n in enumerate(op.shape))


def of_gathered_weights(program: Program, dot: Op) -> list[Op] | None:
    for side in (1, 0):
        picked = _picked(dot.inputs[side])
        if picked and (picked.fills_nan or not picked.in_range) and _are_experts(program, dot, side, picked):
            return _grouped(Editor(program, dot), dot, side, picked)
    return None


def _are_experts(program: Program, dot: Op, side: int, picked: _Picked) -> bool:
    """Whether matrices are picked from weights. The rows of a table, a cache and a batch of a data set are not."""
    own, shape = axes_of(dot, side), dot.inputs[side].shape
    batch, inputs, outputs = (math.prod(shape[axis] for axis in axes if axis not in picked.axes) for axes in own)
    if batch > 1 or min(inputs, outputs) == 1:
        return False
    carries = set(program.carries())
    if any(op.is_dot or op.blocks or op.name in WRITES or op in carries for op in upstream(picked.sources)):
        return False
    choosing = upstream((index for index, _ in picked.indices), lambda op: op.is_dot)
    if any(op.is_dot for op in choosing):
        return True
    # With no router to go by, `a[i] @ b` is read as data times weights, and a loop's counter as stepping through time.
    is_given = any(op.name == "argument" and op not in carries for op in choosing)
    rows = math.prod(dot.inputs[1 - side].shape[axis] for axis in axes_of(dot, 1 - side).free)
    return is_given and (bool(own.batch) or (carries.isdisjoint(choosing) and (side == 1 or rows == 1)))


def _grouped(editor: Editor, dot: Op, side: int, picked: _Picked) -> list[Op]:
    weights, x = dot.inputs[side], dot.inputs[1 - side]
    own, other = axes_of(dot, side), axes_of(dot, 1 - side)
    inputs, outputs = ([axis for axis in axes if axis not in picked.axes] for axes in (own.inner, own.free))
    # x is laid along the weights' axes, with its free axes after them. It is repeated for each choice that it shares.
    rows = [len(weights.shape) + i for i in range(len(other.free))]
    places = dict(zip(other.batch + other.inner + other.free, own.batch + own.inner + rows, strict=True))
    shape = (*weights.shape, *(x.shape[axis] for axis in other.free))
    laid = Spread(x, {axis: places[axis] for axis in long_axes(x.shape)}, shape)

    stack_axes = [0], [axis + 1 for axis in inputs], [axis + 1 for axis in outputs]
    added = [axis for axis in picked.axes if axis in own.inner]  # As k is in "tkf,tkfd->td".
    operands = laid.merged(editor, picked.axes, rows, inputs), _ids(editor, picked), Spread.of(picked.stack(editor))
    result = tiles.by_expert(editor, dot, *operands, stack_axes, is_summed=bool(added))
    if picked.in_range:
        result = tiles.filled(editor, result, reshaped(editor, picked.in_range, [picked.in_range.size]), math.nan)
    if added:
        result = editor.reshape(result, [*(shape[axis] for axis in picked.axes), result.size // result.shape[0]])
        for axis in reversed(added):
            result = editor.add(partial(summed, axis=picked.axes.index(axis)), result)
    return tiles.finish(editor, dot, result, _order(dot, side, other, [*picked.axes], outputs))


def _order(dot: Op, side: int, other: DotAxes, picks: list[int], outputs: list[int]) -> list[int]:
    """The result's axes, with those of the picks first, then the rows, and then the outputs."""
    axes = [*((side, i) for i in picks), *((1 - side, i) for i in other.free), *((side, i) for i in outputs)]
    order = [place for each in axes if (place := axis_in_result(dot, *each)) is not None]
    return order + [axis for axis in range(len(dot.shape)) if axis not in order]


def _ids(editor: Editor, picked: _Picked) -> Op:
    """The number of each pick's expert. Positions are clamped, as XLA clamps them."""

    def build(*indices: Any) -> Any:
        total = None
        for index, (op, length) in zip(indices, picked.indices, strict=True):
            wide = index if op.dtype.itemsize >= 4 else tiles.as_int32(index)
            clamped = tiles.as_int32(hlo.clamp(like(wide, 0), wide, like(wide, length - 1)))
            flat = hlo.reshape(tensor_type([op.size], np.int32), clamped)
            total = flat if total is None else hlo.add(hlo.multiply(total, like(total, length)), flat)
        return total

    return editor.add(build, *(index for index, _ in picked.indices))


def _picked(operand: Op) -> _Picked | None:
    @cache  # A value that is read twice in each step would otherwise be visited 2 ** steps times.
    def visit(op: Op, steps: int) -> _Picked | None:
        if op.name in _PICKING:
            return _pick(op)
        if not steps or not op.inputs or op.operation is None:
            return None
        if op.name == "select" and (filled := _with_fill(op)):
            return filled
        if op.name in _ARITHMETIC | _UNPACKING:
            return _combined(op, [visit(x, steps - 1) for x in op.inputs])
        if op.name in VIEWS | {"slice"} and (inner := visit(op.inputs[0], steps - 1)):
            return _moved(op, inner)
        return None

    return visit(operand, _MOST_STEPS)


def _pick(op: Op) -> _Picked | None:
    """The op, if it takes one position along some axes, and all of the others."""
    table = op.inputs[0]
    if op.name == "dynamic_slice":
        sizes, starts, axes = op.shape, dict(enumerate(op.inputs[1:])), []
    else:
        numbers, indices = hlo.GatherDimensionNumbers(op.attribute("dimension_numbers")), op.inputs[1]
        indexed, last = numbers.start_index_map, len(indices.shape) - 1
        is_joined = indices.name == "concatenate" and indices.attribute("dimension").value == last
        columns = indices.inputs if is_joined and len(indexed) > 1 else [indices]
        if len(columns) != len(indexed) or numbers.index_vector_dim < last:
            return None
        sizes, starts = op.ints("slice_sizes"), dict(zip(indexed, columns, strict=True))
        axes = [axis for axis in long_axes(op.shape) if axis not in numbers.offset_dims]
    cut = [axis for axis, n in enumerate(sizes) if n < table.shape[axis]]
    if not cut or any(sizes[axis] != 1 or axis not in starts for axis in cut):
        return None

    def stack(editor: Editor) -> Op:
        order = cut + [axis for axis in range(len(sizes)) if axis not in cut]
        return reshaped(editor, table if order == sorted(order) else editor.transpose(table, order), shape)

    picked = _Picked(tuple((starts[axis], table.shape[axis]) for axis in cut), tuple(axes), stack, (table,))
    shape = picked.stack_shape(op)
    return picked


def _with_fill(op: Op) -> _Picked | None:
    """The op, if it is the `where(in_range, table[ids], fill)` of `jnp.take`."""
    mask, picked = spread(op.inputs[0]), _pick(op.inputs[1]) if op.inputs[1].name in _PICKING else None
    if not picked or (fill := viewed(op.inputs[2], RECASTS).literal()) is None:
        return None
    if tuple(mask.places.values()) != picked.axes:
        return None
    return replace(picked, in_range=mask.source, fills_nan=op.dtype in FLOATS and bool(np.isnan(fill).all()))


def _moved(op: Op, inner: _Picked) -> _Picked | None:
    """A view or a slice of picks, if it keeps them apart from the axes of their matrices."""
    (x,) = op.inputs
    axes: Any
    if op.name == "reshape":
        groups = [(old, new) for old, new in axis_groups(x.shape, op.shape) if set(old) & set(inner.axes)]
        if tuple(axis for old, _ in groups for axis in old) != inner.axes:
            return None
        axes = tuple(axis for _, new in groups for axis in new)
    else:
        axes = tuple(axis_in_result(op, 0, axis) for axis in inner.axes)
        if [op.shape[axis] for axis in axes] != [x.shape[axis] for axis in inner.axes]:
            return None

    def build(value: Any) -> Any:
        if op.name == "transpose":
            return hlo.transpose(value, [0, *(axis + 1 for axis in op.ints("permutation"))])
        if op.name == "broadcast_in_dim":
            return repeated(value, shape, [0, *(axis + 1 for axis in op.ints("broadcast_dimensions"))])
        limits = (1 if axis in axes else n for axis, n in enumerate(op.ints("limit_indices")))
        return hlo.slice(value, [0, *op.ints("start_indices")], [shape[0], *limits], [1, *op.ints("strides")])

    def stack(editor: Editor) -> Op:
        before = inner.stack(editor)
        return reshaped(editor, before, shape) if op.name == "reshape" else editor.add(build, before)

    picked = replace(inner, axes=axes, stack=stack)
    shape = picked.stack_shape(op)
    return picked


def _combined(op: Op, parts: list[_Picked | None]) -> _Picked | None:
    """Arithmetic on picks of the same experts and on values that all picks share, or such picks joined."""
    if not (picks := [part for part in parts if part]):
        return None
    first, masks = picks[0], [part.in_range for part in picks if part.in_range]
    forms = {(part.axes, *((_form(index), length) for index, length in part.indices)) for part in picks}
    shared = {x: spread(x) for x, part in zip(op.inputs, parts, strict=True) if not part}
    varying = {axis for x in shared.values() for axis in x.places.values()}
    if len(forms) > 1 or len(set(map(_form, masks))) > 1 or not varying.isdisjoint(first.axes):
        return None
    splits_words = op.name == "bitcast_convert" and op.size > op.inputs[0].size  # This adds a last axis.
    if len(op.inputs[0].shape) != len(op.shape) and not splits_words:
        return None
    shape, joined = first.stack_shape(op), op.attribute("dimension")
    if joined is not None and (shared or joined.value in first.axes):
        return None

    def for_all(editor: Editor, x: Spread) -> Op:
        whole = Spread(x.source, {axis: place + 1 for axis, place in x.places.items()}, shape)
        return whole.merged(editor, *([axis] for axis in range(len(shape))))

    def stack(editor: Editor) -> Op:
        pairs = zip(op.inputs, parts, strict=True)
        inputs = [part.stack(editor) if part else for_all(editor, shared[x]) for x, part in pairs]
        if joined is not None:
            return editor.add(lambda *values: hlo.concatenate(list(values), joined.value + 1), *inputs)
        return editor.copy(op, inputs, shape, op)

    sources = (*(x for part in picks for x in part.sources), *shared)
    fills_nan = op.name in _ARITHMETIC and op.dtype in FLOATS and any(part.fills_nan for part in picks)
    return _Picked(first.indices, first.axes, stack, sources, masks[0] if masks else None, fills_nan)


def _form(op: Op, steps: int = _MOST_STEPS // 2) -> Hashable:
    """What is equal for integers that are computed alike, and have the same elements in the same order."""
    source, places, shape = spread(op)
    layout = tuple(long_axes(shape).index(place) for place in places.values()), tuple(n for n in shape if n > 1)
    if source.name == "constant":
        return layout, source.attribute("value")
    if steps and source.name == "reduce" and source.size == source.inputs[0].size:  # It reduces no long axis.
        return layout, combines_by(source), *(_form(x, steps - 1) for x in source.inputs)
    if steps and source.name in ("add", "and", "compare", "convert", "select"):
        return layout, source.name, source.direction, source.dtype, *(_form(x, steps - 1) for x in source.inputs)
    return layout, source
