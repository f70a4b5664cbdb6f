"""Keeps out of a region the constants that half precision cannot hold. The NPU would clamp them without a word."""

import numpy as np

from jax_npu.compiler.graph import Node, Unsupported, nodes_of
from jax_npu.compiler.nodes import unbroadcast
from jax_npu.compiler.passes.affine import LAYERS
from jax_npu.compiler.types import F32, HALF_MAX, HALF_TINY


def require_half_constants(outputs: list[Node]) -> None:
    for node in nodes_of(outputs):
        if node.op == "pad":
            _require_half(np.array(node.attrs["value"]), node)
        for x in map(unbroadcast, node.inputs if node.op != "broadcast" else ()):
            if x.op == "constant" and x.dtype == F32:
                _require_half(x.value, node)
    for x in map(unbroadcast, outputs):
        if x.op == "constant":
            _require_half(x.value, x)


def _require_half(value: np.ndarray, user: Node) -> None:
    extreme = max(value.max(), 0 if user.attrs.get("is_mask") else value.min(), key=abs)
    vanishes = user.op in ("multiply", *LAYERS) and 0 < abs(extreme) < HALF_TINY
    if vanishes or not abs(extreme) <= HALF_MAX:
        raise Unsupported(f"a weight or constant of {extreme:g} is beyond half precision", user.origin)
