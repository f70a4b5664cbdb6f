"""What the reports share: their command line, their tables, and a way to measure in a process of one's own."""

import argparse
import multiprocessing
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
Row = dict[str, str]  # by column


def parser_of(description: str | None, workloads: Collection[str]) -> argparse.ArgumentParser:
    known = ", ".join(workloads)

    def workload(name: str) -> str:
        if name not in workloads:
            raise argparse.ArgumentTypeError(f"{name} is unknown; choose from {known}")
        return name

    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("workloads", nargs="*", type=workload, metavar="workload", help=f"{known} (default: all)")
    return parser


def print_table(caption: str, rows: list[Row]) -> None:
    """In Markdown. Prints nothing if there are no rows."""
    if not rows:
        return
    widths = [max(len(column), *(len(row[column]) for row in rows)) for column in rows[0]]

    def line(cells: Iterable[str]) -> str:
        return "| " + " | ".join(cell.ljust(width) for cell, width in zip(cells, widths, strict=True)) + " |"

    lines = [line(rows[0]), line("-" * width for width in widths), *(line(row.values()) for row in rows)]
    print(caption, "", *lines, "", sep="\n", flush=True)


def limit_of(report: dict[str, Any]) -> float:
    """The microseconds of a report's regions at 3 TFLOP/s, plus those of their bytes at 68 GB/s."""
    microseconds = 0.0
    for region in report["regions"]:
        crossing = (region["input_bytes"] + region["output_bytes"]) / 2  # These are counted in f32, and cross in f16.
        microseconds += region["flops"] / 3e6 + region["calls"] * (region["weight_bytes"] + crossing) / 68e3
    return microseconds


def in_new_process(function: Callable[..., T], *args: Any) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()
