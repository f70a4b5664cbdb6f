"""Checks a call of a region when the plugin asks: it accepts the device's results, or gives the host's."""

import ctypes
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from jax_npu import _plugin, config
from jax_npu._plugin import CheckReason
from jax_npu.compiler.checks.blame import Blame, Finding
from jax_npu.compiler.hlo.locations import source_line
from jax_npu.compiler.hlo.program import Op
from jax_npu.compiler.ir.graph import Unsupported
from jax_npu.compiler.plan.copies import Copy
from jax_npu.compiler.plan.planner import Plan
from jax_npu.compiler.plan.region import Region
from jax_npu.log import warn_once
from jax_npu.runtime.arrays.arranging import arranged
from jax_npu.runtime.arrays.handles import Values
from jax_npu.runtime.device.messages import reason_in, spoils_the_context
from jax_npu.runtime.device.opening import Device
from jax_npu.runtime.guard.comparison import distances, relative_error, sizes_together, worst_ratio
from jax_npu.runtime.guard.diagnosis import diagnose
from jax_npu.runtime.guard.failures import Failures
from jax_npu.runtime.guard.reference import Reference
from jax_npu.runtime.quantise.compression import run_in_f32
from jax_npu.runtime.quantise.precisions import Precision

_OPS_OF_A_QUICK_DIAGNOSIS = 1000  # A larger region is diagnosed only to move ops, never just for a warning.
_LARGE_COMPRESSION_ERROR = 0.25  # Int4 usually gives half of this error.
_WORST_CALIBRATED_ERROR = 1 / 3  # A larger error is rejected. Inputs far outside the calibrated range cause it.
_DIFFERS = "its result differs from the host's"

Arrays = Sequence[np.ndarray]


@dataclass(frozen=True)
class Listener:
    """What a checker needs of the function that its region belongs to."""

    tell: Callable[[Finding], None]  # It is told of every call that falls back to the host.
    exclude: Callable[
        [Finding, bool, Values], None
    ]  # It is told of ops that keep failing, and whether the region ever worked.
    # Gives the region from a call's arguments. The checker keeps no region, whose graph holds copies of the weights.
    plan_again: Callable[[Values], Region]


