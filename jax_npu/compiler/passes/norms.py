"""Recognises layer norm and RMS norm. Group norm is a layer norm between two reshapes."""

import math
from dataclasses import dataclass

from jax_npu.compiler.graph import Node
from jax_npu.compiler.nodes import along, multiply
from jax_npu.compiler.passes.algebra import factors, is_reduction, offset, product, scaled, without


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


RULES = (norm,)
