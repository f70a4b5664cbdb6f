"""The host's part in guarding a region: it runs the original ops, and judges the device's results by theirs."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import numpy as np

from jax_npu import _plugin
from jax_npu._plugin import Doubt
from jax_npu.compiler.diagnosis import Diagnosis, Finding
from jax_npu.compiler.nodes import COMPARISONS
from jax_npu.compiler.outline import part_module
from jax_npu.compiler.program import Op, Program
from jax_npu.compiler.types import BF16
from jax_npu.jax_bridge.host import HostExecutable
from jax_npu.runtime.forms import Form

# docs/precision.md promises these.
TOLERANCE = 2e-2
LOOSE_TOLERANCE = 5e-2
_WORST_QUANTISED = 1 / 3  # Nobody asks for more. It is what inputs far outside the calibrated range give.
_FAILURES_IN_A_ROW = 3  # One odd input must not cost a region its place.


class Referee:
    """The plugin calls it when it doubts a call. It keeps no region, whose graph holds copies of the weights."""

    def __init__(
        self,
        program: Program,
        form: Form,
        weights: Mapping[int, _plugin.Array],
        tell: Callable[[Finding], None],
        exclude: Callable[[Finding], None],
    ) -> None:
        """`tell` hears of every call that is handed back, and `exclude` of ops that keep failing."""
        region = form.region
        self.program, self.operands, self.results = program, region.operands, region.results
        self.weights = {op: weights[op.index] for op in region.weights}
        self.tell, self.exclude = tell, exclude
        self.diagnosis = Diagnosis(region)
        # Rounding tips a few comparisons, as in the gradient of a ReLU. In bf16 the host rounds more than the device.
        has_steps = any(node.op in (*COMPARISONS, "fake_quantize") for node in region.nodes)
        self.is_loose = has_steps or any(op.dtype == BF16 for op in region.ops)
        self.quantised, self.input_count = form.quantised, len(region.inputs)
        self.failures, self.accepted_calls = 0, 0

    @cached_property
    def original(self) -> HostExecutable:
        return self._compile(self.results)

    @cached_property
    def probes(self) -> HostExecutable:
        return self._compile(self.diagnosis.probes())

    def _compile(self, results: Sequence[Op]) -> HostExecutable:
        arguments = [*self.operands, *self.weights]
        return HostExecutable(part_module(self.program, arguments, results), arguments, results)

    def __call__(
        self, region: _plugin.Region, doubt: Doubt, error: str, operands: list[int], results: list[int]
    ) -> bool:
        """Returns True to accept the device's results. Otherwise it overwrites them."""
        arguments = [*map(_array_at, operands, self.operands), *(handle.bytes() for handle in self.weights.values())]
        expected, actual = self.original(arguments), [*map(_array_at, results, self.results)]
        if doubt == Doubt.UNCHECKED and self._accepts(actual, expected, arguments):
            return True
        for target, value in zip(actual, expected, strict=True):
            target[...] = value

        self.failures = self.failures + 1 if region.accepted_calls == self.accepted_calls else 1
        self.accepted_calls = region.accepted_calls
        finding = self._explain(doubt, error, arguments)
        self.tell(finding)
        if self.failures >= _FAILURES_IN_A_ROW and finding.ops:
            self.exclude(finding)
            region.retire()
        return False

    def _accepts(self, actual: list[np.ndarray], expected: list[np.ndarray], arguments: list[np.ndarray]) -> bool:
        if all(agrees(*pair, self.is_loose) for pair in zip(actual, expected, strict=True)):
            return True
        if not self.quantised:
            return False
        from jax_npu.runtime.compression import run_in_f32

        # The user asked for the error that the quantised model makes in f32. Much more than that is a fault.
        results = zip(actual, run_in_f32(self.quantised, arguments[: self.input_count]), expected, strict=False)
        return all(
            relative_error(x, exact) <= min(1.5 * relative_error(meant, exact) + TOLERANCE, _WORST_QUANTISED)
            for x, meant, exact in results
        )

    def _explain(self, doubt: Doubt, error: str, arguments: list[np.ndarray]) -> Finding:
        if doubt == Doubt.DEVICE_ERROR:
            return self.diagnosis.of_whole_region(f"the device failed: {error.strip().splitlines()[-1]}")
        operands = dict(zip(self.operands, arguments, strict=False))
        if doubt == Doubt.BROKEN_CONDITION:
            return self.diagnosis.of_conditions(operands)
        return self.diagnosis.of_values(operands, lambda: self.probes(arguments))


def relative_error(actual: np.ndarray, expected: np.ndarray, norm: float = 2) -> float:
    """NaN if either has a value that is not finite."""
    exact = expected.astype(np.float64).ravel()
    with np.errstate(all="ignore"):
        error = np.linalg.norm(actual.astype(np.float64).ravel() - exact, norm)
        return float(error and error / np.linalg.norm(exact, norm))


def agrees(actual: np.ndarray, expected: np.ndarray, loosely: bool = False) -> bool:
    if loosely:
        return relative_error(actual, expected) <= LOOSE_TOLERANCE
    return all(relative_error(actual, expected, norm) <= TOLERANCE for norm in (2, np.inf))


def _array_at(address: int, op: Op) -> np.ndarray:
    return np.asarray((ctypes.c_byte * op.nbytes).from_address(address)).view(op.dtype).reshape(op.shape)
