"""Prints Intel's compiler's latency estimates, of our regions and of Intel's own route, and draws their ratios.

These are estimates, not timings. Without an NPU, set JAX_NPU_COMPILER as docs/compiling.md shows.
"""

import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax

import chart
import harness
import intel_route
import jax_npu
from jax_npu.api.report import Report
from jax_npu.compiler.tuning import properties_of
from jax_npu.runtime.device.intel_compiler import estimate_ir
from jax_npu.runtime.device.worker import CompilerError
from jax_npu.target import PLATFORMS, Target
from workloads import WORKLOADS, OnDevice, Twin, Workload, with_twins


class Estimates(NamedTuple):
    platform: str
    tiles: str | None
    ours: float | None
    theirs: float | None
    theirs_on_our_tiles: float | None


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


def tiles_of(report: Report, platform: str) -> str | None:
    """The NPU_TILES that jax-npu sets for the region with the most work, if it sets any."""
    largest = max(report._formats.values(), key=lambda form: form.region.flops)
    return properties_of(replace(largest.region, target=Target(platform)), largest.copies, ()).get("NPU_TILES")


def their_estimates(xml: Path, platform: str, tiles: str | None, name: str) -> list[float | None]:
    """Those of Intel's route as it comes, and with our tiles, which anyone can set."""
    plain = attempt(partial(estimate_ir, xml), platform, what := f"{name} by Intel's route")
    if not (plain and tiles):  # A compile that has failed may have taken until its deadline.
        return [plain, plain]
    return [plain, attempt(partial(estimate_ir, xml, own={"NPU_TILES": tiles}), platform, what)]


def measure(name: str, workload: Workload, twin: Twin, platforms: list[str]) -> Iterator[Estimates]:
    placed = OnDevice(workload, jax.devices("npu")[0])
    report = jax_npu.explain(placed.function, *placed.arguments)
    with tempfile.TemporaryDirectory() as folder:
        intel_route.save_for_estimates(intel_route.convert(twin.module, twin.inputs), xml := Path(folder, "model.xml"))
        for platform in platforms:
            tiles, ours = tiles_of(report, platform), attempt(partial(over_all_calls, report), platform, name)
            yield Estimates(platform, tiles, ours, *their_estimates(xml, platform, tiles, name))


def main() -> None:
    parser = harness.parser_of(__doc__, WORKLOADS)
    parser.add_argument("--platform", action="append", choices=PLATFORMS, help="may be repeated (default: all)")
    parser.add_argument("--chart", type=Path, default="build/estimates.svg", help="the SVG (default: %(default)s)")
    args = parser.parse_args()

    rows, ratios, same_tiles = [], {}, {}
    for name, workload, twin in with_twins(args.workloads or WORKLOADS):
        for platform, tiles, ours, theirs, alike in measure(name, workload, twin, args.platform or PLATFORMS):
            if ours and theirs:
                ratios[name, platform] = ours / theirs
            if ours and alike and tiles:
                same_tiles[name, platform] = ours / alike
            rows.append(
                {
                    "Workload": name,
                    "Platform": platform,
                    "jax-npu, estimated µs": f"{ours:.0f}" if ours else "-",
                    "Intel's route, estimated µs": f"{theirs:.0f}" if theirs else "-",
                    "Ratio": f"{ours / theirs:.2f}" if ours and theirs else "-",
                    "NPU_TILES": tiles or "default",
                    "Intel's route with those": f"{alike:.0f}" if alike else "-",
                    "Ratio to that": f"{ours / alike:.2f}" if ours and alike else "-",
                }
            )
    harness.print_table("Estimates by Intel's compiler, not timings. Work on the host is not in them.", rows)
    if ratios:
        args.chart.parent.mkdir(parents=True, exist_ok=True)
        args.chart.write_text(chart.draw(ratios, same_tiles), encoding="utf-8")
        print(f"The chart is in {args.chart}.\n")


if __name__ == "__main__":
    main()
