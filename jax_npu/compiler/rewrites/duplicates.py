"""Merges the ops of a block that compute equal values.

Each layer of a model repeats the arithmetic on positions, such as the sines of a rotary embedding, and a region would
take every copy as an input. A backward pass under `jax.checkpoint` repeats whole layers.
"""

from collections.abc import Hashable, Iterator
from typing import Any

from jax_npu.compiler.hlo.locations import backward_ops
from jax_npu.compiler.hlo.program import Op, Program
from jax_npu.compiler.ir.types import FLOATS
from jax_npu.compiler.rewrites.editing import redirect

_NEVER_SCALED = ("broadcast_in_dim", "constant")


def merge_equal_values(program: Program) -> None:
    merged: dict[Op, Op] = {}
    for block in [program.main, *program.blocks()[:0:-1]]:  # Outer blocks come first.
        first: dict[Hashable, Op] = {}
        # Loss scaling multiplies a backward pass by a power of two, so its values stay apart from the forward pass's.
        scaled = {op for op in backward_ops(block.ops) if op.dtype in FLOATS and op.name not in _NEVER_SCALED}
        for op in filter(_is_plain, block.ops):
            key = op.name, tuple(merged.get(x, x) for x in op.inputs), op.types, op.index, op in scaled
            if (equal := first.setdefault((*key, *_details(op.operation, {})), op)) is not op:
                merged[op] = equal
                equal.is_fenced |= op.is_fenced
        redirect(block, merged)


def _is_plain(op: Op) -> bool:
    is_opaque = op.is_opaque or op.name == "optimization_barrier"
    return not is_opaque and (op.dtype is not None or len(op.types) > 1)


def _details(operation: Any, numbers: dict[Any, int]) -> Iterator[Hashable]:
    """The attributes, and the operations in any regions, such as a reducer. `numbers` has those regions' values."""
    if operation is None:
        return
    attributes = operation.attributes
    if operation.name == "stablehlo.constant" and "complex" in str(operation.results[0].type):
        yield object()  # It equals no other, since MLIR's bindings abort on a complex constant's value.
        return
    named = {attributes[i].name: attributes[i].attr for i in range(len(attributes))}
    if operation.name == "stablehlo.composite" and named["name"].value.startswith("chlo."):
        del named["decomposition"]  # Each use of an op such as `top_k` names its own copy of one function.
    yield from named.items()
    for block in (block for region in operation.regions for block in region):
        for value in block.arguments:
            numbers[value] = len(numbers)
        for inner in (view.operation for view in block):
            # A value from outside has no number. It is among the op's inputs, in the order of its uses.
            yield inner.name, *map(numbers.get, inner.operands), *(value.type for value in inner.results)
            yield from _details(inner, numbers)
            for value in inner.results:
                numbers[value] = len(numbers)
