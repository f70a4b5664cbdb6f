"""Brings the masks of a softmax into the range of half precision.

A mask is added to the scores, or selects among them, with values such as -1e9, -inf or finfo(float32).min. A softmax
does not change when a row is shifted. So the host shifts each row of the mask to a peak of 0, and raises the rest to
what the device can hold. In a row that is masked throughout, f32 absorbs the scores, so there they are multiplied by 0.
Whatever needs the masked scores themselves, as a log-softmax does, is left to the host.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from jax_npu.compiler.ir import builders, ops
from jax_npu.compiler.ir.builders import elementwise, for_host, multiply, reduce_max, subtract
from jax_npu.compiler.ir.graph import Unsupported, nodes_of, rebuilt, rewrite, walk
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import BOOL, HALF_MAX, Axes, Shape, with_length
from jax_npu.compiler.passes.normalise.algebra import is_known_beforehand, is_shifted_exp
from jax_npu.compiler.passes.normalise.simplify import identity

ABSORBING = 2.0**25  # Adding an ordinary score to this leaves it unchanged in f32.
_COARSE = 2.0**10  # Adding a score to this leaves none of its fraction in half precision.
_HIDING = -(2.0**13)  # A fill this low is meant to hide its keys.
_LOWEST_CONSTANT = -1e30  # Intel's compiler clamps such a constant, which does a mask no harm.
_LARGEST_PLAIN_BIAS = 64  # A constant below this magnitude is an ordinary bias, and not a mask.
_MOST_STEPS = 11  # A mask is looked for this many ops before its softmax.
_KEEPS_LARGE = ops.Add | ops.Subtract | ops.Multiply | ops.Divide | ops.Minimum | ops.Select | ops.Movement

_Shift = Callable[[Node, Node, Axes, float], tuple[Node, Node]]


def shifted_in_f32(mask: Node, unscaled: Node, axes: Axes, lowest: float) -> tuple[Node, Node]:
    """The mask with each row from `lowest` up to 0, and a factor for each row's scores: 0 if f32 absorbs them."""
    lowest = _LOWEST_CONSTANT if isinstance(mask, ops.Constant) else lowest
    keeps_scores = elementwise(ops.Greater, ABSORBING, elementwise(ops.Abs, reduce_max(unscaled, axes)))
    return elementwise(ops.Maximum, minus_peak(mask, axes), lowest), elementwise(ops.ToFloat, keeps_scores)


def bring_into_range(outputs: list[Node], limit: float, shift: _Shift = shifted_in_f32) -> list[Node]:
    """Keeps each mask below `limit`, from which the device refuses an input. Raises Unsupported for any that remain."""

    def rule(node: Node) -> Node | None:
        match node:
            case ops.Exp(ops.Subtract(x, ops.ReduceMax(y, axes) as peak) as shifted) if x is y:
                # Any other user of the peak or of the shifted row would see that the row has moved.
                is_alone = max(shifted.users, peak.users) <= 1
                if is_alone and (masked := _with_mask_in_range(_deepened(x), axes, lowest_mask(limit), shift)):
                    return ops.Exp(minus_peak(masked, axes))
        return None

    outputs = rewrite(_fill_empty_rows(outputs), rule)
    _require_no_mask_left(outputs)
    return outputs


def lowest_mask(limit: float) -> float:
    """The value that hides a score, in a mask that comes from the host."""
    return -0.9 * limit


def mask_of(x: Node) -> Node:
    """The masked scores x as they would be if every score were 0."""
    return _split(x, scale=1, is_alone=True, steps=_MOST_STEPS).mask


def _deepened(x: Node) -> Node:
    """Lowers the fill of `where(mask, scores, -1e4)` until it hides any score, so that the device needs no select.

    The softmax changes only if all of a row's scores are as low as the fill, where half precision counts in eights.
    """
    match x:
        case ops.Select(test, scores, ops.Constant(scalar=float(fill))) if _is_hidden_by(fill, test, scores):
            return builders.broadcast(elementwise(ops.Select, test, scores, _LOWEST_CONSTANT), x.shape)
        case ops.Select(test, ops.Constant(scalar=float(fill)), scores) if _is_hidden_by(fill, test, scores):
            return builders.broadcast(elementwise(ops.Select, test, _LOWEST_CONSTANT, scores), x.shape)
    return x


def _is_hidden_by(fill: float, test: Node, scores: Node) -> bool:
    """Whether a mild fill is the only mask. A second one could bring the scores down to its level."""
    return -HALF_MAX <= fill <= _HIDING and is_known_beforehand(test) and mask_of(scores).scalar == 0


def _with_mask_in_range(x: Node, axes: Axes, lowest: float, shift: _Shift) -> Node | None:
    """A value that has the same softmax as x and that the device can hold, or None if x has no mask."""
    if is_known_beforehand(x):  # The scores come from the host too, and may be masked already.
        return builders.broadcast(for_host(shift(x, x, axes, lowest)[0]), x.shape)
    scores, mask, unscaled = _split(x, scale=1, is_alone=True, steps=_MOST_STEPS)
    if scores is x or _is_plain_bias(mask):
        return None
    in_range, factor = map(for_host, shift(mask, unscaled, axes, lowest))
    return builders.broadcast(ops.Add(multiply(scores, factor), in_range, is_mask=True), x.shape)


