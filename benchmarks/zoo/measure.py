"""Runs one model on the device and on JAX's CPU backend."""

import os
from dataclasses import dataclass
from typing import Any
from unittest import mock

import jax
import numpy as np

import jax_npu
from harness import limit_of
from jax_npu.api.report import Report
from jax_npu.compiler.hlo.program import Op, downstream
from jax_npu.compiler.ir.graph import walk
from jax_npu.compiler.plan.partition import AFTER_THE_DOTS, ALSO_IN_F32, OUTSIDE_REGIONS
from jax_npu.compiler.plan.planner import Plan
from zoo import common_models, hugging_face_models, keras_models, layer_models  # noqa: F401 (they fill the catalogue)
from zoo.catalogue import ENTRIES, examples

TOLERANCE = 0.02
TOLERANCE_WITH_JUMPS = 0.1  # Rounding may tip a choice, or a ReLU in a gradient.
COST_MODEL = "not worth a call"
CONSEQUENCES = COST_MODEL, AFTER_THE_DOTS, ALSO_IN_F32  # Another op on the host is the usual cause of these.


@dataclass
class Result:
    launches: int
    flops: int
    share: float
    error: float
    is_right: bool
    fallbacks: int
    split: str
    is_cost_models_choice: bool
    estimate: float | None  # Intel's, for Lunar Lake, in microseconds. None without its compiler.
    limit: float


def measure(name: str, compiler: str | None) -> Result:
    """The figures are those of the second call. It has new inputs, and the guard need not check it."""
    jax.clear_caches()
    model = ENTRIES[name].build()

    def apply(*arguments: Any) -> Any:
        return model.apply(*arguments)

    apply.__name__ = name  # Under one name, the models would seem to be one function that keeps compiling.
    function, npu = jax.jit(apply), jax.devices("npu")[0]
    first, second = examples(model.inputs, 1), examples(model.inputs, 2)
    weights = jax.device_put(model.weights, npu)

    at_start = jax_npu.stats()
    outputs = jax.block_until_ready(function(weights, *first))
    if model.trains:
        weights = outputs[0]
    before = jax_npu.stats()
    actual = jax.device_get(function(weights, *second))
    after = jax_npu.stats()

    on_cpu = jax.device_put(jax.device_get(weights), jax.devices("cpu")[0])
    other, expected = function(on_cpu, *first), function(on_cpu, *second)
    if model.trains:
        actual, other, expected = (jax.tree.map(np.subtract, new, on_cpu) for new, _ in (actual, other, expected))
    if not distance(other, expected) > TOLERANCE:
        raise ValueError(f"other inputs change its result by only {distance(other, expected):.2%}")

    report = jax_npu.explain(function, weights, *second)
    flops, error = report.to_dict()["total_flops"], distance(actual, expected)
    share = (after["device_flops"] - before["device_flops"]) / flops
    launches = after["region_calls"] - before["region_calls"]
    splits = splitting_ops(report._plan) if launches != 1 or share < 0.99 else {}
    on_host = [op for op in report.to_dict()["host_ops"] if op["flops"]]
    return Result(
        launches=launches,
        flops=flops,
        share=share,
        error=error,
        is_right=error <= (TOLERANCE_WITH_JUMPS if model.trains or ENTRIES[name].has_choice else TOLERANCE),
        fallbacks=after["host_fallbacks"] - at_start["host_fallbacks"],
        split=next((f"`{op.name}`: {reason}" for op, reason in splits.items()), ""),
        is_cost_models_choice=bool(on_host) and all(op["reason"].startswith(COST_MODEL) for op in on_host),
        estimate=estimate_of(report, compiler) if compiler else None,
        limit=limit_of(report.to_dict()),
    )


def estimate_of(report: Report, compiler: str) -> float:
    """Raises if the compiler refuses a region."""
    with mock.patch.dict(os.environ, JAX_NPU_COMPILER=compiler):
        each = report.estimate("4000")
    return sum(region["calls"] * each[region["name"]] for region in report.to_dict()["regions"])


def distance(actual: Any, expected: Any) -> float:
    """The largest relative error of any result, in the Euclidean norm."""
    pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    return float(np.max([np.linalg.norm(np.subtract(a, e)) / np.linalg.norm(e) for a, e in pairs]))


def splitting_ops(plan: Plan) -> dict[Op, str]:
    """The host's dots, its loops with dots, and its ops between two dots, with their reasons.

    They are in program order, but causes come before consequences.
    """
    ops = list(plan.program.main.all_ops())
    loops = [op for op in ops if any(inner.is_dot for block in op.blocks for inner in block.all_ops())]
    dots = [op for op in ops if op.is_dot and op not in plan.fixed]
    between = downstream(ops, dots + loops).intersection(walk(dots + loops, lambda op: op.inputs))
    between -= {op for op in between if op.name == "result"}
    reasons = plan.reasons | dict.fromkeys(loops, "the host runs loops and branches")
    on_host = [op for op, _ in plan.steps() if op in between and reasons.get(op, OUTSIDE_REGIONS) != OUTSIDE_REGIONS]
    return {op: reasons[op] for op in sorted(on_host, key=lambda op: reasons[op].startswith(CONSEQUENCES))}
