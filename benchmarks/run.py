"""Times jax-npu, native OpenVINO on the CPU and JAX's CPU backend in one interleaved run; prints a Markdown table."""

import argparse
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

import intel_route
import jax_npu
import timing
from workloads import WORKLOADS, Workload

OURS, OPENVINO, JAX_CPU = "jax-npu", "OpenVINO CPU", "JAX CPU"


class OnDevice:
    """A workload under jax.jit. Each call takes the state that the last one returned."""

    def __init__(self, workload: Workload, device: jax.Device) -> None:
        self.workload, self.device = workload, device
        self.function = jax.jit(workload.function, donate_argnums=workload.donated)
        self.arguments = jax.device_put([workload.params, *workload.inputs], device)

    def __call__(self) -> Any:
        results = jax.block_until_ready(self.function(*self.arguments))
        if self.workload.donated is not None:
            self.arguments[self.workload.donated] = results[1]
        return results

    def from_the_start(self) -> Any:
        """The results to compare, of a call on the workload's first state."""
        if (index := self.workload.donated) is not None:
            self.arguments[index] = jax.device_put((self.workload.params, *self.workload.inputs)[index], self.device)
        return jax.tree.map(np.array, self.workload.compared(self()))  # a copy: the next call reuses the state's memory


def relative_error(actual: object, expected: object) -> float:
    """The largest difference in any result, over that result's largest value."""
    pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    return float(np.max([np.abs(np.asarray(a) - np.asarray(e)).max() / np.abs(np.asarray(e)).max() for a, e in pairs]))


def measure(name: str, npu: jax.Device) -> dict[str, str]:
    """One row of the table, by column."""
    workload = WORKLOADS[name]()
    ours, jax_cpu = OnDevice(workload, npu), OnDevice(workload, jax.devices("cpu")[0])
    contenders: dict[str, timing.Contender] = {OURS: ours, JAX_CPU: jax_cpu}
    expected = jax_cpu.from_the_start()
    if twin := workload.twin:
        contenders[OPENVINO] = intel_route.on_cpu(intel_route.convert(twin.module, twin.inputs), twin.inputs)
        if not relative_error(contenders[OPENVINO](), expected) < 1e-3:
            raise SystemExit(f"{name}: the JAX and PyTorch networks differ, so their times cannot be compared")

    seconds = timing.median_seconds(contenders)
    ratios = timing.ratios(seconds, OURS)
    report = jax_npu.explain(ours.function, *ours.arguments).to_dict()
    return {
        "Workload": name,
        "Regions": str(len(report["regions"])),
        "FLOPs offloaded": f"{report['offloaded_flops_fraction']:.1%}",
        "Relative error": f"{relative_error(ours.from_the_start(), expected):.0e}",
        **{f"{who}, ms": f"{seconds[who] * 1e3:.2f}" if who in seconds else "-" for who in (OURS, OPENVINO, JAX_CPU)},
        **{f"Over {who}": f"{ratios[who]:.2f}" if who in ratios else "-" for who in (OPENVINO, JAX_CPU)},
    }


def markdown(rows: list[dict[str, str]]) -> str:
    widths = [max(len(column), *(len(row[column]) for row in rows)) for column in rows[0]]

    def line(cells: Iterable[str]) -> str:
        return "| " + " | ".join(cell.ljust(width) for cell, width in zip(cells, widths, strict=True)) + " |"

    return "\n".join([line(rows[0]), line("-" * width for width in widths), *(line(row.values()) for row in rows)])


def main() -> None:
    known = ", ".join(WORKLOADS)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="workload", help=f"any of {known} (default: all)")
    names = parser.parse_args().workloads or list(WORKLOADS)
    if unknown := [name for name in names if name not in WORKLOADS]:
        parser.error(f"unknown workload {', '.join(unknown)}; choose from {known}")

    npu = jax.devices("npu")[0]
    rows = [measure(name, npu) for name in names]
    print(f"Medians of warm calls. {OURS} ran on: {npu.device_kind}. Ratios are its time over the other's.\n")
    print(markdown(rows))


if __name__ == "__main__":
    main()
