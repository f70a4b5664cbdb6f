"""Checks an exported model on its examples, by the rule for regions: rounded as on the NPU, against JAX in f32."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jax_npu.compiler.emit.half_precision import round_to_half
from jax_npu.compiler.ir.graph import Unsupported
from jax_npu.compiler.ir.types import FLOATS
from jax_npu.compiler.plan.export import ExportPlan
from jax_npu.compiler.request import Request
from jax_npu.log import warn_once
from jax_npu.runtime.guard.comparison import relative_error
from jax_npu.runtime.guard.diagnosis import find_rounding_fault
from jax_npu.runtime.guard.export_answer import Answers, ModelAnswer
from jax_npu.runtime.guard.reference import LARGE_COMPRESSION_ERROR, Arrays
from jax_npu.runtime.quantise.exact import run_in_f32
from jax_npu.runtime.quantise.formats import Format

_USELESS = 0.75  # Results that have nothing to do with JAX's are off by 1 or more.
_DIFFERS = "its result differs from JAX's on the examples"


def check(request: Request, planned: ExportPlan, form: Format, model: Any, arguments: Mapping[int, np.ndarray]) -> None:
    """`model` is `form.model()`. Raises Unsupported, with the op at fault as its culprit if there is one."""
    judge = _Judge(request, planned, arguments)
    actual = judge.run_rounded(model)
    judge.require_informative_examples(judge.answers(actual))
    if form.is_plain:
        judge.require_like_jax(actual)
    else:
        judge.require_as_quantised(form, actual, run_in_f32(model, judge.inputs))


class _Judge:
    def __init__(self, request: Request, planned: ExportPlan, arguments: Mapping[int, np.ndarray]) -> None:
        self.region, self.tolerance = planned.region, request.options.tolerance
        self.inputs = [arguments[op.index] for op in self.region.inputs]
        self.answers = Answers(request.source, planned, arguments)

    def run_rounded(self, model: Any) -> Arrays:
        round_to_half(rounded := model.clone(), saturate=False)
        with np.errstate(over="ignore"):  # A mask's -1e9 becomes infinite at a port of f16.
            return run_in_f32(rounded, self.inputs)

    def require_informative_examples(self, answer: ModelAnswer) -> None:
        for op, exact in zip(self.region.results, answer.results, strict=True):
            if op.dtype in FLOATS and op not in self.answers.planned.fixed and np.isnan(exact).all():
                raise Unsupported("JAX itself gives nothing but NaN for a result, so give examples of real data")
        if not any(x.any() for x in self.inputs) and any(x.dtype in FLOATS for x in self.inputs):
            warn_once("the examples for to_openvino are all zeros, so its check says little about real data")

    def require_like_jax(self, outputs: Arrays) -> None:
        answer = self.answers(outputs)
        for allowed in answer.limits(self.tolerance):
            errors = answer.errors(outputs, answer.expected, allowed)
            if max(errors.values()) <= 1:
                return

        def error_of(tried: Arrays) -> float:
            own = self.answers(tried)
            return max(own.errors(tried, own.expected, allowed).values())

        found = find_rounding_fault(self.region, self.inputs, error_of)
        op, reason = (found.where, found.reason) if found else (max(errors, key=errors.__getitem__), _DIFFERS)
        raise Unsupported(reason, {op: reason})

    def require_as_quantised(self, form: Format, actual: Arrays, meant: Arrays) -> None:
        """`meant` has the quantised model's results in f32. Their distance from JAX's is intended."""
        answer, own = self.answers(actual), self.answers(meant)
        intended = max(map(relative_error, own.samples(meant), own.expected))
        # Where the two runs chose differently, as among experts, only the sizes of their errors are comparable.
        is_by_size = form.is_calibrated or not all(map(np.array_equal, answer.expected, own.expected))
        samples = [x + (a - b) for x, a, b in zip(own.samples(meant), answer.expected, own.expected, strict=True)]
        target, allowed = answer.as_quantised(samples, is_by_size, self.tolerance)
        limits = answer.limits(self.tolerance, allowed)
        is_right = any(max(answer.errors(actual, target, each, is_quantised=True).values()) <= 1 for each in limits)
        if not is_right:
            self.require_like_jax(self.run_rounded(Format(self.region).model()))
        elif intended > self.tolerance:  # An error this large could hide a fault of the graph, which both runs share.
            self.require_like_jax(run_in_f32(Format(self.region).model(), self.inputs))
        if intended > _USELESS or not is_right:
            how = f"change its results by {intended:.0%}" if intended > _USELESS else "make it too inexact in f16"
            raise Unsupported(f"{form.name} {how} on the examples, so use a wider format")
        if intended > LARGE_COMPRESSION_ERROR:
            warn_once(f"{form.name} change the exported model's results by more than {LARGE_COMPRESSION_ERROR:.0%}")
