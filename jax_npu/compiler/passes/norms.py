"""Recognises layer norm and RMS norm. Group norm is a layer norm between two reshapes."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from itertools import permutations

import numpy as np

from jax_npu.compiler.graph import Node, nodes_of, rewrite
from jax_npu.compiler.nodes import add, along, elementwise, multiply, reshape, subtract, transpose
from jax_npu.compiler.passes.algebra import factors, is_reduction, offset, product, scaled, terms, without
from jax_npu.compiler.passes.indices import trace

_NO_EPSILON = 1e-37  # About the least that f32 holds. It keeps the direction of a zero vector finite.


@dataclass(frozen=True)
class Spread:
    """`scale` times the root mean square of x, or its standard deviation if `centred`, with an epsilon."""

    x: Node
    axes: tuple[int, ...]
    centred: bool
    scale: float
    epsilon: float
    mode: str

    def is_divided(self, node: Node) -> bool:
        """Whether `node` is what the norm divides by this."""
        return _centre_of(node, self.axes) is self.x if self.centred else node is self.x

    def norm(self) -> Node:
        kind = "layer_norm" if self.centred else "rms_norm"
        return multiply(along(kind, self.x, self.axes, epsilon=self.epsilon, mode=self.mode), 1 / self.scale)


def _centre_of(node: Node, axes: tuple[int, ...]) -> Node | None:
    """The x of x - mean(x)."""
    return (
        node.inputs[0] if node.op == "subtract" and is_reduction(node.inputs[1], "mean", node.inputs[0], axes) else None
    )


def _squared(node: Node) -> Node | None:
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
    if squares.op not in ("reduce_mean", "reduce_sum") or not (x := _squared(squares.inputs[0])) or scale <= 0:
        return None
    axes = squares.attrs["axes"]
    if node.op == "subtract":
        mean = _squared(node.inputs[1])
        matches = mean and squares.op == "reduce_mean" and is_reduction(mean, "mean", x, axes)
        return (x, axes, True, scale) if matches else None
    scale *= x.size / squares.size if squares.op == "reduce_sum" else 1
    centre = _centre_of(x, axes)
    return centre or x, axes, centre is not None, scale


def spread(node: Node) -> Spread | None:
    """Reads sqrt(variance + epsilon), or sqrt(variance) + epsilon."""
    outside, root = offset(node)
    if root.op != "sqrt":
        return None
    inside, variance = offset(root.inputs[0])
    if not (found := _variance(variance)):
        return None
    x, axes, centred, scale = found
    if inside > 0 and not outside:
        return Spread(x, axes, centred, math.sqrt(scale), inside / scale, "inside_sqrt")
    if outside > 0 and not inside and centred:
        return Spread(x, axes, centred, math.sqrt(scale), outside / math.sqrt(scale), "outside_sqrt")
    return None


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


def length_without_squares(node: Node) -> Node | None:
    """For what is left, such as x / max(|x|, epsilon). A vector's length is its product with its own direction."""
    if node.op != "sqrt":
        return None
    total = node.inputs[0]
    if total.op == "maximum" and (floor := total.inputs[1].scalar or 0) > 0:
        length = length_without_squares(node.on(total.inputs[0]))
        return length and elementwise("maximum", length, math.sqrt(floor))
    if total.op != "reduce_sum" or not (x := _squared(total.inputs[0])):
        return None
    direction = along("rms_norm", x, total.attrs["axes"], epsilon=_NO_EPSILON, mode="inside_sqrt")
    root_mean_square = elementwise("abs", along("reduce_mean", multiply(x, direction), total.attrs["axes"]))
    return multiply(root_mean_square, math.sqrt(x.size / total.size))


def hide_near_misses(outputs: list[Node]) -> list[Node]:
    """OpenVINO makes a norm of a centred x over its deviation without checking that the two means share their axes."""
    means = Counter(node.inputs[0].origin for node in nodes_of(outputs) if node.op == "reduce_mean")

    def the_other_way_round(node: Node) -> Node | None:
        if node.op != "subtract" or not is_reduction(node.inputs[1], "mean", x := node.inputs[0]):
            return None
        return multiply(subtract(node.inputs[1], x), -1) if means[x.origin] > 1 else None

    return rewrite(outputs, the_other_way_round)


RULES = (norm, centre_first, group_norm)
