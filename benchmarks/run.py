"""Times jax-npu, native OpenVINO on the CPU and JAX's CPU backend in one interleaved run; prints a Markdown table."""

import os
from unittest import mock

import jax
import numpy as np

import harness
import intel_route
import jax_npu
import timing
from workloads import WORKLOADS, OnDevice

OURS, OPENVINO, JAX_CPU = "jax-npu", "OpenVINO CPU", "JAX CPU"
VERIFIED = ("resnet18", "minilm")  # also timed with JAX_NPU_VERIFY off and on


def relative_error(actual: object, expected: object) -> float:
    """The largest difference in any result, over that result's largest value."""
    pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    return float(np.max([np.abs(np.asarray(a) - np.asarray(e)).max() / np.abs(np.asarray(e)).max() for a, e in pairs]))


def measure(name: str, npu: jax.Device) -> tuple[harness.Row, harness.Row | None]:
    """A row of each table."""
    workload = WORKLOADS[name]()
    ours, jax_cpu = OnDevice(workload, npu), OnDevice(workload, jax.devices("cpu")[0])
    contenders: dict[str, timing.Contender] = {OURS: ours, JAX_CPU: jax_cpu}
    expected = jax_cpu.from_the_start()
    if twin := workload.twin:
        contenders[OPENVINO] = intel_route.on_cpu(intel_route.convert(twin.module, twin.inputs), twin.inputs)
        if not relative_error(contenders[OPENVINO](), expected) < 1e-3:
            raise SystemExit(f"{name}: the JAX and PyTorch networks differ, so their times cannot be compared")

    ours()  # first, so that neither of the first calls below pays for what happens only once
    first = {}
    for setting in ("off", "on") if name in VERIFIED else ():
        with mock.patch.dict(os.environ, JAX_NPU_VERIFY=setting):  # read when the first call compiles
            contenders[setting] = OnDevice(workload, npu)
            first[setting] = timing.seconds_of(contenders[setting])

    before = jax_npu.stats()
    seconds = timing.median_seconds(contenders)
    if fallbacks := jax_npu.stats()["host_fallbacks"] - before["host_fallbacks"]:
        print(f"{name}: the host answered {fallbacks} calls, and its times include them.\n")
    ratios = timing.ratios(seconds, OURS)
    report = jax_npu.explain(ours.function, *ours.arguments).to_dict()
    times = {
        "Workload": name,
        "Regions": str(len(report["regions"])),
        "FLOPs offloaded": f"{report['offloaded_flops_fraction']:.1%}",
        "Relative error": f"{relative_error(ours.from_the_start(), expected):.0e}",
        **{f"{who}, ms": f"{seconds[who] * 1e3:.2f}" if who in seconds else "-" for who in (OURS, OPENVINO, JAX_CPU)},
        **{f"Over {who}": f"{ratios[who]:.2f}" if who in ratios else "-" for who in (OPENVINO, JAX_CPU)},
    }
    if not first:
        return times, None
    return times, {
        "Workload": name,
        **{f"Warm, {setting}, ms": f"{seconds[setting] * 1e3:.2f}" for setting in first},
        "On over off": f"{seconds['on'] / seconds['off']:.3f}",
        **{f"First call, {setting}, s": f"{first[setting]:.2f}" for setting in first},
        "Extra, s": f"{first['on'] - first['off']:.2f}",
    }


def main() -> None:
    names = harness.parser_of(__doc__, WORKLOADS).parse_args().workloads or WORKLOADS
    os.environ["JAX_NPU_CACHE_MB"] = "0"  # A hit would pass for a quick first call.
    npu = jax.devices("npu")[0]
    rows = [measure(name, npu) for name in names]
    harness.print_table(
        f"Medians of warm calls. {OURS} ran on: {npu.device_kind}. Ratios are its time over the other's.",
        [times for times, _ in rows],
    )
    harness.print_table(
        "The cost of JAX_NPU_VERIFY, in the same run. A first call compiles, and is timed once.",
        [checks for _, checks in rows if checks],
    )


if __name__ == "__main__":
    main()
