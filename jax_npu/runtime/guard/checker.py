"""Checks a call of a region when the plugin asks: it accepts the device's results, or gives the host's."""

import ctypes
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from jax_npu import _plugin, config
from jax_npu._plugin import Attempt, CheckReason
from jax_npu.compiler.checks.blame import Blame, Cause, Finding
from jax_npu.compiler.hlo.locations import source_line
from jax_npu.compiler.hlo.program import Op
from jax_npu.compiler.ir.copies import Copy
from jax_npu.compiler.ir.graph import Unsupported
from jax_npu.compiler.ir.types import F32
from jax_npu.compiler.plan.planner import Plan
from jax_npu.compiler.plan.region import Region
from jax_npu.log import warn_once
from jax_npu.runtime.arrays.arranging import arranged
from jax_npu.runtime.arrays.handles import Values
from jax_npu.runtime.device.messages import ran_out_of_time, reason_in, spoils_the_context
from jax_npu.runtime.device.opening import Device
from jax_npu.runtime.guard.comparison import distances, miscounts, relative_error, worst_ratio
from jax_npu.runtime.guard.diagnosis import diagnose
from jax_npu.runtime.guard.failures import Failures
from jax_npu.runtime.guard.reference import Answer, Reference
from jax_npu.runtime.quantise.exact import run_in_f32
from jax_npu.runtime.quantise.formats import Format

_OPS_OF_A_QUICK_DIAGNOSIS = 1000  # A larger region is diagnosed only to move ops, never just for a warning.
_LARGE_COMPRESSION_ERROR = 0.25  # Int4 usually gives half of this error.
_WORST_CALIBRATED_ERROR = 1 / 3  # A larger error is rejected. Inputs far outside the calibrated range cause it.
_MAGNIFIED = 4  # An error that the host's ops multiply by this much is judged with other signs too.
# A first run on the host may be mostly start-up or noise, so it is repeated this often, while that takes this long.
_MOST_TIMINGS, _SECONDS_OF_TIMING = 5, 0.1
_DIFFERS = "its result differs from the host's"
_TOO_LONG = (
    "the kernel ended its region's job after {:.1f} s, and reset the NPU. "
    "A job may take only so long (on Linux, intel_vpu.tdr_timeout_ms, 2 s by default), so try a smaller batch"
)

Arrays = Sequence[np.ndarray]


@dataclass(frozen=True)
class Listener:
    """What a checker needs of the function that its region belongs to."""

    tell: Callable[[Finding], None]  # It is told of every call that falls back to the host.
    # It is told of ops that keep failing, and whether the region ever worked.
    exclude: Callable[[Finding, bool, Values], None]
    ban: Callable[[str], None]  # It is told why later processes must not launch the region either.
    # Gives the region from a call's arguments. The checker keeps no region, whose graph holds copies of the weights.
    plan_again: Callable[[Values], Region]


