"""Recognises layer norm and RMS norm. Group norm is a layer norm between two reshapes."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from itertools import permutations
from typing import Literal

import numpy as np

from jax_npu.compiler.ir import builders, ops
from jax_npu.compiler.ir.builders import add, divide, elementwise, multiply, reduce_max, reshape, subtract, transpose
from jax_npu.compiler.ir.graph import nodes_of, rewrite
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import HALF_LEAST, HALF_NORMAL, Axes
from jax_npu.compiler.passes.normalise.algebra import factors, is_reduction, product, scaled, terms, without

_NO_EPSILON = 1e-37  # This is about the least that f32 holds. It keeps the norm of a row of zeros finite.


@dataclass(frozen=True)
class Spread:
    """`scale` times the root mean square of x, or its standard deviation if `centred`, with an epsilon."""

    x: Node
    axes: Axes
    centred: bool
    scale: float
    epsilon: float
    mode: Literal["inside_sqrt", "outside_sqrt", "floor"]  # The epsilon is added there, or is a floor of the root.

    def is_dividend(self, node: Node) -> bool:
        """Whether `node` is what a norm divides by this spread."""
        return centre_of(node, self.axes) is self.x if self.centred else node is self.x

    def norm(self) -> Node:
        return multiply(self._normalised(), 1 / self.scale)

    def _normalised(self) -> Node:
        """The device's norm op if that can take the epsilon, else a norm without one, times a correction."""
        if self.epsilon and self.mode == "inside_sqrt":
            return (ops.LayerNorm if self.centred else ops.RmsNorm)(self.x, self.axes, self.epsilon)
        row = subtract(self.x, ops.ReduceMean(self.x, self.axes)) if self.centred else self.x
        if 0 < self.epsilon < HALF_LEAST / 2:  # rms + e and sqrt(rms**2 + e**2) differ only for rows that round to 0.
            return ops.RmsNorm(row, self.axes, max(self.epsilon**2, _NO_EPSILON))
        direction = ops.RmsNorm(_over_peak(row, self.axes)[0], self.axes, _NO_EPSILON)
        if not self.epsilon:  # A row of zeros must give NaN, as it does on the host.
            peak = _peak(row, self.axes)
            return multiply(direction, divide(peak, peak))
        size = root_mean_square(row, self.axes)
        lift = 2.0 ** max(0, math.ceil(math.log2(HALF_NORMAL / self.epsilon)))
        if lift > 1:  # size / (size + e) is unchanged if both are lifted until f16 holds e. The cap averts overflow.
            size = multiply(elementwise(ops.Minimum, size, 2**15 / lift), lift)
        guarded = elementwise(ops.Maximum if self.mode == "floor" else ops.Add, size, self.epsilon * lift)
        return multiply(direction, divide(size, guarded))


def _peak(x: Node, axes: Axes) -> Node:
    return reduce_max(elementwise(ops.Abs, x), axes)


def _over_peak(x: Node, axes: Axes) -> tuple[Node, Node]:
    """x over its peak, and that peak. Intel's compiler raises a norm's epsilon to 1e-9, which a tiny row would feel."""
    peak = elementwise(ops.Maximum, _peak(x, axes), HALF_NORMAL)
    return divide(x, peak), peak


def root_mean_square(x: Node, axes: Axes) -> Node:
    """Computes it as mean(x * rms_norm(x)), which needs no square. Dividing x by its peak prevents an overflow."""
    unit, peak = _over_peak(x, axes)
    return multiply(ops.Abs(ops.ReduceMean(multiply(unit, ops.RmsNorm(unit, axes, _NO_EPSILON)), axes)), peak)


def centre_of(node: Node, axes: Axes) -> Node | None:
    """The x of x - mean(x)."""
    return node.x if isinstance(node, ops.Subtract) and is_reduction(node.y, ops.ReduceMean, node.x, axes) else None


def squared(node: Node) -> Node | None:
    """The x of x * x or of abs(x) * abs(x)."""
    match node:
        case ops.Multiply(x, y) if x is y:
            return x.x if isinstance(x, ops.Abs) else x
    return None


def _variance(node: Node) -> tuple[Node, Axes, bool, float] | None:
    """Reads a positive multiple of a mean square or of a variance as (x, axes, whether x is centred, the multiple)."""
    scale, node = scaled(node.x if isinstance(node, ops.Maximum) and node.y.scalar == 0 else node)
    match node:
        case _ if scale <= 0:
            return None
        case ops.Subtract(ops.ReduceMean(square, axes), y) if (x := squared(square)) and (mean := squared(y)):
            return (x, axes, True, scale) if is_reduction(mean, ops.ReduceMean, x, axes) else None
        case ops.ReduceMean(square, axes) | ops.ReduceSum(square, axes) if x := squared(square):
            scale *= x.size / node.size if isinstance(node, ops.ReduceSum) else 1
            centre = centre_of(x, axes)
            return centre or x, axes, centre is not None, scale
    return None


def _guard(node: Node) -> tuple[float, bool, Node]:
    """Reads x + epsilon or max(x, epsilon) as (epsilon, whether it is the latter, x)."""
    match node:
        case ops.Maximum(x, ops.Constant(scalar=float(floor))) if floor > 0:
            return floor, True, x
        case ops.Add(x, ops.Constant(scalar=float(epsilon))):
            return epsilon, False, x
    return 0.0, False, node


