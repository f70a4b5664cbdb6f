"""The ops that failures have moved to the host, and when to try them on the device again."""

from collections.abc import Iterable, Mapping

from jax_npu.compiler.hlo.program import Op

_BACK_OFF = 4  # Each retry waits this many times longer than the last, since it costs a new plan.
_MOST_BACK_OFFS = 5


class Exclusions:
    """The ops excluded for one function and one set of weights. Other weights start afresh."""

    def __init__(self, reasons: Mapping[Op, str]) -> None:
        """It starts with these ops excluded for good."""
        self.reasons = dict(reasons)
        self._waits: dict[Op, int] = {}  # For the ops whose cause may pass: the calls until their first retry.
        self._retries = 0
        self._is_planned = True

    def add(self, ops: Iterable[Op], reason: str, retry_after: int = 0) -> None:
        """Excludes ops for `retry_after` calls, times the back-off. With 0, they stay excluded for these weights."""
        ops = list(ops)
        self.reasons = self.reasons | dict.fromkeys(ops, reason)  # A new dict, as another thread may be planning.
        self._waits = {op: wait for op, wait in (self._waits | dict.fromkeys(ops, retry_after)).items() if wait}
        self._is_planned = False

    def forget_retries(self) -> None:
        """Resets the back-off, because the device has worked since the last fault."""
        self._retries = 0

    def before_planning(self) -> None:
        """Lifts the temporary exclusions if the last plan expired without a new failure."""
        if self._is_planned and self._waits:
            self.reasons = {op: reason for op, reason in self.reasons.items() if op not in self._waits}
            self._waits, self._retries = {}, min(self._retries + 1, _MOST_BACK_OFFS)

    def after_planning(self) -> int:
        """Returns how many calls the new plan may serve, or 0 for any number."""
        self._is_planned = True
        return min(self._waits.values(), default=0) * _BACK_OFF**self._retries
