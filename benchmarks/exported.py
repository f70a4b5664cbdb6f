"""Prints Intel's compiler's latency estimates of the files of `to_openvino`, and of those of Intel's own route.

Both are whole models as `openvino.save_model` writes them, with f32 ports and their look-ups. These are estimates, not
timings. Without an NPU, set JAX_NPU_COMPILER as docs/compiling.md shows.
"""

import os
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import harness
import intel_route
import jax_npu
from estimates import attempt
from jax_npu.compiler.emit.openvino_import import ov
from jax_npu.runtime.device.intel_compiler import estimate_ir
from jax_npu.target import PLATFORMS
from workloads import WORKLOADS, Twin, Workload, with_twins


def measure(workload: Workload, twins: dict[str, Twin], platforms: list[str], folder: Path) -> Iterator[dict[str, str]]:
    """For each twin, a row with the compiler's default properties, and one with any tiles that our model names."""
    files = {name: folder / f"{number}.xml" for number, name in enumerate(twins)}
    for name, twin in twins.items():
        ov.save_model(intel_route.convert(twin.module, twin.inputs), files[name])
    for platform in platforms:
        os.environ["JAX_NPU_PLATFORM"] = platform
        model = jax_npu.to_openvino(workload.function, workload.params, *workload.inputs)
        ov.save_model(model, exported := folder / "exported.xml")
        settings: list[dict[str, str]] = [{}]
        if model.has_rt_info(tiles := ["jax_npu", "NPU_TILES"]):
            settings.append({"NPU_TILES": model.get_rt_info(tiles).astype(str)})
        for own in settings:
            ours = attempt(partial(estimate_ir, exported, own=own), platform, next(iter(twins)))
            for name, xml in files.items():
                theirs = attempt(partial(estimate_ir, xml, own=own), platform, f"{name} by Intel's route")
                yield {
                    "Workload": name,
                    "Platform": platform,
                    "NPU_TILES of both": own.get("NPU_TILES", "default"),
                    "to_openvino, estimated µs": f"{ours:.1f}" if ours else "-",
                    "Intel's route, estimated µs": f"{theirs:.1f}" if theirs else "-",
                    "Ratio": f"{ours / theirs:.3f}" if ours and theirs else "-",
                }


def main() -> None:
    parser = harness.parser_of(__doc__, WORKLOADS)
    parser.add_argument("--platform", action="append", choices=PLATFORMS, help="may be repeated (default: the first 3)")
    args = parser.parse_args()

    rows = []
    for name, workload, twin in with_twins(args.workloads or WORKLOADS):
        twins = {name: twin}
        if workload.donated is not None:  # Our file returns the whole cache, and the usual twin only its new rows.
            twins = {
                name: replace(twin, arguments=(*twin.arguments, True)),
                f"{name}, where Intel's returns only the new rows": twin,
            }
        with tempfile.TemporaryDirectory() as folder:
            rows += measure(workload, twins, args.platform or PLATFORMS[:3], Path(folder))
    harness.print_table("Estimates by Intel's compiler for whole files, not timings.", rows)


if __name__ == "__main__":
    main()
