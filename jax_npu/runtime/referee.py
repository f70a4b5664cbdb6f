"""Answers the calls of a region that the plugin doubts: it accepts the device's results, or gives the host's."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from jax_npu import _plugin, config
from jax_npu._plugin import Doubt
from jax_npu.compiler.blame import Blame, Finding
from jax_npu.compiler.graph import Unsupported
from jax_npu.compiler.locations import source_line
from jax_npu.compiler.plan import Plan
from jax_npu.compiler.program import Op
from jax_npu.compiler.region import Region
from jax_npu.log import warn_once
from jax_npu.runtime.comparison import distances, relative_error, sizes_together, worst_ratio
from jax_npu.runtime.compression import run_in_f32
from jax_npu.runtime.device import Device
from jax_npu.runtime.diagnosis import diagnose
from jax_npu.runtime.failures import Failures
from jax_npu.runtime.forms import Form
from jax_npu.runtime.messages import reason_in, spoils_the_context
from jax_npu.runtime.reference import Reference

_OPS_OF_A_QUICK_DIAGNOSIS = 1000  # A larger region is diagnosed only to move ops, and not just to word a warning.
_LARGE_COMPRESSION_ERROR = 0.25  # Int4 usually costs half of this.
_WORST_CALIBRATED_ERROR = 1 / 3  # Inputs far outside the calibrated range give more, so more is rejected.
_DIFFERS = "its result differs from the host's"

Arrays = Sequence[np.ndarray]


@dataclass(frozen=True)
class Listener:
    """What a referee needs of the function that its region belongs to."""

    tell: Callable[[Finding], None]  # Hears of every call that the host answers.
    exclude: Callable[[Finding, bool], None]  # Hears of ops that keep failing, and whether their region ever worked.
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
        self.failures = Failures()
        self.findings: dict[Doubt, Finding] = {}  # The latest for each kind of doubt, for the warning and the report.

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

        self.failures.add(region)
        finding = self._explain(doubt, error, arguments, expected)
        was_retired = region.retired
        # After an error, OpenVINO's NPU plugin may keep a model half loaded, so the region is loaded anew.
        must_reload = self.device.is_npu and doubt == Doubt.DEVICE_ERROR
        if must_reload and spoils_the_context(error):
            self.device.lose(error)
        self.listener.tell(finding)
        if not was_retired and (must_reload or self.failures.justify_moving(finding)):
            self.listener.exclude(finding, region.accepted_calls > 0)
            region.retire()
        return False

    def _explain(self, doubt: Doubt, error: str, arguments: Arrays, expected: Arrays) -> Finding:
        """Ops move only after a diagnosis. Until then, a quicker answer will do."""
        operands = dict(zip(self.operands, arguments, strict=False))
        if doubt == Doubt.DEVICE_ERROR:
            return self.blame.device(reason_in(error))
        if doubt == Doubt.BROKEN_CONDITION:
            return self.blame.conditions(operands)
        quick = self.findings.get(doubt)
        if doubt == Doubt.UNSAFE_INPUT:
            quick = self.blame.inputs(operands, self.device.limit)
        elif len(self.blame.inside) > _OPS_OF_A_QUICK_DIAGNOSIS:
            quick = quick or self.blame.whole_region(_DIFFERS)
        if quick and not (self.failures.persist and quick.ops):
            return quick
        self.failures.diagnosis = self.findings[doubt] = self.failures.diagnosis or self._diagnose(arguments, expected)
        return self.findings[doubt]

    def _accepts(self, actual: Arrays, expected: Arrays, arguments: Arrays) -> bool:
        tolerance = config.TOLERANCE.get()
        allowed = [tolerance * size for size in sizes_together(expected)]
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
                target, allowed = meant, [tolerance * size for size in sizes_together(meant)]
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

    def _diagnose(self, arguments: Arrays, expected: Arrays) -> Finding:
        tolerance = config.TOLERANCE.get()
        leeway = self.reference.leeway(arguments, expected, tolerance)
        allowed = [tolerance * size + more for size, more in zip(sizes_together(expected), leeway, strict=True)]

        def error_of(outputs: Arrays) -> float:
            return max(map(worst_ratio, self.reference.samples(outputs), expected, allowed))

        with suppress(RuntimeError, Unsupported):  # The call has its answer, so a failed diagnosis must not fail it.
            if found := diagnose(self.listener.plan_again(), arguments[: len(self.inputs)], error_of, self.device):
                return found
        return self.blame.whole_region(_DIFFERS)


def _copy_from(address: int, op: Op) -> np.ndarray:
    """A copy, since a traceback may keep the array after the plugin has freed that memory."""
    return np.asarray((ctypes.c_byte * op.nbytes).from_address(address)).copy().view(op.dtype).reshape(op.shape)
