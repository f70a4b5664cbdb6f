"""Bisections for the ops at fault, and the budget of compiles that they may spend."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from jax_npu.runtime.device.opening import Device

_MOST_COMPILES = 24

Item = TypeVar("Item")


class OutOfBudget(Exception):
    pass


class Budget:
    """The compiles of a search. Together they may take as long as one compile may."""

    def __init__(self, device: Device) -> None:
        self.compiles_left, self.seconds_left = _MOST_COMPILES, device.options.compile_seconds

    @contextmanager
    def one_compile(self) -> Iterator[float]:
        """Charges for the block, and gives it the seconds that are left. Raises OutOfBudget if nothing is left."""
        if not self.compiles_left or self.seconds_left <= 0:
            raise OutOfBudget
        start = time.monotonic()
        yield self.seconds_left
        self.compiles_left -= 1
        self.seconds_left -= time.monotonic() - start


def fewest_that_fail(fails: Callable[[int], bool], total: int, guess: int = 0) -> int | None:
    """Bisects for the least count, from 1 to `total`, that fails. It tries `guess` first, unless that is 0."""
    passing, failing = 0, total + 1
    while failing - passing > 1:
        count = guess if passing < guess < failing else (passing + failing) // 2
        passing, failing = (passing, count) if fails(count) else (count, failing)
    return failing if failing <= total else None


def needed(items: list[Item], suffices: Callable[[list[Item]], bool], runs: int) -> list[Item]:
    """The items that are needed for `suffices`. It bisects for at most `runs` runs, and drops early items first."""
    kept: list[Item] = []
    undecided = [items] if items else []
    for _ in range(runs):
        if not undecided:
            break
        part = undecided.pop(0)
        if suffices([*kept, *(item for rest in undecided for item in rest)]):
            continue
        if len(part) == 1:
            kept += part
        else:
            undecided[:0] = part[: len(part) // 2], part[len(part) // 2 :]
    return [*kept, *(item for rest in undecided for item in rest)]
