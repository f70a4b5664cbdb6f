"""Keeps out of a region what the device cannot hold. The NPU would clamp a large constant without a word."""

import numpy as np

from jax_npu.compiler.graph import Node, Unsupported, nodes_of
from jax_npu.compiler.nodes import unbroadcast
from jax_npu.compiler.passes.affine import LAYERS
from jax_npu.compiler.types import F32, HALF_MAX, HALF_TINY


def require_half_precision_suffices(outputs: list[Node]) -> None:
    uses = [(x, node) for node in nodes_of(outputs) if node.op != "broadcast" for x in node.inputs]
    faults = {}
    for x, user in uses + [(x, x) for x in outputs]:
        if reason := _why_not(unbroadcast(x), user):
            faults[user.origin] = reason
    if faults:
        raise Unsupported(next(iter(faults.values())), faults)


def _why_not(x: Node, user: Node) -> str | None:
    value = np.array(user.attrs["value"]) if user.op == "pad" else x.value
    if value is None or x.dtype != F32:
        return None
    extreme = max(value.max(), 0 if user.attrs.get("is_mask") else value.min(), key=abs)
    vanishes = user.op in ("multiply", *LAYERS) and 0 < abs(extreme) < HALF_TINY
    if vanishes or not abs(extreme) <= HALF_MAX:
        return f"a weight or constant of {extreme:g} is beyond half precision"
    return None
