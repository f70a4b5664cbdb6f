"""Decides when ops leave the device, and when they are tried on it again. Findings go in, and exclusions come out."""

import copy
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from jax_npu import _plugin
from jax_npu.compiler.hlo.locations import source_line
from jax_npu.compiler.hlo.program import Op
from jax_npu.compiler.request import Binding, Source
from jax_npu.log import warn_once
from jax_npu.profiler import variants
from jax_npu.runtime.arrays.handles import Handles, Serials, serials_of
from jax_npu.runtime.bundle import Refusal
from jax_npu.runtime.guard.blame import Cause, Finding

if TYPE_CHECKING:
    from jax_npu.runtime.device.opening import Device

_FAILURES_IN_A_ROW = 3  # One odd input must not move an op to the host.
_FAILURES_OF_A_PROVEN_DOT = 16  # If a dot has worked before, the cause is in the data, which may soon change.
# Calls until ops are first tried on the device again. A dot that failed is costly on the host, and data may change.
_RETRY_THE_DEVICE, _RETRY_A_DOT = 1, 32
_BACK_OFF = 4  # Each retry waits this many times longer than the last, since it costs a new plan.
_MOST_BACK_OFFS = 5
_SETS_OF_EXCLUSIONS = 8


class Failures:
    """Counts the calls in a row in which a region failed. A call counts once, however many trips of a loop fail."""

    def __init__(self) -> None:
        self.in_a_row = 0
        self.diagnosis: Finding | None = None  # A run of failures shares one diagnosis, since it is slow.
        self._last_call = self._accepted_calls = 0
        self._has_worked = False

    def add(self, region: _plugin.Region) -> None:
        call, accepted = region.function_calls, region.accepted_calls
        if call > self._last_call + 1 and accepted > self._accepted_calls:
            self.in_a_row, self.diagnosis, self._has_worked = 0, None, True
        self.in_a_row += call != self._last_call
        self._last_call, self._accepted_calls = call, accepted

    @property
    def persist(self) -> bool:
        return self.in_a_row >= _FAILURES_IN_A_ROW

    def justify_moving(self, finding: Finding) -> bool:
        needed = _FAILURES_OF_A_PROVEN_DOT if self._has_worked and finding.blames_a_dot else _FAILURES_IN_A_ROW
        return self.in_a_row >= needed and bool(finding.ops)


class Exclusions:
    """The ops that are kept on the host for one function and one set of weights. Other weights start afresh."""

    def __init__(self, reasons: Mapping[Op, str]) -> None:
        """It starts with these ops excluded for good."""
        self.reasons = dict(reasons)
        self.retries = 0
        self._variant_is_current = True  # Whether the latest variant was made with all of the `reasons`.
        self._waits: dict[Op, int] = {}  # For the ops whose cause may pass: the calls until their first retry.

    def add(self, ops: Iterable[Op], reason: str, retry_after: int = 0, is_planned: bool = False) -> None:
        """Excludes ops for `retry_after` calls, times the back-off. With 0, they stay excluded for these weights.

        `is_planned` says that the variant which is being made does without them already.
        """
        ops = list(ops)
        self.reasons = self.reasons | dict.fromkeys(ops, reason)  # A new dict, as a request may hold the old one.
        self._waits = {op: wait for op, wait in (self._waits | dict.fromkeys(ops, retry_after)).items() if wait}
        self._variant_is_current &= is_planned

    def start_a_variant(self) -> None:
        """Lifts the temporary exclusions, if the last variant has reached its `lifetime` without a new failure."""
        if self._variant_is_current and self._waits:
            self.reasons = {op: reason for op, reason in self.reasons.items() if op not in self._waits}
            self._waits, self.retries = {}, min(self.retries + 1, _MOST_BACK_OFFS)
        self._variant_is_current = True

    @property
    def lifetime(self) -> int:
        """How many calls a variant with these exclusions may serve, or 0 for any number."""
        return min(self._waits.values(), default=0) * _BACK_OFF**self.retries


