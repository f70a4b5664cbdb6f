"""Checks a call of a region when the plugin asks: it accepts the device's results, or gives the host's."""

import ctypes
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from jax_npu import _plugin
from jax_npu._plugin import Attempt, CheckReason
from jax_npu.compiler.emit.openvino_import import ov
from jax_npu.compiler.hlo.locations import source_line
from jax_npu.compiler.ir.graph import Unsupported
from jax_npu.compiler.request import Request
from jax_npu.log import warn_once
from jax_npu.runtime import background
from jax_npu.runtime.arrays.arranging import arranged
from jax_npu.runtime.arrays.deriving import array_for
from jax_npu.runtime.arrays.handles import Values, measure_of
from jax_npu.runtime.arrays.paging import releasing_pages
from jax_npu.runtime.bundle import Bundle, Region, Value, serves
from jax_npu.runtime.device import refusals
from jax_npu.runtime.device.messages import ran_out_of_time, reason_in, spoils_the_context
from jax_npu.runtime.device.opening import Device
from jax_npu.runtime.guard.blame import Blame, Cause, Finding
from jax_npu.runtime.guard.comparison import miscounts, relative_error, worst_ratio
from jax_npu.runtime.guard.history import Failures, History
from jax_npu.runtime.guard.reference import LARGE_COMPRESSION_ERROR, Answer, Reference
from jax_npu.runtime.quantise.exact import run_in_f32
from jax_npu.runtime.storage import cache, records

_OPS_OF_A_QUICK_DIAGNOSIS = 1000  # A larger region is diagnosed only to move ops, never just for a warning.
_MAGNIFIED = 4  # An error that the host's ops multiply by this much is judged with other signs too.
# A first run on the host may be mostly start-up or noise, so it is repeated this often, while that takes this long.
_MOST_TIMINGS, _SECONDS_OF_TIMING = 5, 0.1
_BYTES_WORTH_A_TRIM = 50e6  # A check of weights this large leaves much freed memory in the heap.
_DIFFERS = "its result differs from the host's"
_TOO_LONG = (
    "the kernel ended its region's job after {:.1f} s, and reset the NPU. "
    "A job may take only so long (on Linux, intel_vpu.tdr_timeout_ms, 2 s by default), so try a smaller batch"
)

Arrays = Sequence[np.ndarray]


@dataclass(frozen=True)
class _Checked:
    """What the cache keeps of a region's comparisons, so that a later process need not repeat them."""

    passed: list[tuple[float, float, bool]]
    passed_models: set[int]
    host_seconds: float


