"""Recognises layer norm and RMS norm. Group norm is a layer norm between two reshapes."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from itertools import permutations

import numpy as np

from jax_npu.compiler.graph import Node, nodes_of, rewrite
from jax_npu.compiler.nodes import add, along, divide, elementwise, multiply, reshape, subtract, transpose
from jax_npu.compiler.passes.algebra import factors, is_reduction, offset, product, scaled, terms, without
from jax_npu.compiler.passes.indices import trace
from jax_npu.compiler.types import HALF_LEAST, HALF_NORMAL

_NO_EPSILON = 1e-37  # About the least that f32 holds. It keeps the direction of a zero vector finite.


@dataclass(frozen=True)
class Spread:
    """`scale` times the root mean square of x, or its standard deviation if `centred`, with an epsilon."""

    x: Node
    axes: tuple[int, ...]
    centred: bool
    scale: float
    epsilon: float
    mode: str  # The epsilon is added "inside_sqrt" or "outside_sqrt", or is a "floor" of the root.

    def is_divided(self, node: Node) -> bool:
        """Whether `node` is what the norm divides by this."""
        return centre_of(node, self.axes) is self.x if self.centred else node is self.x

    def norm(self) -> Node:
        return multiply(self._normalised(), 1 / self.scale)

    def _normalised(self) -> Node:
        kind = "layer_norm" if self.centred else "rms_norm"
        if self.epsilon and (self.mode == "inside_sqrt" or (self.mode == "outside_sqrt" and self.centred)):
            return along(kind, self.x, self.axes, epsilon=self.epsilon, mode=self.mode)
        if 0 < self.epsilon < HALF_LEAST / 2:  # Only rows that round to zero can tell where such an epsilon is added.
            return along(kind, self.x, self.axes, epsilon=max(self.epsilon**2, _NO_EPSILON), mode="inside_sqrt")
        row = subtract(self.x, along("reduce_mean", self.x, self.axes)) if self.centred else self.x
        if not self.epsilon:  # A row of zeros must give NaN, as it does on the host.
            peak = _peak(row, self.axes)
            return multiply(_direction(row, self.axes), divide(peak, peak))
        size = root_mean_square(row, self.axes)
        lift = 2.0 ** max(0, math.ceil(math.log2(HALF_NORMAL / self.epsilon)))
        if lift > 1:  # Both are scaled up until f16 holds the epsilon. A size that is capped dwarfs it anyway.
            size = multiply(elementwise("minimum", size, 2**15 / lift), lift)
        guarded = elementwise("maximum" if self.mode == "floor" else "add", size, self.epsilon * lift)
        return multiply(_direction(row, self.axes), divide(size, guarded))


def _direction(x: Node, axes: tuple[int, ...]) -> Node:
    return along("rms_norm", x, axes, epsilon=_NO_EPSILON, mode="inside_sqrt")


def _peak(x: Node, axes: tuple[int, ...]) -> Node:
    return along("reduce_max", elementwise("abs", x), axes)


def root_mean_square(x: Node, axes: tuple[int, ...]) -> Node:
    """Computes it as mean(x * rms_norm(x)), which needs no square. Dividing x by its peak prevents an overflow."""
    peak = elementwise("maximum", _peak(x, axes), HALF_NORMAL)
    mean = along("reduce_mean", multiply(divide(x, peak), _direction(x, axes)), axes)
    return multiply(elementwise("abs", mean), peak)


def centre_of(node: Node, axes: tuple[int, ...]) -> Node | None:
    """The x of x - mean(x)."""
    return (
        node.inputs[0] if node.op == "subtract" and is_reduction(node.inputs[1], "mean", node.inputs[0], axes) else None
    )


def squared(node: Node) -> Node | None:
    if node.op != "multiply" or node.inputs[0] is not node.inputs[1]:
        return None
    x = node.inputs[0]
    return x.inputs[0] if x.op == "abs" else x


def _variance(node: Node) -> tuple[Node, tuple[int, ...], bool, float] | None:
    """Reads scale * mean(x * x), or a variance in either form, as (x, axes, centred, scale)."""
    if node.op == "maximum" and node.inputs[1].scalar == 0:
        node = node.inputs[0]
    scale, node = scaled(node)
    squares = node.inputs[0] if node.op == "subtract" else node
    if squares.op not in ("reduce_mean", "reduce_sum") or not (x := squared(squares.inputs[0])) or scale <= 0:
        return None
    axes = squares.attrs["axes"]
    if node.op == "subtract":
        mean = squared(node.inputs[1])
        matches = mean and squares.op == "reduce_mean" and is_reduction(mean, "mean", x, axes)
        return (x, axes, True, scale) if matches else None
    scale *= x.size / squares.size if squares.op == "reduce_sum" else 1
    centre = centre_of(x, axes)
    return centre or x, axes, centre is not None, scale


def _guard(node: Node) -> tuple[float, bool, Node]:
    """Reads x + epsilon or max(x, epsilon) as (epsilon, whether it is the latter, x)."""
    if node.op == "maximum" and (floor := node.inputs[1].scalar or 0) > 0:
        return floor, True, node.inputs[0]
    epsilon, x = offset(node)
    return epsilon, False, x


def spread(node: Node) -> Spread | None:
    """Reads the root of a variance, with at most one epsilon: an addend or a floor, of the variance or of the root."""
    outside, floors_root, root = _guard(node)
    gain, root = scaled(root)
    if root.op != "sqrt":
        return None
    inside, floors_variance, variance = _guard(root.inputs[0])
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
    for divisor, power in factors(node):
        if power < 0 and (found := spread(divisor)):
            every = factors(node, whole=[found.x])
            dividend = next((x for x, power in every if power > 0 and found.is_divided(x)), None)
            if dividend and (rest := without(every, (divisor, -1), (dividend, 1))) is not None:
                return product(found.norm(), rest)
    return None


def centre_first(node: Node) -> Node | None:
    """Turns x * f + (bias - mean(x) * f), as Keras has it, into (x - mean(x)) * f + bias."""
    every = terms(node)
    for first, second in permutations(every, 2):
        negation = [part for part in factors(second[0]) if part[0].scalar == -1]
        mean = next((x for x, power in factors(second[0]) if power > 0 and x.op == "reduce_mean"), None)
        if mean is None or first[1] < 0 or second[1] * (-1) ** len(negation) > 0:
            continue
        x = mean.inputs[0]
        common = without(factors(first[0], whole=[x]), (x, 1))
        if common and without(factors(second[0]), (mean, 1), *negation, *common) == []:
            total = product(subtract(x, mean), common)
            for term, sign in without(every, first, second) or []:
                total = add(total, term) if sign > 0 else subtract(total, term)
            return total
    return None


def group_norm(node: Node) -> Node | None:
    """As Flax has it: the statistics come from a grouped view of x, and are repeated for the channels of x itself."""
    every = factors(node)
    for (centred, sign), (repeated, power) in permutations(every, 2):
        if sign < 0 or centred.op != "subtract" or not _is_repeated(centred.inputs[1]) or not _is_repeated(repeated):
            continue
        (x, place), (mean, mean_of), (statistic, statistic_of) = map(trace, (*centred.inputs, repeated))
        (divisor, exponent), *others = factors(statistic)
        if others or exponent * power > 0 or not (found := spread(divisor)) or not found.centred:
            continue
        source, position = trace(found.x)
        if (
            x is not source
            or not is_reduction(mean, "mean", found.x, found.axes)
            or not x.size == found.x.size == centred.size
        ):
            continue
        group = np.empty(x.size, np.int32)
        group[position] = np.arange(mean.size).reshape(mean.shape)
        group = group[place]
        if (group == mean_of).all() and (group == statistic_of).all():
            normalised = _within_groups(centred.inputs[0], group, found)
            return normalised and product(normalised, without(every, (centred, 1), (repeated, power)) or [])
    return None


def _is_repeated(node: Node) -> bool:
    return node.op == "upsample" or (node.op in ("reshape", "transpose") and _is_repeated(node.inputs[0]))


def _within_groups(x: Node, group: np.ndarray, found: Spread) -> Node | None:
    """The device wants each group's elements side by side, as they are with channels first."""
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
    if node.op != "subtract" or not (found := _variance(node)):
        return None
    x, axes, *_ = found
    centred = subtract(x, along("reduce_mean", x, axes))
    return along("reduce_mean", multiply(centred, centred), axes)


def hide_near_misses(outputs: list[Node]) -> list[Node]:
    """OpenVINO makes a norm of a centred x over its deviation without checking that the two means share their axes."""
    means = Counter(node.inputs[0].origin for node in nodes_of(outputs) if node.op == "reduce_mean")

    def the_other_way_round(node: Node) -> Node | None:
        if node.op != "subtract" or not is_reduction(node.inputs[1], "mean", x := node.inputs[0]):
            return None
        return multiply(subtract(node.inputs[1], x), -1) if means[x.origin] > 1 else None

    return rewrite(outputs, the_other_way_round)


RULES = (norm, centre_first, group_norm)