class History:
    """The failures of one function."""

    def __init__(self, name: str) -> None:
        self.name, self.reason = name, variants.Reason()
        self.fallbacks: dict[Op, tuple[str, int]] = {}  # The latest reason, and the calls, for each op that was blamed.
        self._warned_of: set[Cause] = set()
        self._exclusions: dict[Serials, Exclusions] = {}
        self._unfit: dict[Op, str] = {}  # The ops that are excluded for all weights, and why.
        self._blamed: dict[Op, Serials] = {}  # The weights with which each op first kept failing.
        self._spared: set[Op] = set()  # Ops excused once, because their variant was planned for other magnitudes.

    def exclusions_for(self, binding: Binding, handles: Handles) -> tuple[Exclusions, Serials]:
        """The ops that failures have moved to the host, and the arrays that they are excluded for."""
        key = serials_of(binding.weights, handles)
        key = key if key in self._exclusions else serials_of(binding.constants, handles)
        if len(self._exclusions) >= _SETS_OF_EXCLUSIONS and key not in self._exclusions:
            self._exclusions.pop(next(iter(self._exclusions)))
        return self._exclusions.setdefault(key, Exclusions(self._unfit)), key

    @staticmethod
    def add_refusal(exclusions: Exclusions, source: Source, device: "Device", refusal: Refusal) -> None:
        """Tells the user what the device did not take of a new variant, and keeps that on the host in later ones."""
        ops, reason = [source.program.ops[number] for number in refusal.ops], refusal.reason
        if refusal.format:
            return warn_once(f"{_at(ops[0])} cannot have {refusal.format}, and falls back to a wider format: {reason}")
        # One warning serves all the ops that go for one reason. The loss of the device has its own.
        if reason not in exclusions.reasons.values() and not device.handle.is_closed:
            warn_once(f"{_at(ops[0])} runs on the host: {reason}")
        exclusions.add(ops, reason, _RETRY_THE_DEVICE if refusal.is_temporary else 0, is_planned=True)

    def tell(self, finding: Finding, device: "Device") -> None:
        """Tells the user of a call that fell back to the host."""
        strict = device.options.strict
        # Only the first fault of each cause gets a warning. A lost device has its own, and so has an op that is unfit.
        if strict or not (finding.cause in {*self._warned_of, Cause.UNFIT} or device.handle.is_closed):
            self._warned_of.add(finding.cause)
            cause = f"{_at(finding.where)}: {finding.reason}"
            if strict:
                raise RuntimeError(f"JAX_NPU_STRICT is set, and the host had to answer for {cause}")
            warn_once(f"the host answered a call of {self.name} in the NPU's place. {cause}")
        calls = self.fallbacks[finding.where][1] if finding.where in self.fallbacks else 0
        self.fallbacks[finding.where] = finding.reason, calls + 1
        self.reason.text = finding.reason

    def exclude(self, finding: Finding, binding: Binding, handles: Handles, has_worked: bool, fits: bool) -> None:
        """Keeps the ops that a finding blames on the host in the next plan.

        `has_worked` says whether their region ever gave a result, and `fits` whether it was planned for these weights.
        """
        if finding.cause == Cause.UNFIT:
            self._unfit = self._unfit | dict.fromkeys(finding.ops, finding.reason)
            for exclusions in list(self._exclusions.values()):
                exclusions.add(finding.ops, finding.reason)
            self.reason.text = finding.reason
            return warn_once(f"{_at(finding.where)} moves to the host: {finding.reason}")
        exclusions, key = self.exclusions_for(binding, handles)
        if finding.cause == Cause.DEVICE:
            exclusions.retries = 0 if has_worked else exclusions.retries
            return exclusions.add(finding.ops, finding.reason, _RETRY_THE_DEVICE)
        # A variant also serves weights a little beyond those that it was planned for. They get their own plan first.
        if not fits and finding.where not in self._spared:
            return self._spared.add(finding.where)
        # Resident weights get the blame at first. If the op fails with other weights too, it is excluded for all.
        own = serials_of(binding.weights, handles)
        if own != key and self._blamed.setdefault(finding.where, own) == own:
            exclusions = self._exclusions[own] = copy.copy(exclusions)
        retry_after = _RETRY_A_DOT if finding.blames_a_dot else 0
        exclusions.add(finding.ops, f"it kept failing on the device: {finding.reason}", retry_after)


def _at(op: Op) -> str:
    return f"{op.name} at {source_line(op)}"
