"""Takes the sine of `position * frequency`, as in a rotary embedding, without rounding the angle to half precision.

At position 3000, f16 would be off by up to a radian. So the angle is kept as a *phase*: an int32 that counts 2**-32 of
a turn. Its overflow drops the whole turns, exactly, and only what is left becomes a float.
"""

import math
from collections import Counter
from collections.abc import Container, Iterable
from functools import reduce
from typing import NamedTuple

import numpy as np

from jax_npu.compiler.ir import builders, ops
from jax_npu.compiler.ir import integer_builders as integer
from jax_npu.compiler.ir.builders import add, broadcast, multiply, number
from jax_npu.compiler.ir.graph import Unsupported, nodes_of, rebuilt, walk
from jax_npu.compiler.ir.hostless_ops import FromInteger, ToInteger
from jax_npu.compiler.ir.node import Node, Trait
from jax_npu.compiler.ir.types import F32, I32
from jax_npu.compiler.passes.hostless import set_aside
from jax_npu.compiler.passes.hostless.integer_floats import integer_of

_UNIT = 2 * math.pi / 2**32
_MOST_STEPS = 100  # An angle is split only if its formula, written out, has no more ops than this.
_MOST_COORDINATES = 4  # A matmul that sums no more terms than this may be `positions @ frequencies`.
# These ops bound or mix their input, so the search for large integers stops at them.
_SHRINKING = ops.Layer | ops.Cos | ops.Log | ops.Sigmoid | ops.Sin | ops.Tanh
_IMPRECISE = "it is the sine or cosine of a function of integers, which half precision would round too much"


class _Angle(NamedTuple):
    """`phase * _UNIT + rest`"""

    phase: Node
    rest: Node


def set_sine_aside(node: Node) -> Node | None:
    """Hides a sine of positions from the passes, as if it came from the host."""
    if not isinstance(node, ops.Sin | ops.Cos):
        return None
    steps = walk([node.x], lambda x: x.inputs if x.has(Trait.ON_HOST) or _is_outer_product(x) else ())
    return set_aside(node) if all(x.has(Trait.ON_HOST) or _is_outer_product(x) for x in steps) else None


def reduce_angles(outputs: list[Node]) -> list[Node]:
    late: set[Node] = set()  # The values that follow from a layer.
    for node in nodes_of(outputs):
        is_layer = isinstance(node, ops.Layer | ops.Attention) and not _is_outer_product(node)
        if is_layer or not late.isdisjoint(node.inputs):
            late.add(node)

    steps = Counter[Node]()

    def make(node: Node, inputs: list[Node]) -> Node:
        copy = node.on(*inputs)
        late.update([copy] if node in late else [])
        steps[copy] = 1 + sum(steps[x] for x in inputs if x.dtype == F32 and not _is_shrinking(x))
        if not isinstance(copy, ops.Sin | ops.Cos):
            return copy
        phase, rest = _split(copy.x, 1, late) if steps[copy] <= _MOST_STEPS else _unsplit(copy.x)
        if _holds_integers(rest):
            raise Unsupported(_IMPRECISE, {node.origin: _IMPRECISE})
        if builders.array_of(phase) is not None:
            return copy
        # The phase is converted in two parts, each of which fits the range of f16.
        high, low = integer.shift_right(phase, 16), integer.bitwise_and(integer.shift_right(phase, 8), 255)
        angle = add(multiply(FromInteger(high), _UNIT * 2**16), multiply(FromInteger(low), _UNIT * 2**8))
        return broadcast(copy.on(add(angle, rest)), node.shape)

    return rebuilt(outputs, make)


def _split(x: Node, scale: float, late: Container[Node]) -> _Angle:
    """The angle `x * scale`."""
    match x:
        case ops.Constant(value) if np.isfinite(value).all():
            units = np.round(value.astype(np.float64) * scale % (2 * math.pi) / _UNIT).astype(np.int64)
            return _Angle(builders.constant(units, I32), number(0, x))
        case ops.Add(a, b) | ops.Subtract(a, b) if a not in late or b not in late:
            return _sum([_split(a, scale, late), _split(b, scale if isinstance(x, ops.Add) else -scale, late)])
        case _ if x in late:
            pass
        case ops.Multiply(y, ops.Constant(scalar=float(factor))):
            return _split(y, scale * factor, late)
        case ops.Multiply(ops.Multiply(y, ops.Constant() as first), ops.Constant() as second):
            return _split(ops.Multiply(y, multiply(first, second)), scale, late)
        case ops.Multiply(a, b) if _is_of_constants(a) or _is_of_constants(b):
            positions, frequencies = (a, b) if _is_of_constants(b) else (b, a)
            return _sum(_product(term, frequencies, scale * factor) for term, factor in _terms(positions))
        case ops.Matmul() if _is_outer_product(x):
            return _split(_spelled_out(x), scale, late)
        case ops.Movement() | ops.Select() | ops.Take():
            phases, rests = zip(*(_split(y, scale, late) for y in x.inputs if y.dtype == F32), strict=True)
            return _Angle(_moved(x, phases), _moved(x, rests))
        case _ if integers := integer_of(x):
            return _product(integers, number(1, x), scale)
    return _unsplit(multiply(x, scale))


