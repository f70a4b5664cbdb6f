"""Lets a frame cross to the device as its bytes, and not as the floats that the host would make of them.

A *frame* is data in uint8 or int8, such as an image. Half precision holds every byte exactly, so the region can convert
it. The region also repeats what scales or moves the frame, such as `x = frame / 255`, if the host needs x too.
"""

from collections.abc import Container, Iterable, Mapping

import numpy as np

from jax_npu.compiler.hlo.groups import RECASTS, SCALINGS, SUMS
from jax_npu.compiler.hlo.program import Op, upstream
from jax_npu.compiler.ir import builders, ops
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import FLOATS, HALF_WHOLE, without_repeats
from jax_npu.compiler.lowering import Lowered
from jax_npu.compiler.plan.weights.integers import holds_any_byte

_BYTES = (np.dtype(np.uint8), np.dtype(np.int8))
_CHEAP = RECASTS | SUMS | SCALINGS | {"reverse"}
_SHIFTS = {"add": builders.add, "subtract": builders.subtract}


def widenings(varying: Iterable[Op], known: Mapping[Op, np.ndarray], constants: Container[Op]) -> dict[Op, Lowered]:
    """How a region would compute each conversion of a frame to floats."""
    found, ports = {}, dict[Op, Node]()
    for op in (op for op in varying if op.name == "convert" and op.dtype in FLOATS):
        # NumPy's integers make int32 of a frame, as in `frame - np.array([123, 117, 104])`.
        shift = op.inputs[0] if _is_exact_shift(op.inputs[0], known) else None
        whole = (shift or op).inputs[0]
        frame = whole.inputs[0] if whole.name == "convert" and holds_any_byte(whole) else whole
        if _is_frame(frame, constants):
            node = ports.setdefault(frame, ops.Input(frame.shape, frame))
            if shift:
                node = _SHIFTS[shift.name](node, builders.constant(known[shift.inputs[1]]))
                node.origin = op
            steps = tuple(x for x in (shift, whole) if x and x is not frame)
            found[op] = Lowered(node, (frame,), (), steps)
    return found


def frame_steps(widened: Mapping[Op, Lowered], lowered: Mapping[Op, Lowered]) -> dict[Op, Lowered]:
    """The widenings, and those of the `lowered` ops, which are in program order, that only scale or move one frame."""
    steps = dict(widened)
    for op, found in lowered.items():
        match found.reads:
            case [x] if x in steps and op.name in _CHEAP and op.size == x.size and not found.covers:
                steps[op] = found
    return steps


def _is_frame(op: Op, constants: Container[Op]) -> bool:
    """Rows of a quantised table are no frame, nor are floats that the program has quantised itself."""
    if op.dtype not in _BYTES:
        return False
    sources = upstream([op], lambda x: x.dtype not in _BYTES or x.blocks)
    is_data = any(x.name == "argument" and x.dtype in _BYTES and x not in constants for x in sources)
    return is_data and not any(x.dtype in FLOATS for x in sources)


def _is_exact_shift(op: Op, known: Mapping[Op, np.ndarray]) -> bool:
    """Whether the op adds or subtracts constant integers, which take no byte beyond the whole numbers of f16."""
    if op.name not in _SHIFTS or not holds_any_byte(op) or op.inputs[1] not in known:
        return False
    return bool(np.abs(without_repeats(known[op.inputs[1]]).astype(float)).max(initial=0) <= HALF_WHOLE - 256)
