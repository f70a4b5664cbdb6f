"""Reads through `optimization_barrier`, which returns its operands unchanged.

`jax.checkpoint` passes a layer's weights and inputs through one, so that a compiler computes the layer a second time
in the backward pass. Without the barrier, weights stay weights, the step is one region, and the two copies merge.
The activations are then held as if there were no checkpoint. If they are too large for that, they keep their barriers.
"""

from collections.abc import Callable

from jax.extend.mlir.dialects import stablehlo as hlo

from jax_npu.compiler.hlo.locations import is_recomputed
from jax_npu.compiler.hlo.program import Op, Program
from jax_npu.compiler.ir.types import BF16, F16, F32, FLOATS
from jax_npu.compiler.rewrites.editing import Editor, redirect

_MOST_HELD_BYTES = 4e9  # Of the dots' results that checkpoints would compute again.
_BITS = {F32: (8, 23), BF16: (8, 7), F16: (5, 10)}  # Of the exponent and of the mantissa.


def free_weights(program: Program) -> None:
    """Removes the barriers from values that depend on no dot, so that `unroll_layers` can see loops over weights."""
    activations = {x for x in program.carries() if x.dtype in FLOATS}
    for op in program.main.all_ops():
        inputs = [passed] if (passed := op.behind_barrier) else op.inputs
        if op.is_dot or op.blocks or not activations.isdisjoint(inputs):
            activations.add(op)
    _free(program, lambda x: x not in activations)


def free_activations(program: Program) -> None:
    """Removes the remaining barriers, if there is memory for that."""
    if sum(op.nbytes for op in program.main.all_ops() if op.is_dot and is_recomputed(op)) <= _MOST_HELD_BYTES:
        _free(program, lambda x: True)


def _rounds_to_its_own_type(op: Op) -> bool:
    """Whether it is the `reduce_precision` that a checkpoint's policy puts on each value that it saves."""
    if op.name != "reduce_precision":
        return False
    return _BITS.get(op.dtype) == (op.attribute("exponent_bits").value, op.attribute("mantissa_bits").value)


def _free(program: Program, is_freed: Callable[[Op], bool]) -> None:
    sources: dict[Op, Op] = {}
    for op in program.main.all_ops():
        x = op.inputs[0] if _rounds_to_its_own_type(op) else op.behind_barrier
        if x and x.dtype is not None and is_freed(x):
            x = sources[op] = sources.get(x, x)
            # The host keeps a barrier there, or XLA would make `x` of `(x + c) - c` and of `f32(bf16(x))`.
            x.is_fenced |= x.dtype in FLOATS and x.name != "argument"
    if not sources:
        return
    redirect(program.main, sources)
    for block in program.blocks():
        kept: dict[Op, list[Op]] = {op: [] for op in block.ops if op.name == "optimization_barrier" and op.types[1:]}
        for op in (op for op in block.ops if op.name == "result" and op.inputs[0] in kept):
            kept[op.inputs[0]].append(op)
        block.substitute({op: [] for results in kept.values() for op in results})
        block.substitute({barrier: _barrier_for(program, barrier, results) for barrier, results in kept.items()})


def _barrier_for(program: Program, barrier: Op, results: list[Op]) -> list[Op]:
    """The ops of a barrier that has only these of its results."""
    if not results:
        return []
    editor = Editor(program, barrier)
    editor.add(lambda *x: hlo.OptimizationBarrierOp(x).results[0], *(barrier.inputs[op.index] for op in results))
    if len(results) == 1:
        results[0].index = 0
        return editor.finish_as(results[0])
    for index, op in enumerate(results):
        op.inputs, op.index = (editor.ops[0],), index
    return [editor.ops[0], *results]
