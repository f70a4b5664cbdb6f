"""Merges equal arithmetic on indices, masks and positions, such as the sines of a rotary embedding.

Each layer of a model repeats it, and a region would take every copy as an input.
"""

from collections.abc import Hashable

from jax_npu.compiler.hlo.program import Block, Op, Program


def merge_index_arithmetic(program: Program) -> None:
    _merge(program.main, {})


def _merge(block: Block, merged: dict[Op, Op]) -> None:
    first: dict[Hashable, Op] = {}
    from_integers: set[Op] = set()  # These ops are computed from integers and constants alone.
    for op in block.ops:
        op.inputs = tuple(merged.get(x, x) for x in op.inputs)
        for inner in op.blocks:
            _merge(inner, merged)
        if not _is_plain(op):
            continue
        if all(_is_integer(x) or x in from_integers or x.name == "constant" for x in op.inputs):
            from_integers.add(op)
        if _is_integer(op) or op in from_integers or op.name == "broadcast_in_dim":
            attributes = op.operation.attributes
            values = ((attributes[i].name, attributes[i].attr) for i in range(len(attributes)))
            key = op.name, op.inputs, op.types, *values
            if first.setdefault(key, op) is not op:
                merged[op] = first[key]
    block.ops = [op for op in block.ops if op not in merged]
    block.results = [merged.get(x, x) for x in block.results]


def _is_integer(op: Op) -> bool:
    return op.dtype is not None and op.dtype.kind in "biu"


def _is_plain(op: Op) -> bool:
    is_call = op.name == "custom_call" or op.has_effect
    is_real = op.dtype is not None and op.dtype.kind != "c"  # MLIR's bindings abort on a complex constant's value.
    return is_real and op.operation is not None and not is_call and not len(op.operation.regions)
