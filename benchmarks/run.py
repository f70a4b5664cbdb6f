"""Times jax-npu, native OpenVINO on the CPU and JAX's CPU backend in one interleaved run; prints a Markdown table."""

import argparse
from collections.abc import Iterable

import jax
import numpy as np

import intel_route
import jax_npu
import timing
from workloads import WORKLOADS, Workload

OURS, OPENVINO, JAX_CPU = "jax-npu", "OpenVINO CPU", "JAX CPU"


def on_device(workload: Workload, device: jax.Device) -> timing.Contender:
    function = jax.jit(workload.function)
    arguments = jax.device_put((workload.params, *workload.inputs), device)
    return lambda: jax.block_until_ready(function(*arguments))


def relative_error(actual: object, expected: object) -> float:
    """The largest difference in any result, over that result's largest value."""
    pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    return float(np.max([np.abs(np.asarray(a) - np.asarray(e)).max() / np.abs(np.asarray(e)).max() for a, e in pairs]))


def measure(name: str, npu: jax.Device) -> dict[str, str]:
    """One row of the table, by column."""
    workload = WORKLOADS[name]()
    contenders = {
        OURS: on_device(workload, npu),
        OPENVINO: intel_route.on_cpu(intel_route.convert(workload.torch_module, workload.inputs), workload.inputs),
        JAX_CPU: on_device(workload, jax.devices("cpu")[0]),
    }
    expected = contenders[JAX_CPU]()
    if not relative_error(contenders[OPENVINO](), expected) < 1e-3:
        raise SystemExit(f"{name}: the JAX and PyTorch networks differ, so their times cannot be compared")

    seconds = timing.median_seconds(contenders)
    report = jax_npu.explain(workload.function, workload.params, *workload.inputs).to_dict()
    return {
        "Workload": name,
        "Regions": str(len(report["regions"])),
        "FLOPs offloaded": f"{report['offloaded_flops_fraction']:.1%}",
        "Relative error": f"{relative_error(contenders[OURS](), expected):.0e}",
        **{f"{contender}, ms": f"{time * 1e3:.2f}" for contender, time in seconds.items()},
        **{f"Over {other}": f"{ratio:.2f}" for other, ratio in timing.ratios(seconds, OURS).items()},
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
