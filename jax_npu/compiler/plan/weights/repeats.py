"""Proves that a value repeats in blocks, as a scale does that serves a group of 128 weights.

A value's *blocks* have a length for each axis. The value is the same throughout each aligned block of that shape.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from jax.extend.mlir.dialects import stablehlo as hlo

from jax_npu.compiler.hlo.groups import CLIPS, LOGIC, POINTWISE, SLICES
from jax_npu.compiler.hlo.program import Op, upstream
from jax_npu.compiler.ir.builders import axis_groups
from jax_npu.compiler.ir.types import Shape

_BITWISE = {"shift_left", "shift_right_arithmetic", "shift_right_logical", "xor"}


def blocks_of(steps: Sequence[Op], known: Mapping[Op, np.ndarray]) -> Shape:
    """The blocks of a weight that have one scale and one zero point. `steps` lead from its levels to the weight."""
    blocks = {steps[0]: steps[0].shape}
    for op in upstream(steps[-1:], lambda op: op is steps[0] or op in known):
        if op is not steps[0]:
            blocks[op] = _of_values(known[op]) if op in known else _blocks(op, [blocks[x] for x in op.inputs])
    return blocks[steps[-1]]


def runs_of(shape: Shape, blocks: Shape) -> tuple[tuple[int, int], ...]:
    """Pairs of a stride in the flat array, and the length of the aligned runs of equal values at that stride."""
    return tuple((math.prod(shape[end:]), _run(shape[:end], blocks[:end])) for end in range(1, len(shape) + 1))


def _run(shape: Sequence[int], blocks: Sequence[int]) -> int:
    """The length of the blocks once these axes are merged into one."""
    run = 1
    for length, block in zip(reversed(shape), reversed(blocks), strict=True):
        run *= block
        if block < length:
            break
    return run


def _of_values(value: np.ndarray) -> Shape:
    def block(rows: np.ndarray) -> int:
        changes = (rows[1:] != rows[:-1]).any(tuple(range(1, rows.ndim)))
        return math.gcd(len(rows), *map(int, np.flatnonzero(changes) + 1))

    return tuple(block(np.moveaxis(value, axis, 0)) for axis in range(value.ndim))


def _blocks(op: Op, inputs: list[Shape]) -> Shape:
    blocks = [1] * len(op.shape)
    if op.name in POINTWISE | CLIPS | LOGIC | _BITWISE or (op.name == "bitcast_convert" and _keeps_shape(op)):
        return tuple(map(math.gcd, op.shape, *(each for each in inputs if each)))
    if op.name == "constant" and getattr(op.attribute("value"), "is_splat", False):
        return op.shape
    if op.name == "transpose":
        return tuple(inputs[0][axis] for axis in op.ints("permutation"))
    if op.name == "broadcast_in_dim":
        own = zip(op.ints("broadcast_dimensions"), op.inputs[0].shape, inputs[0], strict=True)
        varying = {axis: block for axis, length, block in own if length > 1}
        return tuple(varying.get(axis, length) for axis, length in enumerate(op.shape))
    if op.name in SLICES:
        whole = op.inputs[0].shape
        starts = op.ints("start_indices", blocks)  # A dynamic slice may start anywhere, which a start of 1 stands for.
        for axis, step in enumerate(op.ints("strides", blocks)):
            is_one = inputs[0][axis] == whole[axis]
            blocks[axis] = op.shape[axis] if is_one else math.gcd(inputs[0][axis], starts[axis], op.shape[axis])
            blocks[axis] = blocks[axis] if is_one or step == 1 else 1
    elif op.name == "reshape" and op.size:
        for old, new in axis_groups(op.inputs[0].shape, op.shape):
            run = _run([op.inputs[0].shape[axis] for axis in old], [inputs[0][axis] for axis in old])
            for axis in reversed(new):
                blocks[axis] = math.gcd(run, op.shape[axis])
                run = run // op.shape[axis] if blocks[axis] == op.shape[axis] else 1
    elif op.name == "gather":  # Equal indices pick equal slices.
        numbers = hlo.GatherDimensionNumbers(op.attribute("dimension_numbers"))
        of_indices = [(axis, block) for axis, block in enumerate(inputs[1]) if axis != numbers.index_vector_dim]
        places = (axis for axis in range(len(op.shape)) if axis not in numbers.offset_dims)
        for place, (axis, block) in zip(places, of_indices, strict=True):
            blocks[place] = 1 if axis in numbers.start_indices_batching_dims else block
    return tuple(blocks)


def _keeps_shape(op: Op) -> bool:
    return op.shape == op.inputs[0].shape
