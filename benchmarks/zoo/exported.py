"""Exports the zoo's models with `jax_npu.to_openvino`, and prints a Markdown table of how the files fare."""

import os
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np

import harness
import jax_npu
from jax_npu.compiler.emit.openvino_import import ov
from jax_npu.runtime.device.intel_compiler import estimate_ir
from jax_npu.runtime.device.worker import CompilerError
from zoo.buckets import tolerance_of
from zoo.catalogue import DEFAULTS, ENVIRONMENT, Model, examples
from zoo.measure import ENTRIES, TOLERANCE_WITH_JUMPS, distance

PLATFORMS = "3720", "4000", "5010"


def error_of(exported: ov.Model, model: Model, inputs: list[np.ndarray]) -> float:
    """The error on OpenVINO's CPU device, in f32. For a training step, that of the change in the weights."""
    compiled = ov.Core().compile_model(exported, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    expected = jax.jit(model.apply)(jax.device_put(model.weights, jax.devices("cpu")[0]), *inputs)
    actual = jax.tree.unflatten(jax.tree.structure(expected), compiled(inputs).to_tuple())
    if model.trains:
        actual, expected = (jax.tree.map(np.subtract, new, model.weights) for new, _ in (actual, expected))
    return distance(actual, expected)


def estimate_of(xml: Path, platform: str, compiler: str) -> str:
    try:
        with mock.patch.dict(os.environ, JAX_NPU_COMPILER=compiler):
            return f"{estimate_ir(xml, platform):.0f}"
    except CompilerError as error:
        if not error.lasts:  # It is not this model's fault, so the others would fare no better.
            raise SystemExit(str(error)) from None
        print(f"on {platform}: {error}", file=sys.stderr)
        return "**refused**"


def row_of(name: str, folder: Path, compiler: str | None) -> harness.Row:
    jax.clear_caches()
    model = ENTRIES[name].build()
    row: dict[str, Any] = {"Model": name, "Error": ""} | dict.fromkeys(PLATFORMS, "") | {"Why not": ""}
    try:
        exported = jax_npu.to_openvino(model.apply, model.weights, *examples(model.inputs, 1))
    except ValueError as error:
        return row | {"Why not": str(error).partition(": ")[2].partition(". Move")[0]}
    error = error_of(exported, model, examples(model.inputs, 2))
    tolerance = TOLERANCE_WITH_JUMPS if model.trains else tolerance_of(name)
    row["Error"] = f"{error:.0e}" + ("" if error <= tolerance else ", **wrong**")
    ov.save_model(exported, xml := folder / f"{name}.xml")
    return row | {platform: estimate_of(xml, platform, compiler) for platform in PLATFORMS if compiler}


def summary_of(rows: list[harness.Row]) -> harness.Row:
    right = [row for row in rows if row["Error"] and "wrong" not in row["Error"]]
    accepted = [row for row in right if all(row[platform].isdigit() for platform in PLATFORMS)]
    return {"Models": str(len(rows)), "Exported, and right": str(len(right)), "And accepted": str(len(accepted))}


def main() -> int:
    parser = harness.parser_of(__doc__, ENTRIES)
    parser.add_argument("--keep", type=Path, help="a folder for the exported files")
    options = parser.parse_args()
    os.environ.update(DEFAULTS | dict(os.environ) | ENVIRONMENT)
    names, compiler, rows = options.workloads or ENTRIES, os.environ.pop("JAX_NPU_COMPILER", None), []
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            rows.append(row_of(name, options.keep or Path(folder), compiler))
        print(f"{len(rows)}/{len(names)}", *rows[-1].values(), sep=" | ", file=sys.stderr)
    harness.print_table("The error on OpenVINO's CPU device, and Intel's estimates in µs, which are no timings:", rows)
    groups = {"without a loop": False, "with a loop": True}
    members = {kind: [row for row in rows if ENTRIES[row["Model"]].has_loop == has] for kind, has in groups.items()}
    harness.print_table("In all:", [{"Kind": kind} | summary_of(each) for kind, each in members.items()])
    return int(any("**" in cell for row in rows for cell in row.values()))


if __name__ == "__main__":
    sys.exit(main())