def minus_peak(x: Node, axes: Axes) -> Node:
    return subtract(x, reduce_max(x, axes))


def _fill_empty_rows(outputs: list[Node]) -> list[Node]:
    """Makes a plain softmax of `jax.nn.softmax(x, where=...)`, which makes NaN of an empty row and then discards it.

    This serves a gradient, which reads the exponentials and their sum too, so that `guards.remove` leaves them.
    """
    order = nodes_of(outputs)
    conditions: dict[Node, Node] = {}  # The new condition of each select that changes.
    for node in order:
        match node:
            case ops.ReduceSum(ops.Select(where, ops.Exp(ops.Subtract(ops.Select() as x)), zero) as terms, axes):
                is_masked = x.condition is where and x.on_false.scalar == -np.inf and zero.scalar == 0
                is_softmax = is_masked and is_shifted_exp(terms.on_true, axes) and is_known_beforehand(where)
                if is_softmax and _are_discarded({x, terms}, where, axes, order, outputs):
                    flags = elementwise(ops.ToFloat, where)
                    # The new condition holds where the mask does, and throughout an empty row.
                    conditions[x] = elementwise(ops.Equal, flags, reduce_max(flags, axes))
                    conditions[terms] = builders.constant(np.ones((1,) * x.rank), BOOL)
    filled = rebuilt(outputs, lambda x, new: x.on(conditions[x], *new[1:]) if x in conditions else x.on(*new))
    return rewrite(filled, identity)


def _are_discarded(values: set[Node], where: Node, axes: Axes, order: list[Node], outputs: list[Node]) -> bool:
    """Whether no output depends on these values in the rows in which `where` is false throughout."""
    for node in order:
        read = [node.on_false] if isinstance(node, ops.Select) and node.condition is where else node.inputs
        if not values.isdisjoint(read):
            values.add(node)
    stay_in_rows = (isinstance(x, ops.Elementwise) or (isinstance(x, ops.Reduction) and x.axes == axes) for x in values)
    return all(stay_in_rows) and values.isdisjoint(outputs)


class _Masked(NamedTuple):
    """A value as the sum of scores, which the device computes, and a mask, which the host can."""

    scores: Node
    mask: Node
    unscaled: Node  # The mask before any scaling, with -inf where `scores` keeps what a select had replaced.


def _split(x: Node, scale: float, is_alone: bool, steps: int) -> _Masked:
    """Splits x into scores and a mask. If it finds no mask, the scores are x itself.

    `scale` is the smallest factor that is applied after x, and `is_alone` means that nothing else is added to it.
    """
    whole = _Masked(x, zero := builders.number(0, x), zero)
    match x:
        case _ if is_known_beforehand(x):
            return _Masked(zero, x, x)
        case _ if not steps:
            return whole
        case ops.Reshape(y) | ops.Transpose(y):
            if (inner := _split(y, scale, is_alone, steps - 1)).scores is not y:
                return _Masked(*(builders.move_operand(part, x) for part in inner))
        case ops.Multiply(y, factor) | ops.Divide(y, factor) if is_known_beforehand(factor):
            least = min(max(factor.scalar or 0, 0), 1) if isinstance(x, ops.Multiply) else 0
            scores, mask, unscaled = _split(y, scale * least, is_alone, steps - 1)
            if scores is not y:
                return _Masked(elementwise(type(x), scores, factor), elementwise(type(x), mask, factor), unscaled)
        case ops.Maximum(y, ops.Constant(scalar=float(floor))) if floor * scale < -ABSORBING:
            if (inner := _split(y, scale, is_alone, steps - 1)).scores is not y:
                return inner._replace(mask=elementwise(ops.Maximum, inner.mask, floor))
        case ops.Add(is_mask=False) | ops.Subtract():
            return _split_both(x, scale, is_alone, steps - 1) or whole
        case ops.Select(condition) if is_known_beforehand(condition):
            return _split_both(x, scale, is_alone, steps - 1) or whole
        case ops.Concat():
            return _split_parts(x, scale, steps - 1) or whole
    return whole


def _split_parts(x: ops.Concat, scale: float, steps: int) -> _Masked | None:
    """Splits masked scores that are joined to others, such as an attention sink's. Gives None if it finds no mask."""
    zero = builders.number(0, x)
    splits = [_Masked(y, zero, zero) if _is_plain_bias(y) else _split(y, scale, False, steps) for y in x.parts]
    if all(split.scores is y or is_known_beforehand(y) for split, y in zip(splits, x.parts, strict=True)):
        return None

    def joined(values: Iterable[Node], shape: Shape) -> Node:
        shapes = (with_length(shape, x.axis, y.shape[x.axis]) for y in x.parts)
        return builders.concat([*map(builders.broadcast, values, shapes)], x.axis)

    scores, mask, unscaled = zip(*splits, strict=True)
    shape = np.broadcast_shapes(*(with_length(y.shape, x.axis, 1) for y in mask + unscaled))
    return _Masked(joined(scores, x.shape), joined(mask, shape), joined(unscaled, shape))


