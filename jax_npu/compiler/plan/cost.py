"""Estimates whether a region is worth a call of the device, and how long it takes to compile.

The same model serves the NPU and the emulator.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from jax_npu.compiler.hlo.dots import flops_of
from jax_npu.compiler.hlo.groups import RECASTS
from jax_npu.compiler.hlo.program import Op, Program
from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.node import Node
from jax_npu.target import Target

# A program of one op needs this much work. Eager code, such as a model's `init`, would otherwise compile every op.
LONE_OP_FLOPS = 10**9
EAGER = "a program of one op, as eager code sends, needs 1 GFLOP; see JAX_NPU_MIN_REGION_FLOPS"
_NO_WORK = RECASTS | {"constant", "result"}

# Intel's compiler takes about this much CPU time: once, and then for each node, each weight and each FLOP.
SECONDS_OF_ANY_COMPILE = 0.5
_SECONDS_A_NODE, _SECONDS_A_WEIGHT, _SECONDS_A_FLOP = 0.006, 2.5e-8, 3.5e-10
LONG_COMPILE_SECONDS = 10.0
_WEIGHTS_A_SECOND = 68e9  # A device reads int8 weights at about this rate.


@dataclass(frozen=True)
class Work:
    flops: int
    crossing_bytes: int  # The inputs and results, which are copied in each call.
    weight_bytes: int  # The host would have to read these, and the device has them already.
    reduced_bytes: int  # The host would make one more pass over these, as for a norm or a softmax.
    idle_flops: int = 0  # The device spends these on zeros, in lanes that a thin convolution does not fill.


def idle_flops(nodes: Iterable[Node], target: Target) -> int:
    """A convolution of 1 channel into 1 takes as long as one of 16 into 16."""
    total = 0
    for node in nodes:
        if isinstance(node, ops.Convolving):
            outputs, inputs, *_ = node.y.shape
            pixels = node.size // outputs if isinstance(node, ops.Convolution) else node.x.size // node.x.shape[1]
            sides = (outputs,) if node.groups > 1 else (outputs, inputs)  # The compiler packs narrow groups together.
            filled = math.prod(math.ceil(n / target.lanes) * target.lanes / n for n in sides)
            total += int(2 * pixels * node.y.size * (filled - 1))
    return total


def reduced_bytes(steps: Iterable[Op]) -> int:
    return sum(op.inputs[0].nbytes for op in steps if op.name == "reduce")


def why_no_region(program: Program, target: Target, min_flops: int | None) -> str | None:
    """A quick test that needs no weights. If it gives a reason, no plan would have a region."""
    dots = [op for op in program.main.all_ops() if op.is_dot]
    operands = sum(x.nbytes for op in dots for x in op.inputs)
    if not dots:
        return "it has no dot or convolution"
    work = Work(sum(map(flops_of, dots)), 0, operands, reduced_bytes(program.main.all_ops()))
    return judge(program, target, min_flops)(work)


def judge(program: Program, target: Target, min_flops: int | None) -> Callable[[Work], str | None]:
    """A function that tells why a region of this program is too small, or gives None if it is not."""
    is_eager = sum(op.name not in _NO_WORK for op in program.main.all_ops()) == 1

    def why_too_small(work: Work) -> str | None:
        if min_flops is None:
            return EAGER if is_eager and work.flops < LONE_OP_FLOPS else why_not_worth_a_call(target, work)
        reason = f"its region has {work.flops:,} FLOPs, and JAX_NPU_MIN_REGION_FLOPS is {min_flops:,}"
        return reason if work.flops < min_flops else None

    return why_too_small


def why_not_worth_a_call(target: Target, work: Work) -> str | None:
    copying, reading, reducing = (
        size / target.bytes_per_second for size in (work.crossing_bytes, work.weight_bytes, work.reduced_bytes)
    )
    on_host = max(work.flops / target.host_flops_per_second, copying + reading) + reducing
    on_device = target.call_seconds + copying + work.flops / target.device_flops_per_second
    if on_device + work.idle_flops / target.device_flops_per_second < on_host:
        return None
    if on_device < on_host:
        return "not worth a call: its convolutions have too few channels to fill the NPU"
    return f"not worth a call: {work.flops:,} FLOPs for {work.crossing_bytes:,} bytes of inputs and results"


def compile_seconds(nodes: Iterable[Node]) -> float:
    return sum(_SECONDS_A_NODE + _SECONDS_A_WEIGHT * _weights_of(x) + _SECONDS_A_FLOP * _flops_of(x) for x in nodes)


def most_launches(nodes: Sequence[Node], target: Target) -> float:
    """The number of launches whose fixed costs add up to the time that the device needs for these nodes."""
    computing = sum(map(_flops_of, nodes)) / target.device_flops_per_second
    reading = sum(map(_weights_of, nodes)) / _WEIGHTS_A_SECOND
    return max(computing, reading) / (target.plugin_seconds + target.driver_seconds)


def _weights_of(node: Node) -> int:
    return node.y.size if isinstance(node, ops.Layer) else 0


def _flops_of(node: Node) -> int:
    match node:
        case ops.Matmul(x, _, (is_swapped, _)):
            return 2 * node.size * x.shape[-2 if is_swapped else -1]
        case ops.Convolving(_, kernel):
            return 2 * node.size * kernel.size // kernel.shape[0]
        case ops.Attention(_, keys):
            return 4 * node.size * keys.shape[-2]
    return 0
