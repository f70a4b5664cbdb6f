"""Runs other people's models with random weights, and prints a Markdown table of how much of each is on the device."""

import multiprocessing
import os
import sys
import traceback
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor

import harness
from jax_npu.tables import amount
from zoo.catalogue import DEFAULTS, ENVIRONMENT
from zoo.measure import ENTRIES, Result, measure

Outcome = Result | Exception


def outcomes_of(names: list[str], compiler: str | None) -> Iterator[tuple[str, Outcome]]:
    """The models share a worker process. If one kills it, the others get a new one."""
    waiting = list(names)
    while waiting:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
            while waiting:
                name = waiting.pop(0)
                print(f"{len(names) - len(waiting)}/{len(names)} {name}", file=sys.stderr)
                try:
                    yield name, worker.submit(measure, name, compiler).result()
                except Exception as error:
                    traceback.print_exc()
                    yield name, error
                    if isinstance(error, BrokenExecutor):
                        break


def row_of(name: str, outcome: Outcome) -> harness.Row:
    entry = ENTRIES[name]
    has = "loop" if entry.has_loop else "choice" if entry.has_choice else ""
    if isinstance(outcome, Result):
        remarks = ("" if outcome.is_right else ", **wrong**") + (", fell back" if outcome.fallbacks else "")
        work, error = amount(outcome.flops, "FLOP"), f"{outcome.error:.2%}{remarks}"
        estimate = f"{outcome.estimate:.0f} µs, {outcome.estimate / outcome.limit:.1f}" if outcome.estimate else ""
        cells = [work, str(outcome.launches), f"{outcome.share:.1%}", error, estimate, outcome.split]
    else:
        message = str(outcome).partition("\n")[0][:100].replace("|", "/")
        cells = ["", "", "", "**raised**", "", f"{type(outcome).__name__}: {message}"]
    columns = (
        "Model",
        "From",
        "Has",
        "Work",
        "Launches",
        "On the device",
        "Error",
        "Estimate",
        "First split",
    )
    return dict(zip(columns, [name, entry.library, has, *cells], strict=True))


def summary_of(outcomes: dict[str, Outcome]) -> list[harness.Row]:
    """A model that raised counts against every figure."""
    results = {name: outcome for name, outcome in outcomes.items() if isinstance(outcome, Result)}
    straight = [name for name in outcomes if not (ENTRIES[name].has_loop or ENTRIES[name].has_choice)]
    whole = [name for name in straight if (r := results.get(name)) and r.launches == 1 and r.share >= 0.99]
    mostly = sum(r.share >= 0.9 for r in results.values())
    too_small = sum(r.share < 0.9 and r.is_cost_models_choice for r in results.values())
    shares = {name: results[name].share if name in results else 0 for name in outcomes}
    worst = min(shares, key=shares.__getitem__)

    def part(count: int, total: int = len(outcomes)) -> str:
        return f"{count} of {total}" + (f" ({count / total:.0%})" if total else "")

    figures = {
        "without a loop or a choice: one launch, with 99% of the FLOPs": part(len(whole), len(straight)),
        "90% of the FLOPs on the device": part(mostly),
        "less, with the cost model's reason for every dot on the host": part(too_small),
        "the least share of FLOPs on the device": f"{shares[worst]:.1%} ({worst})",
        "right": part(sum(r.is_right for r in results.values())),
        "right, with no fallback": part(sum(r.is_right and not r.fallbacks for r in results.values())),
    }
    return [{"Figure": figure, "Value": value} for figure, value in figures.items()]


def main() -> int:
    names = harness.parser_of(__doc__, ENTRIES).parse_args().workloads or ENTRIES
    os.environ.update(DEFAULTS | dict(os.environ) | ENVIRONMENT)
    # Only the estimates get Intel's compiler, or each region would be compiled twice.
    outcomes = dict(outcomes_of(list(names), os.environ.pop("JAX_NPU_COMPILER", None)))
    harness.print_table(f"On `{os.environ['JAX_NPU_DEVICE']}`:", [row_of(*item) for item in outcomes.items()])
    harness.print_table("In all:", summary_of(outcomes))
    return 0 if all(isinstance(outcome, Result) and outcome.is_right for outcome in outcomes.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
