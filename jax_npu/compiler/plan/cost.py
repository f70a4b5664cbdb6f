"""Estimates whether a region is worth a call of the device. The same model serves the NPU and the emulator."""

from jax_npu.target import Target

# A program of one op needs this much work. Eager code, such as a model's `init`, would otherwise compile every op.
LONE_OP_FLOPS = 10**9
EAGER = "a program of one op, as eager code sends, needs 1 GFLOP; see JAX_NPU_MIN_REGION_FLOPS"


def why_not_worth_a_call(target: Target, region_flops: int, crossing_bytes: int, weight_bytes: int) -> str | None:
    on_host = max(
        region_flops / target.host_flops_per_second, (crossing_bytes + weight_bytes) / target.bytes_per_second
    )
    on_device = (
        target.call_seconds + crossing_bytes / target.bytes_per_second + region_flops / target.device_flops_per_second
    )
    if on_device < on_host:
        return None
    return f"not worth a call: {region_flops:,} FLOPs for {crossing_bytes:,} bytes of inputs and results"
