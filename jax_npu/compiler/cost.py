"""What a region is worth. The same model serves the NPU and the emulator."""

import math

from jax.extend.mlir.dialects import stablehlo as hlo

from jax_npu.compiler.program import Op

SEEDS = ("dot_general", "convolution")  # The ops that regions grow from.

# docs/performance.md gives the source of each figure.
PLUGIN_SECONDS = 100e-6
DRIVER_SECONDS = 150e-6
WAKE_SECONDS = 1e-3  # The kernel suspends an NPU that has been idle for 10 or 100 ms.
SHARE_OF_CALLS_THAT_WAKE = 0.1
CALL_SECONDS = PLUGIN_SECONDS + DRIVER_SECONDS + SHARE_OF_CALLS_THAT_WAKE * WAKE_SECONDS
HOST_FLOPS_PER_SECOND = 100e9
DEVICE_FLOPS_PER_SECOND = 3000e9
BYTES_PER_SECOND = 10e9
# Eager code sends each op as a program. A model's `init` must not start a hundred compiles.
LONE_OP_FLOPS = 10**9


def terms(dot: Op) -> int:
    """How many products a dot sums for each element of its result."""
    contracted = hlo.DotDimensionNumbers(dot.attribute("dot_dimension_numbers")).lhs_contracting_dimensions
    return math.prod(dot.inputs[0].shape[axis] for axis in contracted)


def flops(op: Op) -> int:
    """Of one run of a dot or a convolution, counting a multiply-add as two."""
    if op.name == "dot_general":
        return 2 * op.size * terms(op)
    kernel = op.inputs[1]
    features = kernel.shape[hlo.ConvDimensionNumbers(op.attribute("dimension_numbers")).kernel_output_feature_dimension]
    return 2 * op.size * kernel.size // max(1, features * math.prod(op.ints("lhs_dilation")))


def why_not_worth_a_call(region_flops: int, crossing_bytes: int, weight_bytes: int) -> str | None:
    on_host = max(region_flops / HOST_FLOPS_PER_SECOND, (crossing_bytes + weight_bytes) / BYTES_PER_SECOND)
    on_device = CALL_SECONDS + crossing_bytes / BYTES_PER_SECOND + region_flops / DEVICE_FLOPS_PER_SECOND
    if on_device < on_host:
        return None
    return (
        f"not worth a call: {region_flops:,} FLOPs for {crossing_bytes:,} bytes of results, inputs and unbound weights"
    )
