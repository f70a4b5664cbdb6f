"""Follows f32 inputs along the paths that bypass every dot, such as x in `x + layer(x)` or w in `w - rate * g`."""

from collections.abc import Collection

from jax_npu.compiler.hlo.groups import ROOTS, SCALINGS, SPLICES
from jax_npu.compiler.hlo.program import Block, Op, upstream, viewed
from jax_npu.compiler.ir.types import F32

# The host adds up to this many dots' results itself. For a longer sum, copying them all would cost too much.
LONGEST_SUM_ON_HOST = 4


def f32_inputs(block: Block) -> set[Op]:
    """The f32 values that the block does not compute itself: its arguments, and the results of loops and the like."""
    own = set(block.ops)
    outside = [x for op in block.ops for x in op.inputs if x not in own]
    opaque = [op for op in block.ops if op.blocks or op.name == "result"]
    return {op for op in (*outside, *opaque) if op.dtype == F32 and op.name != "constant"}


def carried_ops(block: Block, backward: Collection[Op]) -> set[Op]:
    """The ops through which an f32 input reaches a result of the block, with no dot or norm on the way."""
    carrying = f32_inputs(block)
    for op in block.ops:
        is_reached = any(_passes(x, op) for x in op.inputs if x in carrying)
        if is_reached and not (op.is_dot or op in backward or normalises(op)):
            carrying.add(op)
    return carrying.intersection(upstream(block.results, lambda op: op.is_dot or normalises(op)))


def _passes(x: Op, op: Op) -> bool:
    """Whether x becomes the op's data, and not a bias or a factor that is broadcast over it."""
    is_bias = op.name == "broadcast_in_dim" and len(x.shape) <= 1
    return op.name in SPLICES or (x.size >= op.size and not is_bias)


def normalises(op: Op) -> bool:
    """Whether the op scales whole rows by a root, as in `x * rsqrt(variance)` or `x / maximum(length, epsilon)`."""
    if op.name not in SCALINGS:
        return False
    factors = (viewed(x) for x in op.inputs if viewed(x).size < op.size)
    sources = upstream(factors, lambda x: x.is_dot or x.name == "reduce")
    return any(x.name in ROOTS for x in sources) and any(x.name == "reduce" for x in sources)
