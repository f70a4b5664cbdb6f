"""Generates through each library's own call, and prints a Markdown table of what a warm token costs."""

import copy
import importlib.util
import os
import sys
import traceback
import warnings
from collections import Counter
from typing import Any
from unittest import mock

import jax
import numpy as np

import harness
import jax_npu
from jax_npu.api.report import Report
from jax_npu.tables import amount
from zoo.catalogue import DEFAULTS, ENVIRONMENT
from zoo.generators import GENERATORS, VOCABULARY, Generator

SHORT, LONG = 4, 24  # tokens
BYTES_A_MICROSECOND = 67.9e3  # Intel's compiler assumes this rate for the memory of platform 4000.
BYTES_A_WEIGHT = {"f16": 2, "int8": 1, "int4": 0.5}
LOGITS_BYTES = 4 * VOCABULARY  # The emulator's ports are in f32.
COLUMNS = ("Launches", "Copied", "FLOPs", "f16", "int8", "int4", "Equal tokens", "Fallbacks")


def counted(model: Generator, weights: Any, count: int) -> Counter[str]:
    before = jax_npu.stats()
    model.generate(weights, count)
    return Counter({name: value - before[name] for name, value in jax_npu.stats().items()})


def report_of(profile: Any) -> Report:
    return profile.report(max(profile.to_dict()["functions"], key=lambda row: row["launches"])["name"])


def token_estimate(report: Report, compiler: str) -> float:
    """Microseconds. If a loop has regions, these are the token's: the prompt's, which compile slowly, are left out."""
    loops = [op for op in report._plan.program.main.all_ops() if op.name == "while"]
    looped = {op for loop in loops for block in loop.blocks for op in block.all_ops()}
    token = copy.copy(report)
    if in_loops := {region: form for region, form in report._formats.items() if region.dots[0] in looped}:
        token._formats = in_loops
    with mock.patch.dict(os.environ, JAX_NPU_COMPILER=compiler):
        return sum(token.estimate("4000").values())


def measure(name: str, compiler: str | None, verbose: bool) -> harness.Row:
    warnings.filterwarnings("ignore", "Layer .* does not have a `quantize` method")
    _, build = GENERATORS[name]
    model, npu = build(), jax.devices("npu")[0]
    expected = model.generate(jax.device_put(model.weights, jax.devices("cpu")[0]), LONG)
    if len(set(expected)) < LONG / 3:
        raise ValueError(f"its text is too repetitive to show a fault: {expected}")

    os.environ["JAX_NPU_DEVICE"] = "emulator"
    weights = jax.device_put(model.weights, npu)
    with jax_npu.profile() as profile:
        is_equal = model.generate(weights, LONG) == expected
    short, long = counted(model, weights, SHORT), counted(model, weights, LONG)
    token = {key: (long[key] - short[key]) / (LONG - SHORT) for key in long}
    row = {
        "Launches": f"{token['region_calls']:g}",
        "Copied": amount(max(0, token["bytes_copied"] - LOGITS_BYTES), "B"),
        "FLOPs": f"{token['device_flops'] / model.sizes.flops:.2f}",
        "Equal tokens": f"{np.cumprod(is_equal).sum()} of {LONG}",
    }

    if verbose:
        print(row, file=sys.stderr)

    reports = {model.quantised or "f16": report_of(profile)}
    if compiler and not model.quantised:
        jax.clear_caches()  # A function that has seen other weights no longer compiles them in.
        compressed = jax_npu.freeze(model.weights, "int8")
        with jax_npu.profile() as profile:
            model.generate(compressed, SHORT)
        reports["int8"] = report_of(profile)
    for kind, report in reports.items():
        if verbose:
            ops = (f"{region['name']}: {region['ops']}" for region in report.to_dict()["regions"])
            print(report, *ops, sep="\n", file=sys.stderr)
        if compiler and token["region_calls"]:
            limit = (BYTES_A_WEIGHT[kind] * model.sizes.weights + 2 * model.sizes.cached) / BYTES_A_MICROSECOND
            estimate = token_estimate(report, compiler)
            row[kind] = f"{estimate:.0f} µs, {estimate / limit:.2f}"

    os.environ["JAX_NPU_DEVICE"] = "emulator-fp16"
    jax.clear_caches()  # The device is chosen when a program compiles.
    rounded = counted(model, jax.device_put(model.weights, npu), LONG)
    return row | {"Fallbacks": f"{rounded['host_fallbacks']} of {rounded['region_calls']}"}


def main() -> int:
    has_torchax = bool(importlib.util.find_spec("torchax"))  # Its environment has none of the other libraries.
    known = [name for name, (library, _) in GENERATORS.items() if (library == "torchax") == has_torchax]
    parser = harness.parser_of(__doc__, known)
    parser.add_argument("--verbose", action="store_true", help="also print the report of each plan")
    arguments = parser.parse_args()
    names = arguments.workloads or known
    os.environ.update(DEFAULTS | dict(os.environ) | ENVIRONMENT)
    compiler = os.environ.pop(
        "JAX_NPU_COMPILER", None
    )  # Only the estimates get it, or each region would compile twice.
    rows, has_failed = [], False
    for name in names:
        library, _ = GENERATORS[name]
        print(f"{len(rows) + 1}/{len(names)} {name}", file=sys.stderr)
        try:
            cells = harness.in_new_process(measure, name, compiler, arguments.verbose)
        except Exception:
            traceback.print_exc()
            cells, has_failed = {"Launches": "**raised**"}, True
        rows.append({"Model": name, "From": library} | dict.fromkeys(COLUMNS, "") | cells)
    harness.print_table("For a warm token:", rows)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
