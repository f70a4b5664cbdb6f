"""Draws a report as HTML that needs no script and no other file."""

from collections.abc import Mapping, Sequence
from html import escape
from itertools import groupby
from typing import Any

from jax_npu.tables import amount

Step = Mapping[str, Any]

_STYLE = """
.jax-npu { font: 14px/1.4 system-ui, sans-serif; --npu: #0b72d0; --host: #c2600a; }
.jax-npu table { border-collapse: collapse; margin-bottom: 1em; }
.jax-npu th, .jax-npu td { padding: .3em .7em; text-align: left; vertical-align: top; }
.jax-npu th, .jax-npu td { border-bottom: 1px solid #8884; }
.jax-npu td:not(:last-child) { white-space: nowrap; }
.jax-npu .npu { background: #0b72d018; --place: var(--npu); }
.jax-npu .host { --place: var(--host); }
.jax-npu td:first-child { color: var(--place); font-weight: 600; }
.jax-npu .bar { width: 10em; height: .4em; background: #8882; }
.jax-npu .bar div { min-width: 2px; height: 100%; background: var(--place); }
"""
_HEADER = ("Runs on", "What", "Work", "Copied in", "Copied out", "From", "Why, or what it holds")


def fragment(notes: Sequence[str], steps: Sequence[Step]) -> str:
    """Draws `notes`, headline first, and `steps`: the regions and host ops of `Report.to_dict`, in program order."""
    total = sum(step["flops"] for step in steps) or 1
    rows = []
    for _, group in groupby(steps, lambda step: step.get("name") or (step["source"], step["reason"])):
        same = list(group)
        flops = sum(step["flops"] for step in same)
        bar = f'<div class="bar"><div style="width:{flops / total:.1%}"></div></div>'
        work = amount(flops, "FLOP") + bar if flops else ""
        place, what, *others = map(escape, _region_cells(same[0]) if "name" in same[0] else _host_cells(same))
        cells = "".join(f"<td>{cell}</td>" for cell in (place, what, work, *others))
        rows.append(f'<tr class="{place.lower()}">{cells}</tr>')

    headline, *remarks = map(escape, notes)
    header = "".join(f"<th>{title}</th>" for title in _HEADER)
    text = f"<h3>{headline}</h3>" + "".join(f"<p>{remark}</p>" for remark in remarks)
    return f'<div class="jax-npu"><style>{_STYLE}</style>{text}<table><tr>{header}</tr>{"".join(rows)}</table></div>'


def page(title: str, body: str) -> str:
    head = f'<meta charset="utf-8"><meta name="color-scheme" content="light dark"><title>{escape(title)}</title>'
    return f'<!DOCTYPE html>\n<html lang="en"><head>{head}</head><body>{body}</body></html>\n'


def _region_cells(region: Step) -> tuple[str, ...]:
    name = region["name"] + (f", {region['calls']} calls" if region["calls"] != 1 else "")
    ops = ", ".join(f"{count} {op}" for op, count in sorted(region["ops"].items(), key=lambda pair: -pair[1]))
    holds = f"{amount(region['weight_bytes'], 'B')} of weights ({region['weight_format']}); {ops}"
    if region["quantization_error"] is not None:
        holds += f"; error against f32: {region['quantization_error']:.2%}"
    return "NPU", name, amount(region["input_bytes"], "B"), amount(region["output_bytes"], "B"), region["source"], holds


def _host_cells(ops: Sequence[Step]) -> tuple[str, ...]:
    names = list(dict.fromkeys(op["op"] for op in ops))
    what = ", ".join(names[:3]) + (f" ({len(ops)} ops)" if len(ops) > min(len(names), 3) else "")
    return "Host", what, "", "", ops[0]["source"], ops[0]["reason"]
