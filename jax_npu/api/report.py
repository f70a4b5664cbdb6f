"""What `explain` returns."""

import copy
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from jax_npu.api import report_page
from jax_npu.api.host_rows import host_rows, most_telling
from jax_npu.compiler.hlo.dots import flops_of
from jax_npu.compiler.hlo.locations import source_line
from jax_npu.compiler.hlo.program import Op, trip_count
from jax_npu.compiler.hlo.signature import Signature
from jax_npu.compiler.ir.graph import walk
from jax_npu.compiler.ir.ops import Constant, FakeQuantize, Resident
from jax_npu.compiler.lowering.state import why_copied_whole
from jax_npu.compiler.plan.planner import Plan
from jax_npu.compiler.plan.region import Region
from jax_npu.compiler.request import Binding, Request
from jax_npu.compiler.tuning import properties_of
from jax_npu.config import Options
from jax_npu.runtime.device import intel_compiler, worker
from jax_npu.runtime.quantise.formats import Format
from jax_npu.tables import amount, table
from jax_npu.target import Target

_NOT_WORTH_LISTING = ("broadcast_in_dim", "constant", "result", "seed")
_MAX_HOST_ROWS = 20
_MAX_LOOP_LINES = 3


class Report:
    """Where a function's ops run. It prints as a table; `to_dict` has the whole of it."""

    def __init__(
        self,
        request: Request,
        plan: Plan,
        formats: Mapping[Region, Format],
        fallbacks: Mapping[Op, tuple[str, int]],
        errors: Mapping[Region, float | None],
        notes: Sequence[str],
        plan_for: Callable[[Target], tuple[Plan, Mapping[Region, Format]]],
    ) -> None:
        signature, binding = request.source.signature, request.binding
        self._name, self._plan, self._fallbacks, self._notes = signature.name, plan, dict(fallbacks), notes
        self._formats, self._errors, self._plan_for = formats, errors, plan_for
        self._arrays = _describe_arrays(signature, binding, plan)
        self._loops = _open_loops(plan)
        self._steps = [self._describe(step, trips) for step, trips in plan.steps() if self._is_listed(step)]

    def to_dict(self) -> dict[str, Any]:
        steps = copy.deepcopy(self._steps)
        regions = [step for step in steps if "name" in step]
        total = sum(step["flops"] for step in steps)
        return {
            "regions": regions,
            "arrays": copy.deepcopy(self._arrays),
            "host_ops": [step for step in steps if "op" in step],
            "fallbacks": [
                {"op": op.name, "source": source_line(op), "reason": reason, "calls": calls}
                for op, (reason, calls) in self._fallbacks.items()
            ],
            "open_loops": copy.deepcopy(self._loops),
            "total_flops": total,
            "offloaded_flops_fraction": sum(region["flops"] for region in regions) / total if total else 0.0,
        }

    def estimate(self, platform: str | int = "4000") -> dict[str, float]:
        """Intel's compiler's estimate of one call of each region, in microseconds, by name. It is not a timing.

        `platform` is "3720" (Meteor and Arrow Lake), "4000" (Lunar Lake), "5010" (Panther Lake), "5020" (Wildcat Lake)
        or "6010" (Nova Lake).
        """
        platform = str(platform).strip()
        worker.offline_properties(platform, options := Options())  # Checks the name, even if there is no region.
        formats = self._formats
        if any(region.target.platform != platform for region in formats):  # Some rewrites suit only one platform.
            _, formats = self._plan_for(Target(platform))
        return {
            region.name: intel_compiler.estimate(
                form.model(), platform, properties_of(form.region, form.copies, options.properties)
            )
            for region, form in formats.items()
        }

    def _is_listed(self, step: Op | Region) -> bool:
        if isinstance(step, Region) or step.is_dot:
            return True
        return step.name not in _NOT_WORTH_LISTING and step not in self._plan.fixed

    def _describe(self, step: Op | Region, trips: int) -> dict[str, Any]:
        if isinstance(step, Region):
            return _describe_region(self._formats[step], trips) | {"quantization_error": self._errors.get(step)}
        if step in self._plan.fixed:
            reason = "it depends on nothing but weights and constants"
        elif step.blocks:
            reason = "the host runs loops and branches, and calls the regions in them"
        elif step.build:
            reason = "it prepares an input for a region"
        else:
            reason = self._plan.reasons.get(step, "the host needs its result")
        flops = flops_of(step) * trips if step.is_dot else 0
        return {"op": step.name, "source": source_line(step), "reason": reason, "flops": flops}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the picture that a notebook shows, as one self-contained HTML file."""
        Path(path).write_text(report_page.page(self._name, self._repr_html_()), encoding="utf-8")

    def _repr_html_(self) -> str:
        fallbacks = [
            f"The host answered {f['calls']} of its calls, for {f['op']} at {f['source']}: {f['reason']}"
            for f in self.to_dict()["fallbacks"]
        ]
        return report_page.fragment(self._summary() + fallbacks, self._steps)

    def _summary(self) -> list[str]:
        report = self.to_dict()
        count = len(report["regions"])
        headline = (
            f"{self._name}: {report['offloaded_flops_fraction']:.1%} of {amount(report['total_flops'], 'FLOP')} "
            f"on the NPU, in {count} region{'' if count == 1 else 's'}"
        )
        lines = [headline + (", if each loop of unknown length makes one trip" if self._loops else "")]
        lines += [
            f"Once it is busy, {region['name']} reads only the first {rows} rows of its cache for such a call."
            for region in report["regions"]
            if (rows := region["cache_rows"]) is not None
        ]
        lines += [
            f"The loop at {loop['source']} has an unknown length. Each trip has {loop['offloaded_flops_fraction']:.1%} "
            f"of {amount(loop['flops'], 'FLOP')} on the NPU."
            for loop in self._loops[:_MAX_LOOP_LINES]
        ]
        if self._loops:
            lines.append("jax_npu.profile() counts the trips that really run.")
        return [*lines, *self._notes]

    def __str__(self) -> str:
        report, lines = self.to_dict(), self._summary()
        regions = report["regions"]
        if regions:
            sizes = ("weight_bytes", "input_bytes", "output_bytes")
            rows = [
                (
                    r["name"],
                    r["calls"],
                    amount(r["flops"], "FLOP"),
                    *(amount(r[key], "B") for key in sizes),
                    r["source"],
                )
                for r in regions
            ]
            lines += ["", *table(("Region", "Calls", "Work", "Weights", "In", "Out", "From"), rows)]
            lines += ["", *table(("Argument", "Place", "Arrays", "Size"), _array_rows(report["arrays"]))]
            caches = ((_root_name(a), a["why_copied_whole"]) for a in report["arrays"] if "why_copied_whole" in a)
            lines += [f"All of {name} is copied for each launch: {why}." for name, why in dict.fromkeys(caches)]
        if quantised := [r for r in regions if r["weight_format"] != "f16"]:
            errors = ["-" if (e := r["quantization_error"]) is None else f"{e:.2%}" for r in quantised]
            formats = [(r["name"], r["weight_format"], error) for r, error in zip(quantised, errors, strict=True)]
            lines += ["", *table(("Quantised", "Weights", "Error against f32"), formats)]
        if fallbacks := [(f["op"], f["calls"], f["source"], f["reason"]) for f in report["fallbacks"]]:
            lines += ["", *table(("Fell back for", "Calls", "From", "Why"), fallbacks)]
        if on_host := host_rows(report["host_ops"]):
            lines += ["", *table(("On the host", "Count", "From", "Why"), most_telling(on_host, _MAX_HOST_ROWS))]
            if hidden := on_host[_MAX_HOST_ROWS:]:
                lines.append(f"and {len(hidden)} more: see to_dict()['host_ops']")
        return "\n".join(lines)

    __repr__ = __str__


def _describe_arrays(signature: Signature, binding: Binding, plan: Plan) -> list[dict[str, Any]]:
    """How each argument reaches the regions."""
    regions = plan.regions
    copied = walk(
        [op for region in regions for op in region.inputs],
        lambda op: () if op.is_dot or op.name == "gather" else op.inputs,
    )
    read = {op.index for region in regions for op in region.weights}
    places = {op.index: "copied" for op in set(copied).intersection(plan.program.main.arguments)}
    places |= {index: "constant" if index in binding.constants else "resident" for index in read}
    places |= {state.argument: "resident" for region in regions for state in region.states.values()}
    inputs = [op for region in regions for op in region.inputs if op not in region.states]
    caches = why_copied_whole(plan.program.main, plan.states, [op for op in inputs if op not in plan.fixed])
    arrays = {
        op: {"name": port.name or f"argument {op.index}", "place": places.get(op.index, "host"), "bytes": op.nbytes}
        for op, port in zip(plan.program.main.arguments, signature.arguments, strict=True)
        if port.dtype
    }
    for op, reason in caches.items():
        carried = {"name": "a loop's carry", "bytes": op.nbytes}
        arrays[op] = arrays.get(op, carried) | {"place": "copied", "why_copied_whole": reason}
    return list(arrays.values())


def _root_name(array: dict[str, Any]) -> str:
    return re.split(r"[\[.]", array["name"])[0]


def _array_rows(arrays: list[dict[str, Any]]) -> list[tuple[str, str, int, str]]:
    """The leaves of one argument that have one place share a row."""
    groups = defaultdict(list)
    for array in arrays:
        groups[_root_name(array), array["place"]].append(array["bytes"])
    return [(*group, len(sizes), amount(sum(sizes), "B")) for group, sizes in groups.items()]


def _open_loops(plan: Plan) -> list[dict[str, Any]]:
    """The loops with dots whose number of trips only a call can tell, each with the FLOPs of one trip."""
    loops = []
    for loop, _ in plan.steps():
        if isinstance(loop, Op) and loop.name == "while" and trip_count(loop) is None:
            steps = [each for block in loop.blocks for each in plan.steps(block)]
            device = sum(step.flops * trips for step, trips in steps if isinstance(step, Region))
            host = sum(flops_of(step) * trips for step, trips in steps if isinstance(step, Op) and step.is_dot)
            if flops := device + host:
                loops.append({"source": source_line(loop), "flops": flops, "offloaded_flops_fraction": device / flops})
    return sorted(loops, key=lambda loop: -loop["flops"])


def _describe_region(form: Format, trips: int) -> dict[str, Any]:
    region, nodes = form.region, form.region.nodes
    weight_format, weight_bytes = "f16", sum(2 * node.size for node in nodes if isinstance(node, Constant | Resident))
    if (
        not form.is_plain
        or any(copy.integers for copy in form.copies)
        or any(isinstance(x, FakeQuantize) or (isinstance(x, Constant) and x.integers) for x in nodes)
    ):
        from jax_npu.runtime.quantise.compression import describe

        weight_format, weight_bytes = describe(form.model(), form.copies)
    return {
        "name": region.name,
        "source": source_line(region.dots[0]),
        "calls": trips,
        "cache_rows": region.cache_rows,
        "flops": region.flops * trips,
        "ops": dict(Counter(node.name for node in nodes if node.inputs)),
        "weight_bytes": weight_bytes,
        "weight_format": weight_format,
        "input_bytes": sum(op.nbytes for op in region.inputs if op not in region.states),
        "output_bytes": sum(op.nbytes for op in region.results),
    }
