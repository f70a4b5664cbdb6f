"""Keeps out of a region the constants that half precision cannot hold. The NPU would clamp them without a word."""

import numpy as np

from jax_npu.compiler.graph import Node, Unsupported, nodes_of
from jax_npu.compiler.nodes import unbroadcast
from jax_npu.compiler.types import F32, HALF_MAX


def require_half_constants(outputs: list[Node]) -> None:
    checked = set()
    for node in nodes_of(outputs):
        if node.op == "pad":
            _require_half(np.array(node.attrs["value"]), node)
        for x in map(unbroadcast, node.inputs if node.op != "broadcast" else ()):
            if x.op == "constant" and x.dtype == F32 and x not in checked:
                checked.add(x)
                _require_half(x.value, node)
    for x in map(unbroadcast, outputs):
        if x.op == "constant":
            _require_half(x.value, x)


def _require_half(value: np.ndarray, user: Node) -> None:
    for extreme in (value.max(), value.min()):
        if not abs(extreme) <= HALF_MAX:
            raise Unsupported(f"a weight or constant of {extreme:g} is beyond half precision", user.origin)
