"""Groups the host ops of a report into rows, for its text and its page."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jax_npu.compiler.plan.partition import AFTER_THE_DOTS, ALSO_IN_F32, OUTSIDE_REGIONS

Row = tuple[str, int, str, str]


def host_rows(host_ops: Iterable[Mapping[str, Any]]) -> list[Row]:
    """The names, the count, the source and the reason of each group of ops that share the last two.

    The costliest come first, and causes before effects.
    """
    groups: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for op in sorted(host_ops, key=lambda op: (-op["flops"], is_an_effect(op["reason"]))):
        groups[op["source"], op["reason"]][op["op"]] += 1
    return [(_first_few(list(names)), names.total(), *group) for group, names in groups.items()]


def most_telling(rows: Sequence[Row], count: int) -> list[Row]:
    """At most `count` rows, in their order. Each reason gets one before any gets a second, so none is lost."""
    seen, ranks = Counter[str](), {}
    for row in rows:
        ranks[row] = seen[row[3]]
        seen[row[3]] += 1
    chosen = set(sorted(rows, key=ranks.__getitem__)[:count])
    return [row for row in rows if row in chosen]


def is_an_effect(reason: str) -> bool:
    """Whether an op with this reason is on the host only because of where other ops are."""
    return reason in (AFTER_THE_DOTS, ALSO_IN_F32, OUTSIDE_REGIONS)


def _first_few(names: list[str]) -> str:
    return ", ".join(names if len(names) <= 3 else [*names[:2], f"{len(names) - 2} others"])
