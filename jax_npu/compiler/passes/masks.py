"""Brings the masks of a softmax into the range of half precision.

A mask is added to the scores, or selects among them, with values such as -1e9, -inf or finfo(float32).min. A softmax
does not change when a row is shifted. So the host shifts each row of the mask to a peak of 0, and raises the rest to
what the device can hold. In a row that is masked throughout, f32 absorbs the scores, so there they are multiplied by 0.
Whatever needs the masked scores themselves, as a log-softmax does, is left to the host.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from jax_npu.compiler import nodes
from jax_npu.compiler.cost import SEEDS
from jax_npu.compiler.graph import Node, Unsupported, nodes_of, rewrite
from jax_npu.compiler.host_helpers import HOST_OPS, for_host
from jax_npu.compiler.nodes import along, elementwise, multiply, subtract
from jax_npu.compiler.passes.algebra import is_shifted_exp
from jax_npu.compiler.passes.simplify import identity
from jax_npu.compiler.program import Op, walk
from jax_npu.compiler.types import BOOL, FLOATS, HALF_MAX, without_repeats

_ABSORBING = 2.0**25  # Adding an ordinary score to this leaves it unchanged in f32.
_COARSE = 2.0**10  # Adding a score to this leaves none of its fraction in half precision.
_LOWEST_CONSTANT = -1e30  # Intel's compiler clamps it, which for a mask is what we want.
_LARGEST_PLAIN_BIAS = 64
_MOST_STEPS = 10  # Between the scores and their softmax.
# A large value stays large through these nodes, and through these ops of the program.
_ARITHMETIC = ("add", "subtract", "multiply", "divide", "minimum", "select")
_CARRYING_NODES = (*_ARITHMETIC, *nodes.MOVEMENT)
_CARRYING_OPS = (*_ARITHMETIC, "broadcast_in_dim", "concatenate", "convert", "pad", "reshape", "slice", "transpose")


def bring_into_range(outputs: list[Node], limit: float) -> list[Node]:
    """`limit` is the magnitude from which the device refuses an input. Raises Unsupported for masks that remain."""

    def in_range(mask: Node, axes: tuple[int, ...]) -> Node:
        lowest = _LOWEST_CONSTANT if mask.op == "constant" else -0.9 * limit
        return for_host(elementwise("maximum", _minus_peak(mask, axes), lowest))

    def rule(node: Node) -> Node | None:
        if not is_shifted_exp(node):
            return None
        x, peak = (shifted := node.inputs[0]).inputs
        axes = peak.attrs["axes"]
        if shifted.users > 1 or peak.users > 1:  # The other reader needs the row where it is.
            return None
        if _is_known_beforehand(x):  # The scores come from the host too, and may be masked already.
            return elementwise("exp", _minus_peak(in_range(x, axes), axes))
        scores, mask, unscaled = _split(x)
        if scores is x or (mask.op == "constant" and np.abs(mask.value).max() < _LARGEST_PLAIN_BIAS):
            return None
        keep = elementwise("greater", _ABSORBING, elementwise("abs", along("reduce_max", unscaled, axes)))
        kept = multiply(scores, for_host(elementwise("to_float", keep)))
        masked = nodes.broadcast(elementwise("add", kept, in_range(mask, axes), is_mask=True), x.shape)
        return elementwise("exp", _minus_peak(masked, axes))

    outputs = rewrite(_fill_empty_rows(outputs), rule)
    _require_no_mask_left(outputs)
    return outputs


def _minus_peak(x: Node, axes: tuple[int, ...]) -> Node:
    return subtract(x, along("reduce_max", x, axes))


def _is_known_beforehand(node: Node) -> bool:
    """Whether the host could compute it before the region starts."""
    sources = walk([node], lambda x: x.inputs if x.op in HOST_OPS else ())
    return all(x.op in HOST_OPS or x.op == "input" for x in sources)


def _fill_empty_rows(outputs: list[Node]) -> list[Node]:
    """Makes a plain softmax of `jax.nn.softmax(x, where=...)`, which makes NaN of an empty row and then discards it."""
    order = nodes_of(outputs)
    changed: dict[Node, Node] = {}  # The condition that each select gets.
    for total in order:
        if total.op != "reduce_sum" or (terms := total.inputs[0]).op != "select":
            continue
        (where, power, zero), axes = terms.inputs, total.attrs["axes"]
        if zero.scalar != 0 or not is_shifted_exp(power) or not _is_known_beforehand(where):
            continue
        x, peak = power.inputs[0].inputs
        is_masked = x.op == "select" and x.inputs[0] is where and x.inputs[2].scalar == -np.inf
        if is_masked and peak.attrs["axes"] == axes and _are_discarded({x, terms}, where, axes, order, outputs):
            flags = elementwise("to_float", where)
            # The new condition holds where the mask does, and throughout an empty row.
            changed[x] = elementwise("equal", flags, along("reduce_max", flags, axes))
            changed[terms] = nodes.constant(np.ones((1,) * x.rank), BOOL)
    copies: dict[Node, Node] = {}
    for node in order:
        inputs = [copies[x] for x in node.inputs]
        copies[node] = node.on(changed[node], *inputs[1:]) if node in changed else node.on(*inputs)
    return rewrite([copies[node] for node in outputs], identity)


def _are_discarded(
    values: set[Node], where: Node, axes: tuple[int, ...], order: list[Node], outputs: list[Node]
) -> bool:
    """Whether no output depends on these values in the rows in which `where` is false throughout."""
    for node in order:
        if values.isdisjoint(node.inputs[2:] if node.op == "select" and node.inputs[0] is where else node.inputs):
            continue
        if node.op not in nodes.ELEMENTWISE and (node.op not in nodes.REDUCTIONS or node.attrs["axes"] != axes):
            return False
        values.add(node)
    return values.isdisjoint(outputs)


class _Masked(NamedTuple):
    """A value as the sum of scores, which the device computes, and a mask, which the host can."""

    scores: Node
    mask: Node
    unscaled: Node  # The mask before any scaling. It is -inf where a score has yet to be dropped.


def _split(x: Node, scale: float = 1, is_alone: bool = True, steps: int = _MOST_STEPS) -> _Masked:
    """Splits x into scores and a mask.

    `scale` is the smallest factor that is applied after x, and `is_alone` means that nothing else is added to it.
    """
    zero = nodes.constant(np.zeros((1,) * x.rank))
    if _is_known_beforehand(x):
        return _Masked(zero, x, x)
    whole = _Masked(x, zero, zero)
    if not steps:
        return whole

    if x.op in ("reshape", "transpose"):
        inner = _split(x.inputs[0], scale, is_alone, steps - 1)
        return whole if inner.scores is x.inputs[0] else _Masked(*(nodes.move_operand(part, x) for part in inner))

    if x.op in ("multiply", "divide") and _is_known_beforehand(factor := x.inputs[1]):
        least = min(max(factor.scalar or 0, 0), 1) if x.op == "multiply" else 0
        inner = _split(x.inputs[0], scale * least, is_alone, steps - 1)
        if inner.scores is x.inputs[0]:
            return whole
        return _Masked(elementwise(x.op, inner.scores, factor), elementwise(x.op, inner.mask, factor), inner.unscaled)

    is_choice = x.op == "select" and _is_known_beforehand(x.inputs[0])
    if not is_choice and (x.op not in ("add", "subtract") or x.attrs.get("is_mask")):
        return whole
    operands = x.inputs[-2:]
    left, right = parts = [_split(y, scale, False, steps - 1) for y in operands]
    if (left.scores, right.scores) == operands:
        return whole
    scores, mask, unscaled = (elementwise(x.op, *x.inputs[:-2], *pair) for pair in zip(left, right, strict=True))
    rest, other = (0, 1) if right.mask is operands[1] else (1, 0)
    if parts[other].mask is not operands[other]:  # Both have scores, and only the sum of the masks absorbs them all.
        return _Masked(scores, mask, mask)
    if not is_choice:
        return _Masked(scores if (x.op, rest) == ("subtract", 1) else parts[rest].scores, mask, unscaled)

    fill, is_plain = operands[other].scalar, parts[rest].scores is operands[rest]
    if is_plain and fill is not None and abs(fill) < _LARGEST_PLAIN_BIAS:
        return whole
    # The scores stay under a fill that is low enough to hide them, because the NPU's attention op can drop only whole
    # rows. A milder fill must really replace them, since another mask could bring a score down to its level.
    if fill is not None and fill * scale < -(HALF_MAX if is_alone and is_plain else _ABSORBING):
        choices = (parts[rest].unscaled, -np.inf)
        return _Masked(parts[rest].scores, mask, elementwise("select", x.inputs[0], *choices[:: 1 if other else -1]))
    return _Masked(scores, mask, unscaled)


def _require_no_mask_left(outputs: list[Node]) -> None:
    """Sends to the host what reads a mask that the device would refuse as an input, or that would round the scores."""
    order = walk(outputs, lambda node: () if node.op == "for_host" else node.inputs)
    readers = _readers(order, [x for x in order if x.op == "input" and _lowest_fill(x) <= -HALF_MAX])
    steps = _last_steps(power.inputs[0] for power in filter(is_shifted_exp, order))
    readers += _readers(steps, [x for x in steps if _lowest_fill(x) <= -_COARSE])
    # Masked scores may also leave the region on their way to a softmax. A mask has two values, unlike a layer's bias.
    steps = _last_steps(outputs)
    fills = [x for x in steps if _lowest_fill(x) <= -_COARSE and (x.op == "input" or len(np.unique(x.value)) <= 2)]
    sums = (x for x in _readers(steps, fills) if x.op in ("add", "subtract") and not _is_known_beforehand(x))
    readers += [x for x in sums if any(term.size > 1 and _is_known_beforehand(term) for term in x.inputs)]
    reason = "it holds a mask's large values, which half precision cannot"
    if culprits := {x.origin: reason for x in readers if x.origin and x.origin.name not in SEEDS}:
        raise Unsupported(reason, culprits)


def _last_steps(values: Iterable[Node]) -> list[Node]:
    """The arithmetic that ends in these values, back to the last dot, function or mask that is in range."""
    return walk(values, lambda x: x.inputs if x.op in _CARRYING_NODES and "is_mask" not in x.attrs else ())


def _readers(order: list[Node], masks: Iterable[Node]) -> list[Node]:
    """The nodes that compute with one of the masks, or with a value that is still as large."""
    large, readers = set(masks), []
    for node in order:
        if node.op != "for_host" and not large.isdisjoint(node.inputs):
            readers += [] if node.op in nodes.MOVEMENT else [node]
            large.update([node] if node.op in _CARRYING_NODES else [])
    return readers


def _lowest_fill(x: Node) -> float:
    """The lowest value of a constant, or the lowest number that the program may have written into an input."""
    if x.op != "input":
        return x.value.min() if x.op == "constant" else 0

    def carried(op: Op) -> tuple[Op, ...]:
        return () if op.name not in _CARRYING_OPS else op.inputs[:1] if op.name == "divide" else op.inputs

    literals = (op.literal() for op in walk([x.attrs["source"]], carried) if op.dtype in FLOATS)
    return min([0, *(float(without_repeats(value).min()) for value in literals if value is not None and value.size)])
