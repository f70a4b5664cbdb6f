"""Computes in half precision the masks that the host would compute in f32, with fills such as -1e9 or -inf.

Each value that may hold a fill becomes a pair: `coarse * 2**15 + fine`. Fills go into `coarse`, and an ordinary bias
into `fine`, so that neither rounds the other. Fills beyond 2**25 absorb any score in f32, and only their order matters.
They get stand-ins in the same order, which leave room for sums.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jax_npu.compiler.ir import builders, ops
from jax_npu.compiler.ir.builders import add, elementwise, multiply, reduce_max, subtract
from jax_npu.compiler.ir.graph import nodes_of, rewrite
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import F32, HALF_MAX
from jax_npu.compiler.passes.hostless import set_aside
from jax_npu.compiler.passes.normalise import simplify

_UNIT = 2.0**15
_LEAST_FILL = 2.0**10
_ABSORBING = 2.0**25 / _UNIT  # From this coarse value up, adding a score changes nothing in f32.
_LARGEST, _INFINITE = 2.0**13, 2.0**14  # The stand-ins of the largest f32, and of infinity.


class _Pair(NamedTuple):
    coarse: Node
    fine: Node

    def apply(self, function: Callable[[Node], Node]) -> "_Pair":
        return _Pair(*(x if x.scalar == 0 else function(x) for x in self))


def set_masks_aside(outputs: list[Node]) -> list[Node]:
    return rewrite(outputs, _in_half_precision)


def _in_half_precision(node: Node) -> Node | None:
    if not isinstance(node, ops.ForHost):
        return None
    order = nodes_of([node.x])
    if not any(map(_has_fill, order)):
        return set_aside(node.x)
    pairs: dict[Node, _Pair] = {}
    plain: dict[Node, Node] = {}  # The same values as single numbers, clipped to the range of f16.
    filled: set[Node] = set()  # The values that a constant fill reaches.
    for x in order:
        result = _computed(x, pairs, plain, filled)
        if _has_fill(x) or not filled.isdisjoint(x.inputs):
            filled.update([x] if isinstance(result, _Pair) else [])
        if isinstance(result, _Pair):
            pairs[x], plain[x] = result, _joined(result) if x in filled else x.on(*map(plain.__getitem__, x.inputs))
        else:
            plain[x] = result
    result = _joined(pairs[node.x]) if node.x in pairs else plain[node.x]
    return set_aside(*rewrite([builders.broadcast(result, node.shape)], *simplify.RULES))


def _has_fill(x: Node) -> bool:
    if not isinstance(x, ops.Constant) or x.dtype != F32:
        return False
    return x.value.min() <= -_LEAST_FILL or x.value.max() > HALF_MAX


def _computed(x: Node, pairs: dict[Node, _Pair], plain: dict[Node, Node], filled: set[Node]) -> _Pair | Node:
    def pair(y: Node) -> _Pair:
        return pairs.get(y) or _Pair(builders.number(0, y), plain[y])

    as_it_is = x.on(*(plain[y] for y in x.inputs))
    match x:
        case ops.Constant(value) if _has_fill(x):
            return _of_constant(value)
        case ops.Input() | ops.Log() if x.dtype == F32 and not isinstance(getattr(x, "source", None), Node):
            return _of_unknown(as_it_is)
        case _ if pairs.keys().isdisjoint(x.inputs):
            return as_it_is
        case ops.Maximum(_, ops.Constant(scalar=float(floor))) if floor >= -HALF_MAX:
            return as_it_is
        case ops.Add(a, b) | ops.Subtract(a, b):
            coarse, fine = (_sum(type(x), *parts) for parts in zip(pair(a), pair(b), strict=True))
            is_absorbed = elementwise(ops.Greater, elementwise(ops.Abs, coarse), _ABSORBING)
            return _Pair(coarse, fine if fine.scalar == 0 else elementwise(ops.Select, is_absorbed, 0, fine))
        case ops.Multiply(a, b):
            a, b = sorted((a, b), key=lambda y: (y in filled, y in pairs), reverse=True)
            return pair(a).apply(lambda part: multiply(part, plain[b]))
        case ops.Divide(a, b) if a in pairs:
            return pair(a).apply(lambda part: builders.divide(part, plain[b]))
        case ops.Select(condition, a, b):
            return _chosen(plain[condition], pair(a), pair(b))
        case ops.Maximum(a, b) | ops.Minimum(a, b):
            is_larger = _compared(ops.Greater, pair(a), pair(b))
            return _chosen(is_larger, *map(pair, (a, b) if isinstance(x, ops.Maximum) else (b, a)))
        case ops.Comparison(a, b):
            return _compared(type(x), pair(a), pair(b))
        case ops.Abs(a) if pair(a).fine.scalar == 0:
            return pair(a).apply(ops.Abs)
        case ops.Abs(a):
            return _chosen(elementwise(ops.Greater, plain[a], 0), pair(a), pair(a).apply(lambda y: multiply(y, -1)))
        case ops.ReduceMax(a, axes):
            coarse, fine = pair(a)
            peak = reduce_max(builders.broadcast(coarse, a.shape), axes)
            at_peak = elementwise(ops.Select, elementwise(ops.Equal, coarse, peak), fine, -HALF_MAX)
            return _Pair(peak, fine if fine.scalar == 0 else reduce_max(builders.broadcast(at_peak, a.shape), axes))
        case ops.Movement() | ops.Take():
            moved = x.inputs[:1] if isinstance(x, ops.Take) else x.inputs
            return _Pair(*(_moved(x, parts) for parts in zip(*map(pair, moved), strict=True)))
    return as_it_is


def _of_constant(value: np.ndarray) -> _Pair:
    is_fill, size = np.abs(value) >= _LEAST_FILL, np.abs(value.astype(np.float64)) / _UNIT
    ends = np.log2([_ABSORBING, float(np.finfo(F32).max) / _UNIT]), np.log2([_ABSORBING, _LARGEST])
    stand_in = np.where(np.isinf(size), _INFINITE, 2 ** np.interp(np.log2(np.maximum(size, _ABSORBING)), *ends))
    coarse = np.copysign(np.where(size > _ABSORBING, stand_in, size), value)
    parts = np.where(is_fill, coarse, 0), np.where(is_fill, 0, value)
    return _Pair(*(builders.constant(part if part.any() else np.zeros((1,) * part.ndim)) for part in parts))


def _of_unknown(x: Node) -> _Pair:
    """An input or a logarithm may hold a fill too. The NPU tells only that it is beyond the range of f16."""
    is_fill = elementwise(ops.Greater, -HALF_MAX / 2, x)
    return _Pair(elementwise(ops.Select, is_fill, -2 * _ABSORBING, 0), elementwise(ops.Select, is_fill, 0, x))


def _joined(pair: _Pair) -> Node:
    return add(multiply(ops.Clamp(pair.coarse, -HALF_MAX / _UNIT, HALF_MAX / _UNIT), _UNIT), pair.fine)


def _sum(op: type[ops.Elementwise], a: Node, b: Node) -> Node:
    return a if b.scalar == 0 else elementwise(op, a, b)


def _chosen(condition: Node, a: _Pair, b: _Pair) -> _Pair:
    parts = zip(a, b, strict=True)
    return _Pair(*(x if x.scalar == y.scalar == 0 else elementwise(ops.Select, condition, x, y) for x, y in parts))


def _compared(test: type[ops.Elementwise], a: _Pair, b: _Pair) -> Node:
    if a.fine.scalar == b.fine.scalar == 0:
        return elementwise(test, a.coarse, b.coarse)
    return elementwise(test, _joined(_Pair(*map(subtract, a, b))), 0)


def _moved(movement: Node, parts: tuple[Node, ...]) -> Node:
    if all(part.scalar == 0 for part in parts):
        return builders.number(0, movement)
    wide = (builders.broadcast(part, x.shape) for part, x in zip(parts, movement.inputs, strict=False))
    return movement.on(*wide, *movement.inputs[len(parts) :])