def _is_plain_bias(x: Node) -> bool:
    return isinstance(x := builders.unbroadcast(x), ops.Constant) and np.abs(x.value).max() < _LARGEST_PLAIN_BIAS


def _split_both(x: ops.Elementwise, scale: float, is_alone: bool, steps: int) -> _Masked | None:
    """Splits a sum, a difference or a select by splitting its two operands. Gives None if it finds no mask."""
    condition, operands = x.inputs[:-2], x.inputs[-2:]
    left, right = parts = [_split(y, scale, False, steps) for y in operands]
    if (left.scores, right.scores) == operands:
        return None
    scores, mask, unscaled = (elementwise(type(x), *condition, *pair) for pair in zip(left, right, strict=True))
    scores_side, mask_side = (0, 1) if right.mask is operands[1] else (1, 0)
    if parts[mask_side].mask is not operands[mask_side]:  # Both have scores, which only the whole mask can absorb.
        return _Masked(scores, mask, mask)
    if isinstance(x, ops.Subtract) and scores_side == 1:  # In `mask - scores`, the scores must still be negated.
        return _Masked(scores, mask, unscaled)
    if not isinstance(x, ops.Select):
        return _Masked(parts[scores_side].scores, mask, unscaled)

    fill, is_plain = operands[mask_side].scalar, parts[scores_side].scores is operands[scores_side]
    if is_plain and fill is not None and abs(fill) < _LARGEST_PLAIN_BIAS:
        return None
    # The scores stay under a fill that is low enough to hide them, because the NPU's attention op can drop only whole
    # rows. A milder fill must really replace them, since another mask could bring a score down to its level.
    if fill is not None and fill * scale < -(HALF_MAX if is_alone and is_plain else ABSORBING):
        choices = (left.unscaled, -np.inf) if scores_side == 0 else (-np.inf, right.unscaled)
        return _Masked(parts[scores_side].scores, mask, elementwise(ops.Select, x.condition, *choices))
    if x.condition.shape[-1:] == (1,):  # A factor for whole rows can move to the queries, and a select cannot.
        factor = elementwise(ops.Select, x.condition, mask_side, scores_side)  # It is 1 on the side of the scores.
        scores = multiply(parts[scores_side].scores, for_host(factor))
    return _Masked(scores, mask, unscaled)


def _require_no_mask_left(outputs: list[Node]) -> None:
    """Sends to the host what reads a mask that the device would refuse as an input, or that would round the scores."""
    order = walk(outputs, lambda node: () if isinstance(node, ops.ForHost) else node.inputs)
    readers = _readers(order, [x for x in order if isinstance(x, ops.Input) and x.lowest_fill <= -HALF_MAX])
    steps = _last_steps(power.inputs[0] for power in filter(is_shifted_exp, order))
    readers += _readers(steps, filter(_is_coarse, steps))
    # Masked scores may also leave the region on their way to a softmax. A mask has two values, unlike a layer's bias.
    steps = _last_steps(outputs)
    fills = [x for x in filter(_is_coarse, steps) if not isinstance(x, ops.Constant) or len(np.unique(x.value)) <= 2]
    sums = (x for x in _readers(steps, fills) if isinstance(x, ops.Add | ops.Subtract) and not is_known_beforehand(x))
    readers += [x for x in sums if any(term.size > 1 and is_known_beforehand(term) for term in x.inputs)]
    reason = "it holds a mask's large values, which half precision cannot"
    if culprits := {x.origin: reason for x in readers if x.origin and not x.origin.is_dot}:
        raise Unsupported(reason, culprits)


def _last_steps(values: Iterable[Node]) -> list[Node]:
    """The arithmetic that ends in these values, back to the last dot, function or mask that is in range."""
    return walk(
        values, lambda x: x.inputs if isinstance(x, _KEEPS_LARGE) and not (isinstance(x, ops.Add) and x.is_mask) else ()
    )


def _readers(order: list[Node], masks: Iterable[Node]) -> list[Node]:
    """The nodes that compute with one of the masks, or with a value that is still as large."""
    large, readers = set(masks), []
    for node in order:
        if not isinstance(node, ops.ForHost) and not large.isdisjoint(node.inputs):
            readers += [] if isinstance(node, ops.Movement) else [node]
            large.update([node] if isinstance(node, _KEEPS_LARGE) else [])
    return readers


def _is_coarse(x: Node) -> bool:
    """Whether x is a constant or an input that may hold a number so low that adding it would round a score."""
    lowest = x.value.min() if isinstance(x, ops.Constant) else x.lowest_fill if isinstance(x, ops.Input) else 0
    return lowest <= -_COARSE
