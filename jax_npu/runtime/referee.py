"""Answers the calls of a region that the plugin doubts: it accepts the device's results, or gives the host's."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from jax_npu import _plugin, config
from jax_npu._plugin import Doubt
from jax_npu.compiler.blame import Blame, Finding
from jax_npu.compiler.locations import source_line
from jax_npu.compiler.plan import Plan
from jax_npu.compiler.program import Op
from jax_npu.compiler.region import Region
from jax_npu.log import warn_once
from jax_npu.runtime.comparison import distances, relative_error, sizes, worst_ratio
from jax_npu.runtime.compression import run_in_f32
from jax_npu.runtime.device import Device
from jax_npu.runtime.diagnosis import diagnose
from jax_npu.runtime.forms import Form
from jax_npu.runtime.reference import Reference

_FAILURES_IN_A_ROW = 3  # One odd input must not move an op to the host.
_FAILURES_OF_A_PROVEN_DOT = 16  # If a dot has worked before, the cause is in the data, which may soon change.
_LARGE_COMPRESSION_ERROR = 0.25  # Int4 usually costs half of this.
_WORST_CALIBRATED_ERROR = 1 / 3  # Inputs far outside the calibrated range give more, and nobody asked for that.

Arrays = Sequence[np.ndarray]


@dataclass(frozen=True)
class Listener:
    """What a referee needs of the function that its region belongs to."""

    tell: Callable[[Finding], None]  # Hears of every call that the host answers.
    exclude: Callable[[Finding], None]  # Hears of ops that keep failing.
    plan_again: Callable[[], Region]  # The referee keeps no region, whose graph holds copies of the weights.


class Referee:
    def __init__(
        self, plan: Plan, form: Form, weights: Mapping[int, _plugin.Array], device: Device, listener: Listener
    ) -> None:
        region = form.region
        self.device, self.listener = device, listener
        self.reference, self.blame = Reference(plan, region), Blame(region)
        self.inputs, self.operands, self.results = region.inputs, region.operands, region.results
        self.weights = [weights[op.index] for op in region.weights]
        self.quantised, self.is_calibrated = form.quantised, form.is_calibrated
        self.diagnosed: dict[Doubt, Finding] = {}  # A diagnosis is slow, so it is kept while its calls keep failing.
        self.failures, self.last_failure, self.accepted_calls, self.is_proven = 0, 0, 0, False

    def __call__(
        self, region: _plugin.Region, doubt: Doubt, error: str, operands: list[int], results: list[int]
    ) -> bool:
        """Returns True to accept the device's results. Otherwise it overwrites them."""
        arguments = [*map(_copy_from, operands, self.operands), *(handle.bytes() for handle in self.weights)]
        answers = self.reference(arguments)
        expected = self.reference.samples(answers)
        if doubt == Doubt.UNCHECKED:
            actual = self.reference.samples([*map(_copy_from, results, self.results)])
            if self._accepts(actual, expected, arguments):
                return True
        for address, value in zip(results, answers, strict=True):
            ctypes.memmove(address, value.tobytes(), value.nbytes)

        self._count_failure(region)
        finding = self._evident(doubt, error, arguments) or self.diagnosed.get(doubt)
        if finding is None or (self.failures == _FAILURES_IN_A_ROW and finding.is_guess and finding.ops):
            finding = self.diagnosed[doubt] = self._diagnose(arguments, expected)
        elif self.failures > _FAILURES_IN_A_ROW and finding.is_guess:
            finding = self.diagnosed.get(doubt, finding)
        self.listener.tell(finding)
        patience = _FAILURES_OF_A_PROVEN_DOT if self.is_proven and finding.blames_a_dot else _FAILURES_IN_A_ROW
        if self.failures >= patience and finding.ops:
            self.listener.exclude(finding)
            region.retire()
        return False

    def _count_failure(self, region: _plugin.Region) -> None:
        """Counts calls of the function that fail in a row. One of them may fail in many trips of a loop."""
        call = region.function_calls
        if call > self.last_failure + 1 and region.accepted_calls > self.accepted_calls:
            self.failures, self.is_proven = 0, True
            self.diagnosed = {doubt: finding.as_guess() for doubt, finding in self.diagnosed.items()}
        self.failures += call != self.last_failure
        self.last_failure, self.accepted_calls = call, region.accepted_calls

    def _accepts(self, actual: Arrays, expected: Arrays, arguments: Arrays) -> bool:
        tolerance = config.TOLERANCE.get()
        allowed = [tolerance * sizes(value) for value in expected]
        target = expected
        if self.quantised:
            outputs = run_in_f32(self.quantised, arguments[: len(self.inputs)])
            meant = self.reference.samples([x.astype(op.dtype) for x, op in zip(outputs, self.results, strict=False)])
            if self.is_calibrated:  # Rounding tips int8 activations, so only the size of their error is comparable.
                asked = [1.5 * distances(*pair) for pair in zip(meant, expected, strict=True)]
                allowed = [
                    np.minimum(own + np.maximum(more, more.mean()), _WORST_CALIBRATED_ERROR / tolerance * own)
                    for own, more in zip(allowed, asked, strict=True)
                ]
            else:
                self._tell_of_compression(max(map(relative_error, meant, expected)))
                target, allowed = meant, [tolerance * sizes(value) for value in meant]
        if max(map(worst_ratio, actual, target, allowed)) <= 1:
            return True
        leeway = self.reference.leeway(arguments, expected, tolerance)
        return max(map(worst_ratio, actual, target, map(np.add, allowed, leeway))) <= 1

    def _tell_of_compression(self, error: float) -> None:
        if error > _LARGE_COMPRESSION_ERROR:
            warn_once(
                f"compressed weights change the results of the region at {source_line(self.blame.seeds[0])} by more "
                f"than {_LARGE_COMPRESSION_ERROR:.0%}. jax_npu.explain shows how much."
            )

    def _evident(self, doubt: Doubt, error: str, arguments: Arrays) -> Finding | None:
        """The cause, if it shows without running the region again."""
        operands = dict(zip(self.operands, arguments, strict=False))
        match doubt:
            case Doubt.DEVICE_ERROR:
                return self.blame.whole_region(f"the device failed: {error.strip().splitlines()[-1]}")
            case Doubt.BROKEN_CONDITION:
                return self.blame.conditions(operands)
            case Doubt.UNSAFE_INPUT:
                return self.blame.inputs(operands, self.device.limit)
        return None

    def _diagnose(self, arguments: Arrays, expected: Arrays) -> Finding:
        tolerance = config.TOLERANCE.get()
        leeway = self.reference.leeway(arguments, expected, tolerance)
        allowed = [tolerance * sizes(value) + more for value, more in zip(expected, leeway, strict=True)]

        def error_of(outputs: Arrays) -> float:
            return max(map(worst_ratio, self.reference.samples(outputs), expected, allowed))

        found = diagnose(self.listener.plan_again(), arguments[: len(self.inputs)], error_of, self.device)
        return found or self.blame.whole_region("its result differs from the host's")


def _copy_from(address: int, op: Op) -> np.ndarray:
    """A copy, since a traceback may keep the array after the plugin has freed that memory."""
    return np.asarray((ctypes.c_byte * op.nbytes).from_address(address)).copy().view(op.dtype).reshape(op.shape)
