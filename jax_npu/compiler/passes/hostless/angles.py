"""Takes the sine of `position * frequency`, as in a rotary embedding, without rounding the angle to half precision.

At position 3000, f16 would be off by up to a radian. So the angle is kept as a *phase*: an int32 that counts 2**-32 of
a turn. Its overflow drops the whole turns, exactly, and only the rest becomes a float.
"""

import math
from typing import NamedTuple

import numpy as np

from jax_npu.compiler.ir import builders, ops
from jax_npu.compiler.ir import exact_builders as exact
from jax_npu.compiler.ir.exact_ops import FromInteger
from jax_npu.compiler.ir.graph import Unsupported, rewrite, walk
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import I32
from jax_npu.compiler.passes.hostless import set_aside
from jax_npu.compiler.passes.normalise import simplify

_UNIT = 2 * math.pi / 2**32
_SPLIT = 17  # A phase is converted in two parts, at this bit, since each must fit f16.
_IMPRECISE = "it is the sine or cosine of a function of integers, which half precision would round too much"


class _Multiple(NamedTuple):
    """`integers * factor + offset`, where the last two are constants that broadcast against the first."""

    integers: Node
    factor: np.ndarray
    offset: np.ndarray


def reduce_angles(outputs: list[Node]) -> list[Node]:
    return rewrite(outputs, *simplify.RULES, _reduced)


def _reduced(node: Node) -> Node | None:
    if not isinstance(node, ops.Sin | ops.Cos):
        return None
    if phase := _phase(node.x):
        high = builders.multiply(FromInteger(exact.shift_right(phase, _SPLIT)), _UNIT * 2**_SPLIT)
        return builders.broadcast(set_aside(node.on(high)), node.shape)
    before = walk([node.x], lambda x: () if isinstance(x, ops.Layer | FromInteger) else x.inputs)
    if any(isinstance(x, FromInteger) for x in before):
        raise Unsupported(_IMPRECISE, {node.origin: _IMPRECISE})
    return None


def _phase(angle: Node) -> Node | None:
    if multiple := _as_multiple(angle):
        factor, offset = (_phase_of_constant(x, angle) for x in multiple[1:])
        return exact.add(exact.multiply(multiple.integers, factor), offset)
    if isinstance(angle, ops.Constant):
        return _phase_of_constant(angle.value, angle)
    if not isinstance(angle, ops.Add | ops.Subtract | ops.Movement):
        return None
    if len(phases := [phase for x in angle.inputs if (phase := _phase(x))]) < len(angle.inputs):
        return None
    if isinstance(angle, ops.Movement):
        return angle.on(*(builders.broadcast(phase, x.shape) for phase, x in zip(phases, angle.inputs, strict=True)))
    return exact.add(*phases) if isinstance(angle, ops.Add) else exact.subtract(*phases)


def _phase_of_constant(angle: np.ndarray, like: Node) -> Node:
    units = np.round(angle.astype(np.float64) % (2 * math.pi) / _UNIT).astype(np.int64)
    return builders.with_rank(builders.constant(units, I32), like.rank)


def _as_multiple(x: Node) -> _Multiple | None:
    match x:
        case FromInteger(integers):
            return _Multiple(integers, np.ones(()), np.zeros(()))
        case ops.Multiply(y, ops.Constant(value)) if found := _as_multiple(y):
            return _Multiple(found.integers, found.factor * value, found.offset * value)
        case ops.Add(y, ops.Constant(value)) if found := _as_multiple(y):
            return found._replace(offset=found.offset + value)
        case ops.Matmul(y, z, (False, False)) if y.shape[-1] == 1:  # An outer product, as an einsum writes it.
            y, z = sorted((builders.with_rank(each, x.rank) for each in (y, z)), key=_is_constant)
            return _as_multiple(ops.Multiply(y, builders.unbroadcast(z)))
        case ops.Movement(inputs=[y]) if (found := _as_multiple(y)) and found.factor.size == found.offset.size == 1:
            moved = x.on(builders.broadcast(found.integers, y.shape))
            return _Multiple(moved, found.factor.reshape(()), found.offset.reshape(()))
    return None


def _is_constant(x: Node) -> bool:
    return builders.array_of(x) is not None
