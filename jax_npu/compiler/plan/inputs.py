"""Tells the passes, which see only the device graph, what the host's ops have put into each input of a region."""

from dataclasses import replace

import numpy as np

from jax_npu.compiler.hlo.groups import VIEWS
from jax_npu.compiler.hlo.program import Op, viewed
from jax_npu.compiler.ir.graph import walk
from jax_npu.compiler.ir.ops import Input
from jax_npu.compiler.ir.types import FLOATS, without_repeats

_VIEWS = (*VIEWS, "convert")
# A large constant stays large through these ops.
_CARRYING = (*_VIEWS, "add", "concatenate", "divide", "minimum", "multiply", "pad", "select", "slice", "subtract")


def described(node: Input) -> Input:
    return replace(node, lowest_fill=_lowest_fill(node.source), epsilons=_epsilons(node.source))


def _lowest_fill(source: Op) -> float:
    def carried(op: Op) -> tuple[Op, ...]:
        return () if op.name not in _CARRYING else op.inputs[:1] if op.name == "divide" else op.inputs

    literals = (op.literal() for op in walk([source], carried) if op.dtype in FLOATS)
    return min([0, *(float(without_repeats(value).min()) for value in literals if value is not None and value.size)])


def _epsilons(source: Op) -> tuple[float, ...]:
    last = viewed(source, _VIEWS)
    literals = (viewed(x, _VIEWS).literal() for x in last.inputs if last.name in ("add", "clamp", "maximum"))
    return tuple(float(np.abs(without_repeats(value)).max()) for value in literals if value is not None)
