"""Shows where the time of each function went, and why if none of it was on the NPU."""

import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, cast

from jax_npu.profiler import counters, variants
from jax_npu.tables import amount, table

if TYPE_CHECKING:
    from jax_npu.api.report import Report
    from jax_npu.runtime.execution.recipe import Recipe

_PLACES = ("device", "copies", "checks", "host", "compiles")
_MOST_ROWS = 12


class Profile:
    """What `profile` yields. It prints as a table, and `to_dict` has the whole of it."""

    def __init__(self, keeps_plans: bool = True) -> None:
        """With `keeps_plans`, a function's program is kept for `report` after the function has gone."""
        self._watch, self._start = variants.Watch(keeps_plans), counters.by_function()
        self._end: dict[str, Counter[str]] | None = None

    def to_dict(self) -> dict[str, Any]:
        functions, called = [], self._watch.called()
        for name, now in (counters.by_function() if self._end is None else self._end).items():
            grown = now - self._start.get(name, Counter())
            if grown["calls"] or grown["compiles"] or grown["background"]:
                functions.append(_describe(name, grown, [each for each in called if each.name == name]))
        functions.sort(key=lambda row: (not row["launches"], -sum(row[f"{place}_seconds"] for place in _PLACES)))
        return {"summary": _summary(functions), "functions": functions}

    def report(self, name: str, number: int = 0) -> "Report":
        """The report of the plan that ran for the function of this name, as `explain` would give it.

        A name has a plan for each shape. They are numbered from 0, starting with the one that had the most calls.
        """
        from jax_npu.api.explanation import report_of  # Loads the planner.

        called = self._watch.called()
        if not (plans := [each for each in called if each.name == name]):
            names = ", ".join(dict.fromkeys(each.name for each in called)) or "none"
            raise ValueError(
                f"no function named {name!r} ran a dot or a convolution in this profile. These did: {names}"
            )
        if number not in range(len(plans)):
            raise ValueError(f"the plans of {name} are numbered from 0 to {len(plans) - 1}, so there is no {number!r}")
        if (recipe := plans[number].recipe) is None:
            raise ValueError(
                f"{name} is gone, and its program was not kept, since it has weights in it. "
                "Ask for the report while the function and its weights are alive."
            )
        return report_of(cast("Recipe", recipe))

    def __str__(self) -> str:
        profile = self.to_dict()
        shown, hidden = profile["functions"][:_MOST_ROWS], profile["functions"][_MOST_ROWS:]
        header = (
            "Function",
            "Calls",
            "Launches",
            "Work",
            "Offloaded",
            "Copied a launch",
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
        measured._end = counters.by_function()
        measured._watch.stop()


def print_to_stderr(measured: Profile) -> None:
    print(f"jax-npu: {measured}", file=sys.stderr)


def _describe(name: str, grown: Counter[str], plans: list[variants.Sighting]) -> dict[str, Any]:
    launches, flops = grown["launches"], grown["device_flops"] + grown["host_flops"]
    grown["host"] = max(0, grown["total"] - sum(grown[place] for place in _PLACES))
    reason = plans[0].reason.text if plans else variants.NO_DOT if grown["calls"] else "it was compiled, but not called"
    return {
        "name": name,
        "calls": grown["calls"],
        "launches": launches,
        "calls_while_compiling": grown["calls_meanwhile"],
        "plans": len(plans),
        "bytes_copied": grown["bytes_copied"],
        "bytes_per_launch": grown["bytes_copied"] / launches if launches else 0.0,
        "device_flops": grown["device_flops"],
        "total_flops": flops,
        "offloaded_flops_fraction": grown["device_flops"] / flops if flops else 0.0,
        **{f"{place}_seconds": grown[place] / 1e9 for place in (*_PLACES, "host_instead", "background")},
        "reason": None if launches else reason,
    }


def _row(name: str, functions: list[dict[str, Any]], reason: str) -> tuple[object, ...]:
    def total(key: str) -> Any:
        return sum(row[key] for row in functions)

    launches, flops, instead = total("launches"), total("total_flops"), total("host_instead_seconds")
    work = (amount(flops, "FLOP"), f"{total('device_flops') / flops:.1%}") if flops else ("", "")
    copied = amount(total("bytes_copied") / launches, "B") if launches else ""
    times = (f"{1e3 * total(f'{place}_seconds'):.1f}" for place in _PLACES)
    meanwhile, background = total("calls_while_compiling"), total("background_seconds")
    if meanwhile or background:
        answered = f"{meanwhile:,} call{'' if meanwhile == 1 else 's'} came while " if meanwhile else ""
        answered += f"it compiled in the background, for {1e3 * background:.1f} ms"
        reason = answered if reason in ("", variants.COMPILING) else f"{answered}; {reason}"
    return name, total("calls"), launches, *work, copied, *times, f"{1e3 * instead:.1f}" if instead else "", reason


def _summary(functions: list[dict[str, Any]]) -> str:
    if launches := sum(row["launches"] for row in functions):
        where = (
            "the NPU"
            if variants.device_names == {"npu"}
            else "the emulator, which runs on the CPU: these are not an NPU's times"
        )
        return f"{launches:,} launch{'' if launches == 1 else 'es'} ran on {where}."
    called = [row for row in functions if row["calls"]]
    found = [row for row in called if row["plans"]]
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
