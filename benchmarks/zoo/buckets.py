"""Runs the zoo's models through `jax_npu.bucket`, and prints a Markdown table of which sizes each lets vary."""

import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

import harness
import jax_npu
from zoo.catalogue import DEFAULTS, ENVIRONMENT, Model, examples
from zoo.measure import ENTRIES, distance

TOLERANCE = 1e-3  # The plain emulator computes in f32.
TOLERANCE_WITH_INT8 = 0.02  # The last bit of an f32 can move a rounded activation by a whole step.

_TEXT = "_, t", "_, t"
LENGTHS = {
    **dict.fromkeys(("bert", "roformer", "gpt2", "llama", "bloom"), _TEXT),
    **dict.fromkeys(("deberta_v3", "gemma2", "mixtral", "qwen_moe"), _TEXT),
    **dict.fromkeys(("mixture_of_experts", "wav2vec2", "bidirectional_lstm", "gru"), ("_, t, ...",)),
    "clip": ("_, t", None),
    "whisper": (None, "_, t"),  # Its encoder takes only sound of one length.
    "diffusion_unet": (None, None, "_, t, _"),
    "t5": (*_TEXT, "_, s", "_, s"),
    "rotary_encoder": ("t, _",),
}
_SIDES = "_, h, w, _"
SIDES = {
    **dict.fromkeys(("style_transfer", "resnet18", "vq_vae"), (_SIDES,)),
    "unet": ("_, 4 * h, 4 * w, _",),
}
WITHOUT_A_BATCH = "graph_network", "rotary_encoder"  # These get one by `vmap`.


@dataclass
class Case:
    """One way to vary a model's inputs. `full` fills the bucket, and `short` needs padding."""

    apply: Callable[..., Any]
    shapes: tuple[str | None, ...]
    sizes: dict[str, int]
    full: list[np.ndarray]
    short: list[np.ndarray]


def tolerance_of(name: str) -> float:
    return TOLERANCE_WITH_INT8 if "int8" in name else TOLERANCE


def batch_case(name: str, model: Model) -> Case:
    """A model that the zoo runs on one example gets a bucket of four."""
    apply, draws = model.apply, [examples(model.inputs, seed) for seed in range(4)]
    if name in WITHOUT_A_BATCH:
        apply, draws = jax.vmap(apply, (None, *[0] * len(model.inputs))), [[x[None] for x in xs] for xs in draws]
    size = max(len(draws[0][0]), 4)
    full = [np.concatenate(parts)[:size] for parts in zip(*draws, strict=True)]
    return Case(apply, ("b, ...",) * len(full), {"b": size}, full, [x[: 3 * size // 4] for x in full])


def axes_case(model: Model, shapes: tuple[str | None, ...]) -> Case:
    """The bucket is the zoo's own shape. The true sizes are odd, and about five eighths of it."""
    full, sizes, short = examples(model.inputs), {}, []
    for x, shape in zip(full, shapes, strict=True):
        for axis, formula in enumerate((shape or "_").split(", ")):
            if formula not in ("_", "..."):
                factor, _, variable = formula.rpartition(" * ")
                sizes[variable] = x.shape[axis] // int(factor or 1)
                x = x.take(range(int(factor or 1) * (5 * sizes[variable] // 8 | 1)), axis)
        short.append(x)
    return Case(model.apply, shapes, sizes, full, short)


def cases_of(name: str, model: Model) -> Iterator[tuple[str, Case]]:
    yield "Batch", batch_case(name, model)
    for column, shapes in ("Length", LENGTHS), ("Sides", SIDES):
        if name in shapes:
            yield column, axes_case(model, shapes[name])


def measure(name: str, model: Model, case: Case) -> tuple[bool, str]:
    """Whether the padded call is right and is placed as the fixed shape is, and the table's cell."""
    bucketed = jax_npu.bucket(case.apply, (None, *case.shapes), case.sizes)
    weights = jax.device_put(model.weights, jax.devices("npu")[0])
    if bucketed.as_jitted(weights, *case.short)[2]["true_sizes"].keys() != case.sizes.keys():
        return False, "**not padded**"
    before = jax_npu.stats()
    actual = jax.device_get(bucketed(weights, *case.short))
    grown = {key: count - before[key] for key, count in jax_npu.stats().items()}
    expected = jax.jit(case.apply)(jax.device_put(model.weights, jax.devices("cpu")[0]), *case.short)
    if model.trains:
        actual, expected = (jax.tree.map(np.subtract, new, model.weights) for new, _ in (actual, expected))
    error = distance(actual, expected)

    fixed = jax_npu.explain(jax.jit(case.apply), weights, *case.full).to_dict()
    launches = sum(region["calls"] for region in fixed["regions"])
    faults = {
        "wrong": not error <= tolerance_of(name),
        "more launches": grown["region_calls"] > launches,
        "less on the device": grown["device_flops"] < 0.99 * fixed["offloaded_flops_fraction"] * fixed["total_flops"],
        "fell back": grown["host_fallbacks"],
    }
    remarks = "".join(f", **{fault}**" for fault, is_found in faults.items() if is_found)
    return not remarks, f"{grown['region_calls']} / {launches}, {error:.0e}{remarks}"


def main() -> int:
    names = harness.parser_of(__doc__, ENTRIES).parse_args().workloads or ENTRIES
    os.environ.update(DEFAULTS | {"JAX_NPU_DEVICE": "emulator"} | dict(os.environ) | ENVIRONMENT)
    rows: list[harness.Row] = []
    passed: dict[str, list[bool]] = {"Batch": [], "Length": [], "Sides": []}
    for name in names:
        jax.clear_caches()
        model, row = ENTRIES[name].build(), {"Model": name} | dict.fromkeys(passed, "")
        for column, case in cases_of(name, model):
            try:
                has_passed, row[column] = measure(name, model, case)
            except ValueError as error:
                has_passed, row[column] = False, "**raised**"
                print(error, file=sys.stderr)
            passed[column].append(has_passed)
        rows.append(row)
        print(f"{len(rows)}/{len(names)}", *row.values(), sep=" | ", file=sys.stderr)
    harness.print_table("Launches in a bucket / at its fixed shape, and the error:", rows)
    totals = {column: f"{sum(each)} of {len(each)}" for column, each in passed.items()}
    harness.print_table("Right, and placed as at the fixed shape:", [totals])
    return int(any("wrong" in cell for row in rows for cell in row.values()))


if __name__ == "__main__":
    sys.exit(main())
