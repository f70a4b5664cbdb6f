"""Draws a report as HTML that needs no script and no other file."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

from jax_npu.api.host_rows import host_rows, is_an_effect
from jax_npu.tables import amount

Step = Mapping[str, Any]

_STYLE = """
.jax-npu { font: 14px/1.4 system-ui, sans-serif; --npu: #0b72d0; --host: #c2600a; }
.jax-npu table { border-collapse: collapse; margin-bottom: 1em; }
.jax-npu th, .jax-npu td { padding: .3em .7em; text-align: left; vertical-align: top; }
.jax-npu th, .jax-npu td { border-bottom: 1px solid #8884; }
.jax-npu td:not(:nth-last-child(-n+2)) { white-space: nowrap; }
.jax-npu summary { cursor: pointer; }
.jax-npu .npu { background: #0b72d018; --place: var(--npu); }
.jax-npu .host { --place: var(--host); }
.jax-npu td:first-child { color: var(--place); font-weight: 600; }
.jax-npu .bar { width: 10em; height: .4em; background: #8882; }
.jax-npu .bar div { min-width: 2px; height: 100%; background: var(--place); }
"""
_REGION_HEADER = ("On the NPU", "Work", "Copied in", "Copied out", "From", "What it holds")
_HOST_HEADER = ("On the host", "Work", "When", "From", "Why")


def fragment(notes: Sequence[str], steps: Sequence[Step]) -> str:
    """Draws `notes`, headline first, and `steps`: the regions and host ops of `Report.to_dict`, in program order."""
    total = sum(step["flops"] for step in steps) or 1
    regions = [step for step in steps if "name" in step]
    runs: list[tuple[str, list[Step]]] = [(f"before {regions[0]['name']}" if regions else "", [])]
    for step in steps:
        if "name" in step:
            runs.append((f"after {step['name']}", []))
        else:
            runs[-1][1].append(step)

    headline, *remarks = map(escape, notes)
    text = f"<h3>{headline}</h3>" + "".join(f"<p>{remark}</p>" for remark in remarks)
    text += _table("npu", _REGION_HEADER, [_region_cells(region, total) for region in regions])
    text += _table("host", _HOST_HEADER, [_host_cells(ops, when, total) for when, run in runs for ops in _folded(run)])
    return f'<div class="jax-npu"><style>{_STYLE}</style>{text}</div>'


def page(title: str, body: str) -> str:
    head = f'<meta charset="utf-8"><meta name="color-scheme" content="light dark"><title>{escape(title)}</title>'
    return f'<!DOCTYPE html>\n<html lang="en"><head>{head}</head><body>{body}</body></html>\n'


def _table(place: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """The cells are HTML already."""
    titles = "".join(f"<th>{title}</th>" for title in header)
    body = "".join(f'<tr class="{place}">' + "".join(f"<td>{cell}</td>" for cell in row) + "</tr>" for row in rows)
    return f"<table><tr>{titles}</tr>{body}</table>" if rows else ""


def _work(flops: int, total: int) -> str:
    bar = f'<div class="bar"><div style="width:{flops / total:.1%}"></div></div>'
    return amount(flops, "FLOP") + bar if flops else ""


def _region_cells(region: Step, total: int) -> tuple[str, ...]:
    name = region["name"] + (f", {region['calls']} calls" if region["calls"] != 1 else "")
    ops = ", ".join(f"{count} {op}" for op, count in sorted(region["ops"].items(), key=lambda pair: -pair[1]))
    holds = f"{amount(region['weight_bytes'], 'B')} of weights ({region['weight_format']}); {ops}"
    if region["quantization_error"] is not None:
        holds += f"; error against f32: {region['quantization_error']:.2%}"
    copied = amount(region["input_bytes"], "B"), amount(region["output_bytes"], "B")
    return escape(name), _work(region["flops"], total), *copied, escape(region["source"]), escape(holds)


def _folded(run: Sequence[Step]) -> list[list[Step]]:
    """Splits the host ops between two regions into rows: the dots of each line and reason, then all other ops."""
    dots: dict[tuple[str, str], list[Step]] = {}
    for op in run:
        if op["flops"]:
            dots.setdefault((op["source"], op["reason"]), []).append(op)
    return [ops for ops in (*dots.values(), [op for op in run if not op["flops"]]) if ops]


def _host_cells(ops: Sequence[Step], when: str, total: int) -> tuple[str, ...]:
    """The row is named for its rarest cause, so that one sort shows among a random generator's hundred ops."""
    rows = sorted(host_rows(ops), key=lambda row: (is_an_effect(row[3]), row[1]))
    (names, count, source, reason), *others = rows
    what = names + (f" ({count} ops)" if count > 1 else "")
    why = escape(reason)
    if others:
        items = "".join(f"<li>{escape('{} ({}) at {}: {}'.format(*row))}</li>" for row in others)
        why += f"<details><summary>and {len(ops) - count} more</summary><ul>{items}</ul></details>"
    return escape(what), _work(sum(op["flops"] for op in ops), total), escape(when), escape(source), why