def _unsplit(x: Node) -> _Angle:
    return _Angle(builders.constant(np.zeros((1,) * x.rank), I32), x)


def _terms(x: Node) -> list[tuple[Node, float]]:
    """Splits positions into pairs of a term and its factor. A term is int32 wherever it is provably whole."""
    if integers := integer_of(x):
        return [(integers, 1)]
    match x:
        case ops.Constant(value) if np.isfinite(value).all():
            whole = value.round()
            return [(builders.constant(whole, I32), 1), (builders.constant(value - whole), 1)]
        case ops.Multiply(y, ops.Constant(scalar=float(scale))):
            return [(term, factor * scale) for term, factor in _terms(y)]
        case ops.Add(a, b) | ops.Subtract(a, b):
            sign = 1 if isinstance(x, ops.Add) else -1
            return [*_terms(a), *((term, factor * sign) for term, factor in _terms(b))]
        case ops.Movement(inputs=[y]):
            return [(_moved(x, [term]), factor) for term, factor in _terms(y)]
        case _ if _holds_integers(x):
            return [(x, 1)]
    nearest = ops.Round(x)  # A float such as a diffusion's step 981.0 is exact in f16, but its angles are not.
    return [(ToInteger(nearest), 1), (builders.subtract(x, nearest), 1)]


def _product(positions: Node, frequencies: Node, scale: float) -> _Angle:
    if positions.dtype == I32:
        return _Angle(integer.multiply(positions, _split(frequencies, scale, ()).phase), number(0, positions))
    rest = positions if positions.scalar == 0 else multiply(positions, multiply(frequencies, scale))
    return _unsplit(rest)


def _sum(angles: Iterable[_Angle]) -> _Angle:
    phases, rests = zip(*angles, strict=True)
    return _Angle(reduce(integer.add, phases), reduce(add, rests))


def _moved(x: Node, parts: Iterable[Node]) -> Node:
    """The op that moves or selects, with these parts in place of its floats."""
    first, *_ = parts = list(parts)
    if all(part.scalar == 0 for part in parts):
        return builders.reshape(first, (1,) * x.rank)
    return x.on(*(broadcast(parts.pop(0), y.shape) if y.dtype == F32 else y for y in x.inputs))


def _is_of_constants(x: Node) -> bool:
    """Whether each element is one of some constants, as where a long text selects other frequencies."""
    if isinstance(x, ops.Movement | ops.Select | ops.Take):
        return all(_is_of_constants(y) for y in x.inputs if y.dtype == F32)
    return isinstance(x, ops.Constant) and bool(np.isfinite(x.value).all())


def _holds_integers(x: Node) -> bool:
    def sources(y: Node) -> list[Node]:
        return [] if _is_shrinking(y) else [z for z in y.inputs if z.dtype == F32]

    return any(isinstance(y, FromInteger) for y in walk([x], sources))


def _is_shrinking(x: Node) -> bool:
    return isinstance(x, _SHRINKING) and not _is_outer_product(x)


def _is_outer_product(x: Node) -> bool:
    return isinstance(x, ops.Matmul) and x.x.shape[-2 if x.swapped[0] else -1] <= _MOST_COORDINATES


def _spelled_out(product: ops.Matmul) -> Node:
    a, b = (builders.with_rank(x, product.rank) for x in product.inputs)
    a, b = (builders.swap_last_axes(x) if flag else x for x, flag in zip((a, b), product.swapped, strict=True))
    last = product.rank - 1
    pairs = ((builders.narrow(a, last, i, i + 1), builders.narrow(b, last - 1, i, i + 1)) for i in range(a.shape[-1]))
    return reduce(add, (multiply(*map(builders.unbroadcast, pair)) for pair in pairs))