def spread(node: Node) -> Spread | None:
    """Reads the root of a variance, with at most one epsilon: an addend or a floor, of the variance or of the root."""
    outside, floors_root, root = _guard(node)
    gain, root = scaled(root)
    if not isinstance(root, ops.Sqrt):
        return None
    inside, floors_variance, variance = _guard(root.x)
    found = _variance(variance)
    if not found or (inside and outside) or not all(0 <= n < math.inf for n in (inside, outside)) or not gain > 0:
        return None
    x, axes, centred, scale = found
    size = gain * math.sqrt(scale)
    if floors_variance:
        return Spread(x, axes, centred, size, math.sqrt(inside / scale), "floor")
    if inside:
        return Spread(x, axes, centred, size, inside / scale, "inside_sqrt")
    return Spread(x, axes, centred, size, outside / size, "floor" if floors_root else "outside_sqrt")


def norm(node: Node) -> Node | None:
    """Finds x over its root mean square, or x - mean(x) over its deviation, among the factors of a product."""
    for divisor, power in factors(node):
        if power < 0 and (found := spread(divisor)):
            every = factors(node, whole=[found.x])
            dividend = next((x for x, power in every if power > 0 and found.is_dividend(x)), None)
            if dividend and (rest := without(every, (divisor, -1), (dividend, 1))) is not None:
                return product(found.norm(), rest)
    return None


def centre_first(node: Node) -> Node | None:
    """Turns x * f + (bias - mean(x) * f), as Keras has it, into (x - mean(x)) * f + bias."""
    every = terms(node)
    for (first, first_sign), (second, second_sign) in permutations(every, 2):
        parts = factors(second)
        negation = [(x, power) for x, power in parts if x.scalar == -1]
        mean = next((x for x, power in parts if power > 0 and isinstance(x, ops.ReduceMean)), None)
        if mean is None or first_sign < 0 or second_sign * (-1) ** len(negation) > 0:
            continue
        common = without(factors(first, whole=[mean.x]), (mean.x, 1))
        if common and without(parts, (mean, 1), *negation, *common) == []:
            total = product(subtract(mean.x, mean), common)
            for term, sign in without(every, (first, first_sign), (second, second_sign)) or []:
                total = add(total, term) if sign > 0 else subtract(total, term)
            return total
    return None


def group_norm(node: Node) -> Node | None:
    """Finds Flax's group norm, which takes statistics from a grouped view of x and repeats them for each channel."""
    every = factors(node)
    for (centred, sign), (repeated, power) in permutations(every, 2):
        if sign < 0 or not isinstance(centred, ops.Subtract):
            continue
        if not all(isinstance(builders.unviewed(x), ops.Upsample) for x in (centred.y, repeated)):
            continue
        (x, place), (mean, mean_of), (statistic, statistic_of) = map(trace, (centred.x, centred.y, repeated))
        (divisor, exponent), *others = factors(statistic)
        if others or exponent * power > 0 or not (found := spread(divisor)) or not found.centred:
            continue
        source, position = trace(found.x)
        is_same_data = x is source and x.size == found.x.size == centred.size
        if not is_same_data or not is_reduction(mean, ops.ReduceMean, found.x, found.axes):
            continue
        group = np.empty(x.size, np.int32)  # This will hold the number of each element's group.
        group[position] = np.arange(mean.size).reshape(mean.shape)
        group = group[place]
        if (group == mean_of).all() and (group == statistic_of).all():
            normalised = _within_groups(centred.x, group, found)
            return normalised and product(normalised, without(every, (centred, 1), (repeated, power)) or [])
    return None


def _within_groups(x: Node, group: np.ndarray, found: Spread) -> Node | None:
    """Normalises each group as one row. The channels move forward if that puts a group's elements side by side."""
    count = int(group.max()) + 1
    *others, last = range(x.rank)
    for order in ((*others, last), (*others[:1], last, *others[1:]), (last, *others)):
        if (group.transpose(order).reshape(count, -1) == np.arange(count)[:, None]).all():
            moved = transpose(x, order)
            rows = replace(found, x=reshape(moved, (1, count, x.size // count)), axes=(2,)).norm()
            return transpose(reshape(rows, moved.shape), np.argsort(order))
    return None


def variance_about_the_mean(node: Node) -> Node | None:
    """Turns mean(x * x) - mean(x) ** 2, which cancels, into the mean square of x - mean(x)."""
    if not isinstance(node, ops.Subtract) or not (found := _variance(node)):
        return None
    x, axes, *_ = found
    centred = subtract(x, ops.ReduceMean(x, axes))
    return ops.ReduceMean(multiply(centred, centred), axes)


def block_false_fusion(outputs: list[Node]) -> list[Node]:
    """Turns x - mean(x) into -(mean(x) - x) if x has more than one mean, so that OpenVINO sees no norm.

    OpenVINO makes a norm of a centred x over its deviation without checking that the two means share their axes.
    """
    means = Counter(node.x.origin for node in nodes_of(outputs) if isinstance(node, ops.ReduceMean))

    def the_other_way_round(node: Node) -> Node | None:
        match node:
            case ops.Subtract(x, ops.ReduceMean(y) as mean) if x is y and means[x.origin] > 1:
                return multiply(subtract(mean, x), -1)
        return None

    return rewrite(outputs, the_other_way_round)


RULES = (norm, centre_first, group_norm)


def trace(node: Node) -> tuple[Node, np.ndarray]:
    """The value that `node` is a rearrangement of, and the flat index there of each of its elements.

    With this, a pattern need not foresee every reshape and transpose.
    """
    match node:
        case ops.Reshape(x):
            source, indices = trace(x)
            return source, indices.reshape(node.shape)
        case ops.Transpose(x, order):
            source, indices = trace(x)
            return source, indices.transpose(order)
        case ops.Broadcast(x) | ops.Upsample(x):
            source, indices = trace(x)
            for axis, length in enumerate(node.shape):
                indices = indices.repeat(length // indices.shape[axis], axis)
            return source, indices
    return node, np.arange(node.size, dtype=np.int32).reshape(node.shape)