class Checker:
    def __init__(self, plan: Plan, precision: Precision, device: Device, listener: Listener) -> None:
        region = precision.region
        self.device, self.listener = device, listener
        self.reference, self.blame = Reference(plan, region), Blame(region)
        self.operands, self.results = region.operands, region.results
        self.orders = list(region.orders.values())
        self.weights, self.copies = region.weights, precision.copies
        self.quantised, self.is_calibrated = precision.quantised, precision.is_calibrated
        self.failures = Failures()
        self.findings: dict[CheckReason, Finding] = {}  # The latest for each reason, for the warning and the report.

    def __call__(
        self,
        region: _plugin.Region,
        reason: CheckReason,
        error: str,
        values: Values,
        operands: list[int],
        results: list[int],
    ) -> bool:
        """Returns True to accept the device's results. Otherwise it overwrites them."""
        arguments = [*map(_copy_from, operands, self.operands), *(values[op.index] for op in self.weights)]
        answers = self.reference(arguments)
        expected = self.reference.samples(answers)
        if reason == CheckReason.UNCHECKED:
            actual = self.reference.samples([*map(_copy_from, results, self.results)])
            if self._accepts(actual, expected, arguments, values):
                return True
        for address, value in zip(results, answers, strict=True):
            ctypes.memmove(address, value.tobytes(), value.nbytes)

        self.failures.add(region)
        finding = self._explain(reason, error, arguments, expected, values)
        was_retired = region.retired
        # After an error, OpenVINO's NPU plugin may keep a model half loaded, so the region is loaded anew.
        must_reload = self.device.is_npu and reason == CheckReason.DEVICE_ERROR
        if must_reload and spoils_the_context(error):
            self.device.lose(error)
        self.listener.tell(finding)
        if not was_retired and (must_reload or self.failures.justify_moving(finding)):
            self.listener.exclude(finding, region.accepted_calls > 0, values)
            region.retire()
        return False

    def _explain(self, reason: CheckReason, error: str, arguments: Arrays, expected: Arrays, values: Values) -> Finding:
        """Finds why a call failed. It skips the slow diagnosis if there is a quick answer and no op is to move."""
        operands = dict(zip([*self.operands, *self.weights], arguments, strict=True))
        if reason == CheckReason.DEVICE_ERROR:
            return self.blame.device(reason_in(error))
        if reason == CheckReason.BROKEN_CONDITION:
            return self.blame.conditions(operands)
        quick = self.findings.get(reason)
        if reason == CheckReason.UNSAFE_INPUT:
            quick = self.blame.inputs(operands, self.device.target.input_limit)
        elif len(self.blame.inside) > _OPS_OF_A_QUICK_DIAGNOSIS:
            quick = quick or self.blame.whole_region(_DIFFERS)
        if quick and not (self.failures.persist and quick.ops):
            return quick
        self.failures.diagnosis = self.findings[reason] = self.failures.diagnosis or self._diagnose(
            arguments, expected, values
        )
        return self.findings[reason]

    def _accepts(self, actual: Arrays, expected: Arrays, arguments: Arrays, values: Values) -> bool:
        tolerance = config.TOLERANCE.get()
        allowed = [tolerance * size for size in sizes_together(expected)]
        target = expected
        if self.quantised:
            outputs = run_in_f32(self.quantised, self._ports(arguments, self.copies, values), self.copies)
            meant = self.reference.samples([x.astype(op.dtype) for x, op in zip(outputs, self.results, strict=False)])
            if self.is_calibrated:  # Rounding tips int8 activations, so only the size of their error is comparable.
                asked = [1.5 * distances(*pair) for pair in zip(meant, expected, strict=True)]
                allowed = [
                    np.minimum(own + np.maximum(more, more.mean()), _WORST_CALIBRATED_ERROR / tolerance * own)
                    for own, more in zip(allowed, asked, strict=True)
                ]
            else:
                self._tell_of_compression(max(map(relative_error, meant, expected)))
                target, allowed = meant, [tolerance * size for size in sizes_together(meant)]
        if max(map(worst_ratio, actual, target, allowed)) <= 1:
            return True
        leeway = self.reference.leeway(arguments, expected, tolerance)
        return max(map(worst_ratio, actual, target, map(np.add, allowed, leeway))) <= 1

    def _ports(self, arguments: Arrays, copies: Sequence[Copy], values: Values) -> Arrays:
        """The value of each input port of a model."""
        return [*map(np.transpose, arguments, self.orders), *(arranged(copy, values[copy.argument]) for copy in copies)]

    def _tell_of_compression(self, error: float) -> None:
        if error > _LARGE_COMPRESSION_ERROR:
            warn_once(
                f"compressed weights change the results of the region at {source_line(self.blame.dots[0])} by more "
                f"than {_LARGE_COMPRESSION_ERROR:.0%}. jax_npu.explain shows how much."
            )

    def _diagnose(self, arguments: Arrays, expected: Arrays, values: Values) -> Finding:
        tolerance = config.TOLERANCE.get()
        leeway = self.reference.leeway(arguments, expected, tolerance)
        allowed = [tolerance * size + more for size, more in zip(sizes_together(expected), leeway, strict=True)]

        def error_of(outputs: Arrays) -> float:
            return max(map(worst_ratio, self.reference.samples(outputs), expected, allowed))

        with suppress(RuntimeError, Unsupported):  # The call has its answer, so a failed diagnosis must not fail it.
            region = self.listener.plan_again(values)
            if found := diagnose(
                region, self._ports(arguments, Precision(region).copies, values), error_of, self.device
            ):
                return found
        return self.blame.whole_region(_DIFFERS)


def _copy_from(address: int, op: Op) -> np.ndarray:
    """Copies an op's value from an address, since a traceback may keep the array after the plugin frees the memory."""
    return np.asarray((ctypes.c_byte * op.nbytes).from_address(address)).copy().view(op.dtype).reshape(op.shape)
