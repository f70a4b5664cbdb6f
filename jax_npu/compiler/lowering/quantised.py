"""Reads a quantisation that is undone at once, such as (clip(round(x / s) + z, 0, 255) - z) * s, as one node."""

import numpy as np

from jax_npu.compiler.graph import Node
from jax_npu.compiler.lowering.rules import Operands
from jax_npu.compiler.program import Op
from jax_npu.compiler.types import FLOATS, without_repeats

_STEPS = ("add", "clamp", "convert", "divide", "maximum", "minimum", "multiply", "round_nearest_even", "subtract")
_MOST_STEPS = 14


def fake_quantize(last: Op, node: Operands) -> Node | None:
    """`last` is the multiplication by the scale. The node's `covers` are the ops before it, which it stands for."""
    chain = _chain(last, node)
    if not chain:
        return None
    (_, x), *steps = chain
    # At each step the value is clip(scale * x + shift, low, high) + offset, with the clip rounded once `rounded`.
    (scale,) = _known_operands(chain[0][0], node)
    scale = scale if chain[0][0].name == "multiply" else 1 / scale
    shift = offset = np.zeros_like(scale)
    low, high, rounded = np.full_like(scale, -np.inf), np.full_like(scale, np.inf), False
    for op, _ in steps[:-1]:
        others = _known_operands(op, node)
        if op.name in ("add", "subtract"):
            amount = others[0] if op.name == "add" else -others[0]
            offset, shift, low, high = (
                (offset + amount, shift, low, high)
                if rounded
                else (offset, shift + amount, low + amount, high + amount)
            )
        elif op.name in ("clamp", "maximum", "minimum"):
            low = low if op.name == "minimum" else np.maximum(low, others[0] - offset)
            high = high if op.name == "maximum" else np.minimum(high, others[-1] - offset)
        elif op.name == "round_nearest_even" and not rounded:
            rounded = True
        elif op.name != "convert":
            return None
        if op.dtype not in FLOATS:
            if op.dtype.kind not in "iu" or not rounded or (offset % 1).any():
                return None
            least, most = np.iinfo(op.dtype).min - offset, np.iinfo(op.dtype).max - offset
            if op.inputs[0].dtype in FLOATS:  # From a float XLA saturates. Among integers it wraps.
                low, high = np.maximum(low, least), np.minimum(high, most)
            elif (low < least).any() or (high > most).any():
                return None

    levels = np.unique(high - low + 1)
    (step,) = _known_operands(last, node)
    if (
        not rounded
        or len(levels) > 1
        or not 2 <= levels[0] <= 256
        or (low % 1).any()
        or (high % 1).any()
        or (scale <= 0).any()
    ):
        return None
    ends = [(low - shift) / scale, (high - shift) / scale, (low + offset) * step, (high + offset) * step]
    constants = (
        Node("constant", (), end.shape, {"value": end.astype(np.float32)}) for end in np.broadcast_arrays(*ends)
    )
    covers = tuple(op for op, _ in chain[:-1])
    return Node("fake_quantize", (node(x), *constants), last.shape, {"levels": int(levels[0]), "covers": covers})


def _known_operands(op: Op, node: Operands) -> list[np.ndarray]:
    arrays = (np.broadcast_to(node.known[x], op.shape) for x in op.inputs if x in node.known)
    return [without_repeats(array).astype(np.float64) for array in arrays]


def _chain(last: Op, node: Operands) -> list[tuple[Op, Op]]:
    """The ops from the first scaling to `last`, each with its one input that is not known. Empty if there are none."""
    chain: list[tuple[Op, Op]] = []
    op = last
    while op.name in _STEPS and len(chain) < _MOST_STEPS:
        varying = [x for x in op.inputs if x not in node.known]
        place = {"clamp": 1, "divide": 0, "subtract": 0}.get(op.name)
        if (
            len(varying) != 1
            or varying[0].shape != last.shape
            or (place is not None and op.inputs[place] in node.known)
        ):
            break
        chain.insert(0, (op, varying[0]))
        if op is not last and op.name in ("divide", "multiply"):
            return chain if op.dtype in FLOATS else []
        op = varying[0]
    return []