class Checker:
    def __init__(self, request: Request, bundle: Bundle, stored: Region, device: Device, history: History) -> None:
        self.request, self.ranges, self.stored, self.device, self.history = (
            request,
            bundle.ranges,
            stored,
            device,
            history,
        )
        program, self.tolerance = request.source.program, request.options.tolerance
        self.reference = Reference(program, stored.original, bundle.fixed, bundle.is_training)
        self.blame = Blame(program.ops, stored)
        # The bundle's key covers the driver, the compiler and the tolerance.
        self.record = bundle.key and cache.key_of(bundle.key, stored.name, stored.blob.key)
        self.failures, self._is_diagnosing = Failures(), False
        self.findings: dict[CheckReason, Finding] = {}  # The latest for each reason, for the warning and the report.

    def recall(self, region: _plugin.Region) -> None:
        """Gives the region what earlier processes have checked."""
        if checked := records.read(self.record, _Checked):
            region.passed, region.passed_models = checked.passed, checked.passed_models
            region.note_host(checked.host_seconds, self._must_beat_the_host)

    def _save(self, region: _plugin.Region) -> None:
        if self.record:
            records.write(self.record, _Checked(region.passed, region.passed_models, region.host_seconds))

    def forget(self) -> None:
        """Has the next process check the region afresh."""
        if self.record:
            cache.forget(self.record, cache.RECORD)

    def __call__(
        self,
        region: _plugin.Region,
        attempt: Attempt,
        arguments: list[_plugin.Array],
        operands: list[int],
        results: list[int],
    ) -> bool:
        """Returns True to accept the device's results. Otherwise it overwrites them. Buffers come as addresses."""
        values = Values(dict(enumerate(arguments)), self.request.source.signature)
        with releasing_pages(arguments):
            is_accepted = self._answer(region, attempt, values, operands, results)
        is_large = sum(op.nbytes for op in self.reference.weights) > _BYTES_WORTH_A_TRIM
        if is_large and attempt.reason == CheckReason.UNCHECKED:
            _plugin.trim_heap()
        return is_accepted

    def _answer(
        self, region: _plugin.Region, attempt: Attempt, values: Values, operands: list[int], results: list[int]
    ) -> bool:
        if attempt.reason == CheckReason.SLOW:
            times = f"{1e3 * attempt.seconds:.3g} ms against {1e3 * region.host_seconds:.3g} ms"
            reason = f"its region was slower on the NPU than on the host: {times}"
            self._move(region, self.blame.whole_region(reason, Cause.UNFIT), values)
            return True
        weights = (values[op.index] for op in self.reference.weights)
        answer = Answer(self.reference, [*map(_copy_from, operands, self.stored.original.operands), *weights])
        actual = None
        if attempt.reason == CheckReason.UNCHECKED:
            self._time_the_host(region, answer)
            actual = [*map(_copy_from, results, self.stored.interface.results)]
            region.note_comparison(attempt, agreed := self._accepts(region, actual, answer, values))
            if agreed:
                self._save(region)
                return True
            self.forget()
        for address, value in zip(results, answer.results, strict=True):
            ctypes.memmove(address, value.tobytes(), value.nbytes)

        self.failures.add(region)
        was_retired = region.retired
        if attempt.reason == CheckReason.DEVICE_ERROR:
            finding = self._recover(region, attempt)
        else:
            finding = self._explain(attempt, actual, answer, values)
        if finding.cause == Cause.UNFIT and not was_retired:  # It moves even if JAX_NPU_STRICT makes `tell` raise.
            self._move(region, finding, values)
        self.history.tell(finding, self.device)
        # After an error, OpenVINO's NPU plugin may keep a model half loaded, so the region is loaded anew.
        must_reload = self.device.is_npu and finding.cause == Cause.DEVICE
        if finding.cause != Cause.UNFIT and not was_retired and (must_reload or self.failures.justify_moving(finding)):
            self._move(region, finding, values)
        return False

    def _move(self, region: _plugin.Region, finding: Finding, values: Values) -> None:
        binding = self.request.binding
        actual = replace(binding, measures={index: measure_of(values[index]) for index in self.ranges})
        self.history.exclude(
            finding, binding, values.handles, region.accepted_calls > 0, serves(self.ranges, actual.magnitudes)
        )
        self.forget()
        region.retire()

    @property
    def _must_beat_the_host(self) -> bool:
        return self.device.is_npu and not self.request.options.strict

    def _time_the_host(self, region: _plugin.Region, answer: Answer) -> None:
        is_binding, times = self._must_beat_the_host, [answer.seconds]
        while is_binding and not region.host_seconds and len(times) < _MOST_TIMINGS and sum(times) < _SECONDS_OF_TIMING:
            times.append(Answer(self.reference, answer.given).seconds)
        region.note_host(min(times), is_binding)

    def _recover(self, region: _plugin.Region, attempt: Attempt) -> Finding:
        """Gives up the NPU's context if the device's error has spoilt it, and says what happened."""
        if self.device.is_npu and ran_out_of_time(attempt.error, attempt.seconds):
            self.device.lose(None)
            reason = _TOO_LONG.format(attempt.seconds)
            # A job that has been quick before may have waited for another process's.
            if not region.accepted_calls and (key := self.stored.blob.key):
                refusals.remember_long_job(key, reason, self.request.options)
            return self.blame.whole_region(reason, Cause.UNFIT)
        if self.device.is_npu and spoils_the_context(attempt.error):
            self.device.lose(attempt.error)
        return self.blame.whole_region(f"the device failed: {reason_in(attempt.error)}", Cause.DEVICE)

    def _explain(self, attempt: Attempt, actual: Arrays | None, answer: Answer, values: Values) -> Finding:
        """Finds why a call failed. It skips the slow diagnosis if there is a quick answer and no op is to move.

        `actual` has the device's results, if a comparison is what failed.
        """
        reason = attempt.reason
        if reason == CheckReason.OUT_OF_MEMORY:
            return Finding(
                self.blame.dots[0], "the host ran out of memory as it copied values for it", (), Cause.MEMORY
            )
        if reason == CheckReason.BROKEN_CONDITION:
            return self.blame.broken_conditions(answer.given)
        if reason == CheckReason.FAILED_OFTEN:
            return self.findings.get(CheckReason.UNCHECKED) or self.blame.whole_region(_DIFFERS)
        quick = self.findings.get(reason)
        if reason == CheckReason.UNSAFE_INPUT:
            quick = self.blame.unsafe_inputs(answer.given, self.request.target.input_limit)
        elif len(self.reference.ops) > _OPS_OF_A_QUICK_DIAGNOSIS:
            quick = quick or self.blame.whole_region(_DIFFERS)
        if quick and not (self.failures.persist and quick.ops):
            return quick
        if not self.failures.diagnosis and not self._is_diagnosing:
            weights = {index: values[index] for index in self.request.binding.weights}
            diagnose = partial(
                self._diagnose, actual, answer.given[: len(self.stored.original.operands)], attempt.loss_scale
            )
            # On an NPU a diagnosis may need Intel's compiler. A donation may overwrite the weights meanwhile.
            if self.device.is_npu and self.request.options.background:
                self._is_diagnosing = True
                background.submit(partial(diagnose, {index: value.copy() for index, value in weights.items()}))
            else:
                diagnose(weights)
        if not (found := self.failures.diagnosis):
            return Finding(self.blame.dots[0], _DIFFERS, ())
        self.findings[reason] = found
        return found

    def _accepts(self, region: _plugin.Region, results: Arrays, answer: Answer, values: Values) -> bool:
        tolerance, actual = self.tolerance, answer.samples(results)
        target: Arrays = answer.expected
        draws, allowed = [actual], None
        if self.stored.quantised:
            target, allowed = self._as_quantised(region, answer, values)
        elif any(map(miscounts, results, answer.results)):
            return False
        else:
            errors = list(map(worst_ratio, actual, target, answer.expected_sizes))
            if max(errors[len(results) :], default=0) > _MAGNIFIED * max(errors[: len(results)]):
                draws += answer.redrawn(results)

        def all_within(limits: Arrays) -> bool:
            return all(max(map(worst_ratio, draw, target, limits)) <= 1 for draw in draws)

        return any(map(all_within, answer.limits(tolerance, allowed)))

    def _as_quantised(self, region: _plugin.Region, answer: Answer, values: Values) -> tuple[Arrays, Arrays]:
        """The samples that a quantised region should give, and the error that each may have."""
        expected, interface, results = answer.expected, self.stored.interface, self.reference.results
        inputs = (np.transpose(x, port.order) for x, port in zip(answer.given, interface.inputs, strict=False))
        # Integers are read from the device copies. Floats are made anew in f32, to show a scale that f16 spoils.
        held, tolerance = region.held_integers([*values.handles.values()]), self.tolerance
        weights = (
            arranged(copy, array_for(copy, self.reference.program, values)) if x is None else x
            for copy, x in zip(interface.weights, held, strict=True)
        )
        outputs = run_in_f32(self._read_quantised(), [*inputs, *weights], interface.weights)
        meant = answer.samples(
            [(x * unit).astype(op.dtype) for x, unit, op in zip(outputs, interface.units, results, strict=False)]
        )
        if not (is_calibrated := bool(self.stored.quantised and self.stored.quantised.is_calibrated)):
            self._tell_of_compression(max(map(relative_error, meant[: len(results)], expected)))
        return answer.as_quantised(meant, is_calibrated, tolerance)

    def _read_quantised(self) -> Any:
        """The quantised model is not kept: it takes kilobytes for each op, and is quicker to read than to compile."""
        return (files := self.stored.quantised) and ov.Core().read_model(files.xml, files.weights)

    def _tell_of_compression(self, error: float) -> None:
        if error > LARGE_COMPRESSION_ERROR:
            warn_once(
                f"compressed weights change the results of the region at {source_line(self.blame.dots[0])} by more "
                f"than {LARGE_COMPRESSION_ERROR:.0%}. jax_npu.explain shows how much."
            )

    def _diagnose(
        self, actual: Arrays | None, operands: Arrays, loss_scale: float, weights: dict[int, np.ndarray]
    ) -> None:
        from jax_npu.runtime.guard.diagnosis import diagnose  # It alone needs the planner.

        found = None
        try:
            with suppress(RuntimeError, Unsupported):  # The call has its answer, so a failure here must not fail it.
                answer = Answer(self.reference, [*operands, *(weights[op.index] for op in self.reference.weights)])
                found = diagnose(self.request, self.device, answer, actual, weights, loss_scale)
            self.failures.diagnosis = found or self.blame.whole_region(_DIFFERS)
        finally:
            self._is_diagnosing = False


def _copy_from(address: int, value: Value) -> np.ndarray:
    """Copies a value from an address, since a traceback may keep the array after the plugin frees the memory."""
    size = math.prod(value.shape) * np.dtype(value.dtype).itemsize
    return np.asarray((ctypes.c_byte * size).from_address(address)).copy().view(value.dtype).reshape(value.shape)