class Checker:
    def __init__(self, plan: Plan, region: Region, precision: Format, device: Device, listener: Listener) -> None:
        self.device, self.listener = device, listener
        self.reference, self.blame = Reference(plan, region), Blame(region)
        self.operands, self.results = region.operands, region.results
        self.scaled, self.units = region.scaled, region.units
        self.orders = list(region.orders.values())
        self.weights, self.copies = region.weights, precision.copies
        self.quantised, self.is_calibrated = precision.quantised, precision.is_calibrated
        self.failures = Failures()
        self.findings: dict[CheckReason, Finding] = {}  # The latest for each reason, for the warning and the report.

    def __call__(
        self, region: _plugin.Region, attempt: Attempt, values: Values, operands: list[int], results: list[int]
    ) -> bool:
        """Returns True to accept the device's results. Otherwise it overwrites them."""
        if attempt.reason == CheckReason.SLOW:
            times = f"{1e3 * attempt.seconds:.3g} ms against {1e3 * region.host_seconds:.3g} ms"
            reason = f"its region was slower on the NPU than on the host: {times}"
            self._move(region, self.blame.whole_region(reason, Cause.UNFIT), values)
            return True
        arguments = [*map(_copy_from, operands, self.operands), *(values[op.index] for op in self.weights)]
        answer, actual = Answer(self.reference, arguments), None
        if attempt.reason == CheckReason.UNCHECKED:
            self._time_the_host(region, answer)
            if self._accepts(actual := [*map(_copy_from, results, self.results)], answer, values):
                return True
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
        self.listener.tell(finding)
        # After an error, OpenVINO's NPU plugin may keep a model half loaded, so the region is loaded anew.
        must_reload = self.device.is_npu and finding.cause == Cause.DEVICE
        if finding.cause != Cause.UNFIT and not was_retired and (must_reload or self.failures.justify_moving(finding)):
            self._move(region, finding, values)
        return False

    def _move(self, region: _plugin.Region, finding: Finding, values: Values) -> None:
        self.listener.exclude(finding, region.accepted_calls > 0, values)
        region.retire()

    def _time_the_host(self, region: _plugin.Region, answer: Answer) -> None:
        """Tells the plugin the host's time. Only a real NPU must keep up with it, and not if the host is ruled out."""
        is_binding, times = self.device.is_npu and not config.STRICT.get(), [answer.seconds]
        while is_binding and not region.host_seconds and len(times) < _MOST_TIMINGS and sum(times) < _SECONDS_OF_TIMING:
            times.append(Answer(self.reference, answer.arguments).seconds)
        region.note_host(min(times), is_binding)

    def _recover(self, region: _plugin.Region, attempt: Attempt) -> Finding:
        """Gives up the NPU's context if the device's error has spoilt it, and says what happened."""
        if self.device.is_npu and ran_out_of_time(attempt.error, attempt.seconds):
            self.device.lose(None)
            reason = _TOO_LONG.format(attempt.seconds)
            if not region.accepted_calls:  # A job that has been quick before may have waited for another process's.
                self.listener.ban(reason)
            return self.blame.whole_region(reason, Cause.UNFIT)
        if self.device.is_npu and spoils_the_context(attempt.error):
            self.device.lose(attempt.error)
        return self.blame.whole_region(f"the device failed: {reason_in(attempt.error)}", Cause.DEVICE)

    def _explain(self, attempt: Attempt, actual: Arrays | None, answer: Answer, values: Values) -> Finding:
        """Finds why a call failed. It skips the slow diagnosis if there is a quick answer and no op is to move.

        `actual` has the device's results, if a comparison is what failed.
        """
        reason, operands = attempt.reason, dict(zip([*self.operands, *self.weights], answer.arguments, strict=True))
        if reason == CheckReason.BROKEN_CONDITION:
            return self.blame.conditions(operands)
        if reason == CheckReason.FAILED_OFTEN:
            return self.findings.get(CheckReason.UNCHECKED) or self.blame.whole_region(_DIFFERS)
        quick = self.findings.get(reason)
        if reason == CheckReason.UNSAFE_INPUT:
            quick = self.blame.inputs(operands, self.device.target.input_limit)
        elif len(self.blame.inside) > _OPS_OF_A_QUICK_DIAGNOSIS:
            quick = quick or self.blame.whole_region(_DIFFERS)
        if quick and not (self.failures.persist and quick.ops):
            return quick
        self.failures.diagnosis = self.findings[reason] = self.failures.diagnosis or self._diagnose(
            actual, answer, values, attempt.loss_scale
        )
        return self.findings[reason]

    def _accepts(self, results: Arrays, answer: Answer, values: Values) -> bool:
        tolerance, actual = config.TOLERANCE.get(), answer.samples(results)
        if self.quantised:
            draws, (target, allowed) = [actual], self._as_quantised(answer, values, tolerance)
        elif any(map(miscounts, results, answer.results)):
            return False
        else:
            draws, target, allowed = [actual], answer.expected, answer.surely_allowed(tolerance)
            errors = list(map(worst_ratio, actual, target, answer.expected_sizes))
            if max(errors[len(results) :], default=0) > _MAGNIFIED * max(errors[: len(results)]):
                draws += answer.redrawn(results)

        def all_within(limits: Arrays) -> bool:
            return all(max(map(worst_ratio, draw, target, limits)) <= 1 for draw in draws)

        # Each wider limit costs a compile and runs on the host, so it is found only if it is needed.
        if all_within(allowed):
            return True
        allowed = allowed if self.quantised else answer.allowed(tolerance)
        return all_within(allowed) or all_within([*map(np.add, allowed, answer.leeway(tolerance))])

    def _as_quantised(self, answer: Answer, values: Values, tolerance: float) -> tuple[Arrays, Arrays]:
        """The samples that a quantised region should give, and the error that each may have."""
        expected = answer.expected
        outputs = run_in_f32(self.quantised, self._ports(answer.arguments, self.copies, values), self.copies)
        meant = answer.samples(
            [(x * unit).astype(op.dtype) for x, unit, op in zip(outputs, self.units, self.results, strict=False)]
        )
        if not self.is_calibrated:
            self._tell_of_compression(max(map(relative_error, meant[: len(self.results)], expected)))
            return meant, [tolerance * size for size in answer.sizes(meant)]
        # Rounding tips int8 activations, so only the size of their error is comparable.
        asked = [1.5 * distances(*pair) for pair in zip(meant, expected, strict=True)]
        return expected, [
            np.minimum(tolerance * size + np.maximum(more, more.mean()), _WORST_CALIBRATED_ERROR * size)
            for size, more in zip(answer.expected_sizes, asked, strict=True)
        ]

    def _ports(self, arguments: Arrays, copies: Sequence[Copy], values: Values) -> Arrays:
        """The value of each input port of a model."""
        return [*map(np.transpose, arguments, self.orders), *(arranged(copy, values[copy.argument]) for copy in copies)]

    def _tell_of_compression(self, error: float) -> None:
        if error > _LARGE_COMPRESSION_ERROR:
            warn_once(
                f"compressed weights change the results of the region at {source_line(self.blame.dots[0])} by more "
                f"than {_LARGE_COMPRESSION_ERROR:.0%}. jax_npu.explain shows how much."
            )

    def _diagnose(self, actual: Arrays | None, answer: Answer, values: Values, loss_scale: float) -> Finding:
        tolerance, expected = config.TOLERANCE.get(), answer.expected
        allowed = [*map(np.add, answer.allowed(tolerance), answer.leeway(tolerance))]

        def times(factor: float, arrays: Arrays, ops: Sequence[Op]) -> list[np.ndarray]:
            pairs = zip(arrays, ops, strict=False)
            return [x.astype(F32) * F32.type(factor) if op in self.scaled else x for x, op in pairs]

        def error_in(results: Arrays) -> float:
            if any(map(miscounts, results, answer.results)):
                return math.inf
            return max(map(worst_ratio, answer.samples(results), expected, allowed))

        def error_of(outputs: Arrays) -> float:
            return error_in(times(1 / loss_scale, [*map(np.multiply, outputs, self.units)], self.results))

        with suppress(RuntimeError, Unsupported):  # The call has its answer, so a failed diagnosis must not fail it.
            region = self.listener.plan_again(values)
            ports = self._ports(times(loss_scale, answer.arguments, self.operands), Format(region).copies, values)
            if found := diagnose(region, ports, error_of, error_in(actual) if actual else math.inf, self.device):
                return found
        return self.blame.whole_region(_DIFFERS)


def _copy_from(address: int, op: Op) -> np.ndarray:
    """Copies an op's value from an address, since a traceback may keep the array after the plugin frees the memory."""
    return np.asarray((ctypes.c_byte * op.nbytes).from_address(address)).copy().view(op.dtype).reshape(op.shape)
