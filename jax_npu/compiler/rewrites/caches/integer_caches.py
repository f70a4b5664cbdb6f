"""Turns `float(write(cache, levels))` into `write(float(cache), float(levels))`, for a cache of int8.

The device computes no integers, so each layer's write would end a region. Now a region converts the old cache and adds
the new row as floats, while the host writes the integers into the cache that is returned. Floats hold any int8 exactly.
"""

from functools import partial
from typing import Any

from jax_npu.compiler.hlo.caches.writes import can_be_cache, is_plain_set, scatter_numbers, set_by_scatter, update_of
from jax_npu.compiler.hlo.groups import SLICES, VIEWS, WRITES
from jax_npu.compiler.hlo.program import Block, Op, Program, after_dots, viewed
from jax_npu.compiler.ir.graph import walk
from jax_npu.compiler.ir.types import FLOATS
from jax_npu.compiler.rewrites.editing import Editor, drop_unread

_SHOWING = VIEWS | SLICES


def convert_before_writes(program: Program) -> None:
    for block in program.blocks():
        if any(can_be_cache(op) and op.dtype not in FLOATS for op in block.arguments):
            _rewrite(program, block)


def _rewrite(program: Program, block: Block) -> None:
    after_a_dot, replacements = after_dots(block.ops), {}
    floats: dict[tuple[Op, Any], Op] = {}  # Each op of integers as floats of some type. Layers of a stack share these.
    for op in (op for op in block.ops if op.name == "convert" and op.dtype in FLOATS):
        write, cache = viewed(op.inputs[0], _SHOWING), viewed(op.inputs[0], _SHOWING | WRITES)
        is_cache = cache in block.arguments and can_be_cache(cache) and cache.dtype not in FLOATS
        if not is_cache or not _is_set(write) or update_of(write) not in after_a_dot:
            continue
        editor = Editor(program, op)
        for x in walk(op.inputs, _moved):
            if x is op.inputs[0] or (x, op.dtype) not in floats:
                inputs = [floats[y, op.dtype] if y in _moved(x) else y for y in x.inputs]
                floats[x, op.dtype] = _as_floats(editor, x, inputs, op)
        replacements[op], floats[op.inputs[0], op.dtype] = editor.finish_as(op), op
    block.substitute(replacements)
    drop_unread(block, {x for x, _ in floats})


def _is_set(op: Op) -> bool:
    return op.name in WRITES and len(op.types) == 1 and is_plain_set(op)


def _moved(op: Op) -> tuple[Op, ...]:
    """The inputs whose elements the op only moves."""
    return (op.inputs[0], update_of(op)) if _is_set(op) else op.inputs[:1] if op.name in _SHOWING else ()


def _as_floats(editor: Editor, op: Op, inputs: list[Op], conversion: Op) -> Op:
    if not _moved(op):
        return editor.copy(conversion, [op], op.shape, conversion)
    if op.name == "scatter":
        return editor.add(partial(set_by_scatter, numbers=scatter_numbers(op)), *inputs)
    return editor.copy(op, inputs, op.shape, conversion)
