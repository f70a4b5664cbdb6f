"""Brings the masks of a softmax into the range of half precision.

A mask is added to the scores, or selects among them, with values such as -1e9, -inf or finfo(float32).min. A softmax
does not change when a row is shifted. So the host shifts each row of the mask to a peak of 0, and raises the rest to
what the device can hold. In a row that is masked throughout, f32 absorbs the scores, so there they are multiplied by 0.
"""

from dataclasses import dataclass

import numpy as np

from jax_npu.compiler import nodes
from jax_npu.compiler.graph import Node, rewrite
from jax_npu.compiler.host_helpers import HOST_OPS, for_host
from jax_npu.compiler.nodes import add, along, elementwise, multiply, subtract
from jax_npu.compiler.passes.algebra import is_reduction
from jax_npu.compiler.program import walk
from jax_npu.compiler.types import HALF_MAX

_ABSORBING = -(2.0**25)  # Adding an ordinary score to this leaves it unchanged in f32.
_LOWEST_CONSTANT = -1e30  # Intel's compiler clamps it, which for a mask is what we want.
_LARGEST_PLAIN_BIAS = 64


def bring_into_range(outputs: list[Node], limit: float) -> list[Node]:
    """`limit` is the magnitude from which the device refuses an input."""

    def rule(node: Node) -> Node | None:
        if node.op != "exp" or (shifted := node.inputs[0]).op != "subtract":
            return None
        x, peak = shifted.inputs
        if not is_reduction(peak, "max", x):
            return None
        scores, mask, met = (parts := _split(x)).scores, parts.mask, parts.met
        if not isinstance(mask, Node) or not isinstance(met, Node):
            return None
        if mask.op == "constant" and np.abs(mask.value).max() < _LARGEST_PLAIN_BIAS:
            return None
        top = along("reduce_max", mask, peak.attrs["axes"])
        keep = elementwise("to_float", elementwise("greater", along("reduce_max", met, peak.attrs["axes"]), _ABSORBING))
        bias = elementwise("maximum", subtract(mask, top), _LOWEST_CONSTANT if mask.op == "constant" else -0.9 * limit)
        masked = elementwise("add", multiply(scores, for_host(keep)), for_host(bias), is_mask=True)
        masked = nodes.broadcast(masked, x.shape)
        return elementwise("exp", subtract(masked, along("reduce_max", masked, peak.attrs["axes"])))

    return rewrite(outputs, rule)


def _is_known_beforehand(node: Node) -> bool:
    """Whether the host could compute it before the region starts."""
    sources = walk([node], lambda x: x.inputs if x.op in HOST_OPS else ())
    return all(x.op in HOST_OPS or x.op == "input" for x in sources)


@dataclass(frozen=True)
class _Masked:
    scores: Node
    mask: Node | float = 0.0  # The value, were the scores 0.
    met: Node | float = 0.0  # What each score is added to, before any scaling; -inf where it is replaced.


def _split(x: Node) -> _Masked:
    if x.op in ("reshape", "transpose"):
        inner = _split(x.inputs[0])
        if isinstance(inner.mask, Node) and isinstance(inner.met, Node):
            return _Masked(*(nodes.move_operand(part, x) for part in (inner.scores, inner.mask, inner.met)))
    if x.op == "multiply" and ((scale := x.inputs[1]).scalar or 0) > 0:
        inner = _split(x.inputs[0])
        if isinstance(inner.mask, Node):
            return _Masked(multiply(inner.scores, scale), multiply(inner.mask, scale), inner.met)
    if x.op == "add" and not x.attrs.get("is_mask"):
        for term, rest in (x.inputs, x.inputs[::-1]):
            if _is_known_beforehand(term) and not _is_known_beforehand(rest):
                inner = _split(rest)
                return _Masked(inner.scores, add(term, inner.mask), add(term, inner.met))
    if x.op == "select" and _is_known_beforehand(x.inputs[0]):
        condition, on_true, on_false = x.inputs
        for rest, fill in ((on_true, on_false), (on_false, on_true)):
            if fill.scalar is not None and fill.scalar < -HALF_MAX and not _is_known_beforehand(rest):
                inner = _split(rest)
                pairs = [(inner.mask, fill), (inner.met, -np.inf)]
                mask, met = (elementwise("select", condition, *(p if rest is on_true else p[::-1])) for p in pairs)
                return _Masked(inner.scores, mask, met)
    return _Masked(x)
