"""Shows where the time of each function went, and why if none of it was on the NPU."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from jax_npu import _plugin
from jax_npu.tables import table

_PLACES = ("device", "copies", "checks", "host", "compiles")
_MOST_ROWS = 12
COMPILING = "its regions are compiling in the background"

reasons: dict[str, str] = {}  # For each name of a function whose dots stay on the host: why they do.
device_names: set[str] = set()  # The devices that regions have been compiled for.


class Profile:
    """What `profile` yields. It prints as a table, and `to_dict` has the whole of it."""

    def __init__(self) -> None:
        self._start = _plugin.times()
        self._end: dict[str, list[int]] | None = None

    def to_dict(self) -> dict[str, Any]:
        functions: list[dict[str, Any]] = []
        for name, now in (_plugin.times() if self._end is None else self._end).items():
            before = self._start.get(name, [0] * len(now))
            grown = (a - b for a, b in zip(now, before, strict=True))
            calls, launches, total, device, copies, checks, compiles, host_instead, meanwhile = grown
            times = device, copies, checks, max(0, total - device - copies - checks - compiles), compiles
            if calls or compiles:
                reason = None if launches else reasons.get(name, "it has no dot or convolution")
                counts = {"calls": calls, "launches": launches, "calls_while_compiling": meanwhile}
                seconds = {f"{place}_seconds": time / 1e9 for place, time in zip(_PLACES, times, strict=True)}
                seconds["host_instead_seconds"] = host_instead / 1e9
                functions.append({"name": name, **counts, **seconds, "reason": reason})
        functions.sort(key=lambda row: (not row["launches"], -sum(row[f"{place}_seconds"] for place in _PLACES)))
        return {"summary": _summary(functions), "functions": functions}

    def __str__(self) -> str:
        profile = self.to_dict()
        shown, hidden = profile["functions"][:_MOST_ROWS], profile["functions"][_MOST_ROWS:]
        header = (
            "Function",
            "Calls",
            "Launches",
            *(f"{place.capitalize()}, ms" for place in _PLACES),
            "Host instead, ms",
            "On the host because",
        )
        rows = [_row(row["name"], [row], row["reason"] or "") for row in shown]
        rows += [_row(f"{len(hidden)} others", hidden, "")] if hidden else []
        return "\n".join([profile["summary"], *(["", *table(header, rows)] if rows else [])])

    __repr__ = __str__


@contextmanager
def profile() -> Iterator[Profile]:
    """Measures the calls that any thread makes on the NPU's platform within the block. Print what it yields."""
    measured = Profile()
    try:
        yield measured
    finally:
        measured._end = _plugin.times()


def print_to_stderr(measured: Profile) -> None:
    print(f"jax-npu: {measured}", file=sys.stderr)


def _row(name: str, functions: list[dict[str, Any]], reason: str) -> tuple[object, ...]:
    counts = (sum(row[key] for row in functions) for key in ("calls", "launches"))
    times = (f"{1e3 * sum(row[f'{place}_seconds'] for row in functions):.1f}" for place in _PLACES)
    if meanwhile := sum(row["calls_while_compiling"] for row in functions):
        answered = f"{meanwhile:,} call{'' if meanwhile == 1 else 's'} came while it compiled in the background"
        reason = answered if reason in ("", COMPILING) else f"{answered}; {reason}"
    instead = sum(row["host_instead_seconds"] for row in functions)
    return name, *counts, *times, f"{1e3 * instead:.1f}" if instead else "", reason


def _summary(functions: list[dict[str, Any]]) -> str:
    if launches := sum(row["launches"] for row in functions):
        where = (
            "the NPU"
            if device_names == {"npu"}
            else "the emulator, which runs on the CPU: these are not an NPU's times"
        )
        return f"{launches:,} launch{'' if launches == 1 else 'es'} ran on {where}."
    called = [row for row in functions if row["calls"]]
    found = [row for row in called if row["name"] in reasons]
    if jitted := [row for row in found if "eager code" not in row["reason"]]:
        why = f"in {jitted[0]['name']}, {jitted[0]['reason']}"
    elif found:
        why = "the dots came one by one, with no jit. Wrap the whole model in jax.jit"
    elif called:
        why = (
            "no call there had a dot or a convolution. If the model ran, its arrays are on the CPU: see jax.device_put"
        )
    else:
        why = "no function was called there, so the arrays are on the CPU: see jax.device_put"
    return f"Nothing ran on the NPU: {why}."
