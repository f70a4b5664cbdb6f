"""Looks for layers that crawl: prints Intel's estimate of each over its limit. No figure is a timing of an NPU.

The limit is the region's FLOPs at 3 TFLOP/s, plus its weights, inputs and results at 68 GB/s.
"""

import os
import time
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple
from unittest import mock

import jax

import jax_npu
from harness import limit_of, parser_of, print_table
from jax_npu.compiler.plan import cost
from jax_npu.runtime.execution import binding
from jax_npu.target import PLATFORMS
from sweep_layers import LAYERS, Layer

FORMATS = {"f16": None, "int8": "int8"}
# How weights reach the device: as constants, with only the matrices resident as in a large model or at a second shape,
# or all resident as once they have changed.
PLACES: dict[str, AbstractContextManager[Any]] = {
    "constant": nullcontext(),
    "shared": mock.patch.object(binding, "LARGE_MODEL_BYTES", 0),
    "changing": mock.patch.object(binding.Binder, "_worth_compiling_in", return_value=set()),
}
WORTH_JUDGING = 50  # In microseconds. A shorter layer is mostly the fixed cost of its few tasks.


class Estimate(NamedTuple):
    microseconds: float
    limit: float
    compile_seconds: float


def estimate(layer: Layer, platform: str, compress: str | None, place: str) -> Estimate | None:
    """None if the layer stays on the host."""
    weights, x = layer.arguments()
    os.environ["JAX_NPU_PLATFORM"] = platform
    # One layer is often not worth a call by itself, but it is in a model.
    with PLACES[place], mock.patch.object(cost, "why_not_worth_a_call", return_value=None):
        report = jax_npu.explain(layer.function, jax_npu.freeze(weights, compress), x)
    if not (limit := limit_of(report.to_dict())):
        return None
    start = time.perf_counter()
    return Estimate(sum(report.estimate(platform).values()), limit, time.perf_counter() - start)


def cell(found: Estimate | None) -> str:
    if found is None:
        return "host"
    return f"{found.microseconds:.0f} ({found.microseconds / found.limit:.1f}x, {found.compile_seconds:.0f} s)"


def sweep(names: list[str], platform: str, formats: list[str]) -> None:
    rows, over_limit, over_constant = [], {}, {}
    for name in names:
        row = {"layer": name}
        for kind in formats:
            found = {place: estimate(LAYERS[name], platform, FORMATS[kind], place) for place in PLACES}
            for place, each in found.items():
                row[f"{kind}, {place}"] = cell(each)
                if each and each.microseconds > WORTH_JUDGING:
                    over_limit[f"{name}, {kind}, {place}"] = each.microseconds / each.limit
                if each and (constant := found["constant"]):
                    over_constant[f"{name}, {kind}, {place}"] = each.microseconds / constant.microseconds
        rows.append(row)
        jax.clear_caches()
    print_table(f"Platform {platform}: estimated µs (over the limit, and the seconds to compile)", rows)
    for title, ratios in (
        (f"over their limit, of those over {WORTH_JUDGING} µs", over_limit),
        ("resident over constant", over_constant),
    ):
        worst = sorted(ratios, key=ratios.__getitem__, reverse=True)[:5]
        print(f"The worst {title}:", *(f"  {ratios[name]:5.2f}  {name}" for name in worst), "", sep="\n")


def main() -> None:
    parser = parser_of(__doc__, LAYERS)
    parser.add_argument("--platforms", nargs="+", choices=PLATFORMS, default=["3720", "4000", "5010"])
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    options = parser.parse_args()
    os.environ.setdefault("JAX_NPU_DEVICE", "emulator")
    for platform in options.platforms:
        sweep(options.workloads or list(LAYERS), platform, options.formats)


if __name__ == "__main__":
    main()
