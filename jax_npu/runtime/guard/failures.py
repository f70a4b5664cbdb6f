"""Counts a region's failures in a row, and remembers their diagnosis."""

from jax_npu import _plugin
from jax_npu.compiler.checks.blame import Finding

_FAILURES_IN_A_ROW = 3  # One odd input must not move an op to the host.
_FAILURES_OF_A_PROVEN_DOT = 16  # If a dot has worked before, the cause is in the data, which may soon change.


class Failures:
    """Counts the failed calls of a function. A call counts once, however many trips of a loop fail in it."""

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
