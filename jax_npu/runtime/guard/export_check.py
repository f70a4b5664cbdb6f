"""Checks an exported model on its examples, by the rule for regions: rounded as on the NPU, against JAX in f32."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from jax_npu.compiler.emit.half_precision import round_to_half
from jax_npu.compiler.emit.openvino_ops import constant
from jax_npu.compiler.hlo.program import Op
from jax_npu.compiler.ir.graph import Unsupported
from jax_npu.compiler.ir.types import F32, FLOATS, HALF_MAX
from jax_npu.compiler.plan.whole import Whole
from jax_npu.compiler.request import Request
from jax_npu.log import warn_once
from jax_npu.runtime.bundle import Operand, Original
from jax_npu.runtime.device.opening import current_device
from jax_npu.runtime.guard.comparison import miscounts, relative_error, worst_ratio
from jax_npu.runtime.guard.diagnosis import experiment
from jax_npu.runtime.guard.reference import LARGE_COMPRESSION_ERROR, Answer, Arrays, Reference
from jax_npu.runtime.quantise.exact import run_in_f32
from jax_npu.runtime.quantise.formats import Format


def check(request: Request, whole: Whole, form: Format, model: Any, arguments: Mapping[int, np.ndarray]) -> None:
    """`model` is the form's. Raises Unsupported, with the op at fault as its culprit."""
    region, tolerance = whole.region, request.options.tolerance
    inputs = [arguments[op.index] for op in region.inputs]
    round_to_half(rounded := model.clone(), saturate=False)
    with np.errstate(over="ignore"):  # A mask's -1e9 becomes infinite at a port of f16.
        actual = run_in_f32(rounded, inputs)
    del rounded
    answer = _Answer(request, whole, arguments, actual)

    target: Arrays = answer.expected
    allowed: Arrays = answer.surely_allowed(tolerance)
    if not form.is_plain:
        meant = answer.floats(run_in_f32(_with_choices(model, whole, actual), inputs))
        target, allowed = answer.as_quantised(answer.samples(meant), form.is_calibrated, tolerance)
        if max(map(relative_error, answer.samples(meant), answer.expected), default=0) > LARGE_COMPRESSION_ERROR:
            warn_once(f"{form.name} change the exported model's results by more than {LARGE_COMPRESSION_ERROR:.0%}")
    if answer.error_of(actual, target, allowed) <= 1:
        return
    # The wider limits cost compiles on the host, so they are found only if they are needed.
    wide = [*map(np.add, answer.allowed(tolerance) if form.is_plain else allowed, answer.leeway(tolerance))]
    if answer.error_of(actual, target, wide) <= 1:
        return

    emulator = current_device(replace(request.options, device="emulator-fp16"))
    found = experiment(region, inputs, lambda x: answer.error_of(x, answer.expected, wide), math.inf, emulator)
    worst = max(zip(answer.errors_of(actual, target, wide), answer.reference.results, strict=True), key=lambda x: x[0])
    op, reason = (found.where, found.reason) if found else (worst[1], "its result differs from JAX's on the examples")
    raise Unsupported(reason, {op: reason})


def _with_choices(model: Any, whole: Whole, outputs: Arrays) -> Any:
    """A copy of the model that makes the same choices as it did for these outputs."""
    copy = model.clone()
    for result, op, value in zip(copy.get_results(), whole.region.results, outputs, strict=True):
        if op in whole.choices:
            source = result.input_value(0)
            while source.get_node().get_type_name() == "Reshape":
                source = source.get_node().input_value(0)
            source.replace(constant(value.reshape(source.shape), value.dtype).output(0))
    return copy


class _Answer(Answer):
    """JAX's answer, given the model's own choices: rounding may tip an `argmax` if the floats before it are right."""

    def __init__(self, request: Request, whole: Whole, arguments: Mapping[int, np.ndarray], outputs: Arrays) -> None:
        region, numbers = whole.region, request.source.numbers
        self.ops, self.returned = region.results, set(request.source.program.main.results)
        chosen = {op: _as_value(x, op) for op, x in zip(self.ops, outputs, strict=True) if op in whole.choices}

        def described(ops: Sequence[Op]) -> list[Operand]:
            return [Operand(op.dtype.name, op.shape, numbers[op], []) for op in ops]

        floats = [numbers[op] for op in region.ops if op.dtype in FLOATS]
        results = [numbers[op] for op in self.ops]
        original = Original(described([*region.inputs, *chosen]), described(region.weights), floats, results, [], [])
        reference = Reference(request.source.program, original, [numbers[op] for op in whole.fixed], False)
        given = [[arguments[op.index] for op in ops] for ops in (region.inputs, region.weights)]
        super().__init__(reference, [*given[0], *chosen.values(), *given[1]])

    def floats(self, outputs: Arrays) -> list[np.ndarray]:
        return [x.reshape(op.shape) for x, op in zip(outputs, self.ops, strict=True)]

    def error_of(self, outputs: Arrays, target: Arrays, allowed: Arrays) -> float:
        """The worst ratio of an error to the allowed error."""
        return max(self.errors_of(outputs, target, allowed))

    def errors_of(self, outputs: Arrays, target: Arrays, allowed: Arrays) -> list[float]:
        ratios = map(worst_ratio, self.samples(outputs), target, allowed)
        is_wrong = map(self._is_wrong, self.ops, self.floats(outputs), self.results, self._is_measured)
        return [math.inf if wrong else ratio for ratio, wrong in zip(ratios, is_wrong, strict=True)]

    @staticmethod
    def _is_wrong(op: Op, actual: np.ndarray, exact: np.ndarray, is_measured: np.ndarray) -> bool:
        """Whether it differs where no tolerance applies: in an integer, a NaN, an infinity or a large count."""
        if op.dtype not in FLOATS:
            return not np.array_equal(_as_value(actual, op), exact)
        mine, theirs = (np.clip(x[~is_measured].astype(F32), -HALF_MAX / 2, HALF_MAX / 2) for x in (actual, exact))
        return not np.array_equal(mine, theirs, equal_nan=True) or miscounts(actual, exact)

    @cached_property
    def _is_measured(self) -> list[np.ndarray]:
        """Where each result is an ordinary float. A choice may also read a mask's fill, such as -1e9."""
        values = zip(self.ops, (x.astype(F32) for x in self.results), strict=True)
        return [np.isfinite(x) & (op.dtype in FLOATS) & ((x > -HALF_MAX) | (op in self.returned)) for op, x in values]

    def _samples(self, results: Arrays, ends: Arrays) -> list[np.ndarray]:
        return super()._samples([np.where(m, x, 0) for x, m in zip(results, self._is_measured, strict=True)], ends)


def _as_value(output: np.ndarray, op: Op) -> np.ndarray:
    return output.astype(op.dtype).reshape(op.shape)
