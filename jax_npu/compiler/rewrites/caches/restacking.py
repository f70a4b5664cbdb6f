"""Writes the new rows of a stacked cache in place, so that the host does not copy all of it to stack it again.

`stack([cache[0].at[i].set(k), cache[1].at[i].set(v)])` becomes `cache.at[0, i].set(k).at[1, i].set(v)`. Attention
still reads the layer that the program wrote into, which only a region then computes.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo as hlo

from jax_npu.compiler.hlo.caches.indices import KnownIndices
from jax_npu.compiler.hlo.caches.stacks import Part, Parts
from jax_npu.compiler.hlo.caches.writes import can_be_cache, scatter_numbers, set_by_scatter, update_of, window_of
from jax_npu.compiler.hlo.groups import WRITES
from jax_npu.compiler.hlo.program import Block, Op, Program
from jax_npu.compiler.hlo.types import constant, with_shape
from jax_npu.compiler.rewrites.editing import Editor, drop_unread


def write_in_place(program: Program) -> None:
    for block in program.blocks():
        if any(op.name in WRITES for op in block.ops):
            _rewrite(program, block)


def _rewrite(program: Program, block: Block) -> None:
    parts = Parts(block, filter(can_be_cache, block.arguments))
    # For an argument and some writes, the op that has made them in place.
    done: dict[tuple[Op, ...], Op] = {(op,): op for op in block.arguments}
    replacements, liftable = {}, {op for op in parts.of if op.name in WRITES and _can_be_lifted(op, parts)}
    originals = {op: replace(op) for op in liftable}  # A write may be overwritten below, and be needed again later.
    for op, part in parts.of.items():
        if not (part.writes and part.is_whole and op.shape == part.source.shape and part.has_all_writes):
            continue
        steps = (part.source, *(write for write in parts.of if write in part.writes))
        if op is steps[-1] and done.get(steps[:-1]) is op.inputs[0]:
            done[steps] = op
        if steps in done or not part.writes <= liftable:
            continue
        editor = Editor(program, op)
        for count, write in enumerate(steps[1:], 1):
            if steps[: count + 1] not in done:
                lift = _lift_scatter if originals[write].name == "scatter" else _lift_window
                build = partial(lift, originals[write], parts.of[write], parts.known)
                done[steps[: count + 1]] = editor.add(build, done[steps[:count]], *originals[write].inputs[1:])
        replacements[op], done[steps] = editor.finish_as(op), op
    if replacements:
        block.substitute(replacements)
        drop_unread(block, parts.of)


def _can_be_lifted(write: Op, parts: Parts) -> bool:
    """Whether an index out of range would be clamped or dropped in the stack, just as it is in the part."""
    part, (lengths, starts) = parts.of[write], window_of(write)
    batch = scatter_numbers(write).input_batching_dims if write.name == "scatter" else []
    if any(write.shape[axis] != part.source.shape[own] for axis, own in part.axes.items() if axis in (*starts, *batch)):
        return False
    # An axis of length 1 loses its index. A window's is clamped to 0 anyway, but a scatter's must be 0.
    lost = (parts.known(*start) for axis, start in starts.items() if axis not in part.axes)
    if write.name == "scatter" and any(known is None or known.any() for known in lost):
        return False
    # The stack's axes need indices, whose type must hold them.
    return all(x.dtype.itemsize >= 4 for x, _ in starts.values()) and bool(starts) and 0 not in lengths


def _lift_window(write: Op, part: Part, _: KnownIndices, stack: Any, update: Any, *starts: Any) -> ir.Value:
    """Makes a `dynamic_update_slice` of the part on its whole stack."""
    given = {own: axis for axis, own in part.axes.items()}
    index_type, corner = write.inputs[2].dtype, enumerate(part.box.corner)
    indices = [starts[given[own]] if own in given else constant(np.array(at), index_type) for own, at in corner]
    lengths = [update_of(write).shape[given[own]] if own in given else 1 for own in range(len(indices))]
    return hlo.dynamic_update_slice(stack, _arranged(update, [given[own] for own in sorted(given)], lengths), indices)


def _lift_scatter(write: Op, part: Part, known: KnownIndices, stack: Any, indices: Any, update: Any) -> ir.Value:
    """Makes a `scatter` of the part on its whole stack. Each axis that the part lacks gets a column of indices."""
    old, (lengths, starts), axes = scatter_numbers(write), window_of(write), part.axes
    (*places, _), index_type = write.inputs[1].shape, write.inputs[1].dtype

    def column(table: Op, pick: slice) -> ir.Value:
        if (values := known(table, pick)) is not None:  # A slice of the table would hide that it is known.
            return constant(values.reshape(*places, 1), index_type)
        return hlo.slice(indices, [0] * len(places) + [pick.start], [*places, pick.start + 1], [1] * len(table.shape))

    columns = {axes[axis]: column(*start) for axis, start in starts.items() if axis in axes}
    batch = {
        axes[axis]: at
        for axis, at in zip(old.input_batching_dims, old.scatter_indices_batching_dims, strict=True)
        if axis in axes
    }
    single = old.inserted_window_dims + old.input_batching_dims
    spanned = zip((axis for axis in range(len(lengths)) if axis not in single), old.update_window_dims, strict=True)
    windows = dict(sorted((axes[axis], at) for axis, at in spanned if axis in axes))
    for own, at in enumerate(part.box.corner):
        if own not in columns and own not in batch and (at or own not in windows):
            columns[own] = constant(np.full((*places, 1), at), index_type)

    shape = update_of(write).shape
    order = [*(at for at in range(len(shape)) if at not in old.update_window_dims), *windows.values()]
    numbers = hlo.ScatterDimensionNumbers.get(
        update_window_dims=list(range(len(places), len(order))),
        inserted_window_dims=[own for own in range(len(part.box.corner)) if own not in windows and own not in batch],
        input_batching_dims=sorted(batch),
        scatter_indices_batching_dims=[batch[own] for own in sorted(batch)],
        scattered_dims_to_operand_dims=sorted(columns),
        index_vector_dim=len(places),
    )
    table = hlo.concatenate([columns[own] for own in sorted(columns)], len(places))
    return set_by_scatter(stack, table, _arranged(update, order, [shape[at] for at in order]), numbers)


def _arranged(x: Any, order: list[int], shape: list[int]) -> ir.Value:
    """The value with these axes in this order, and in this shape. Its other axes have length 1."""
    if order != sorted(order):
        x = hlo.transpose(x, [*order, *(axis for axis in range(x.type.rank) if axis not in order)])
    return hlo.reshape(with_shape(x.type, shape), x)
