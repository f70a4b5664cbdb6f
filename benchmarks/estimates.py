"""Prints Intel's compiler's latency estimates, of our regions and of Intel's own route, and draws their ratios.

These are estimates, not timings. Without an NPU, set JAX_NPU_COMPILER as docs/compiling.md shows.
"""

import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import jax

import chart
import harness
import intel_route
import jax_npu
from jax_npu.api.report import Report
from jax_npu.runtime.device.intel_compiler import estimate_ir
from jax_npu.runtime.device.worker import CompilerError
from jax_npu.target import PLATFORMS
from workloads import WORKLOADS, OnDevice, Twin, Workload, with_twins


def over_all_calls(report: Report, platform: str) -> float:
    microseconds = report.estimate(platform)
    return sum(microseconds[region["name"]] * region["calls"] for region in report.to_dict()["regions"])


def attempt(estimate: Callable[[str], float], platform: str, what: str) -> float | None:
    try:
        return estimate(platform)
    except CompilerError as error:
        if not error.lasts:  # not this model's fault, so the others would fare no better
            raise SystemExit(str(error)) from None
        print(f"{what}, on {platform}: {error}", file=sys.stderr)
        return None


def measure(name: str, workload: Workload, twin: Twin, platforms: list[str]) -> dict[str, list[float | None]]:
    """Our estimate and that of Intel's route, by platform."""
    placed = OnDevice(workload, jax.devices("npu")[0])
    report = jax_npu.explain(placed.function, *placed.arguments)
    with tempfile.TemporaryDirectory() as folder:
        intel_route.save_ir(intel_route.convert(twin.module, twin.inputs), xml := Path(folder, "model.xml"))
        routes = {name: partial(over_all_calls, report), f"{name} by Intel's route": partial(estimate_ir, xml)}
        return {p: [attempt(estimate, p, what) for what, estimate in routes.items()] for p in platforms}


def main() -> None:
    parser = harness.parser_of(__doc__, WORKLOADS)
    parser.add_argument("--platform", action="append", choices=PLATFORMS, help="may be repeated (default: all)")
    parser.add_argument("--chart", type=Path, default="build/estimates.svg", help="the SVG (default: %(default)s)")
    args = parser.parse_args()

    rows, ratios = [], {}
    for name, workload, twin in with_twins(args.workloads or WORKLOADS):
        for platform, (ours, theirs) in measure(name, workload, twin, args.platform or PLATFORMS).items():
            if ours and theirs:
                ratios[name, platform] = ours / theirs
            rows.append(
                {
                    "Workload": name,
                    "Platform": platform,
                    "jax-npu, estimated µs": f"{ours:.0f}" if ours else "-",
                    "Intel's route, estimated µs": f"{theirs:.0f}" if theirs else "-",
                    "Ratio": f"{ours / theirs:.2f}" if ours and theirs else "-",
                }
            )
    harness.print_table("Estimates by Intel's compiler, not timings. Work on the host is not in them.", rows)
    if ratios:
        args.chart.parent.mkdir(parents=True, exist_ok=True)
        args.chart.write_text(chart.draw(ratios), encoding="utf-8")
        print(f"The chart is in {args.chart}.\n")


if __name__ == "__main__":
    main()
