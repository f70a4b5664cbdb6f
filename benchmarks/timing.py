"""Interleaved timing, so that a change in the machine's speed meets every contender alike."""

import statistics
import time
from collections.abc import Callable, Mapping

Contender = Callable[[], object]
TURN_SECONDS = 0.2  # A slow contender makes fewer calls in its turn, to leave time for more rounds.


def seconds_of(call: Contender) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def median_seconds(
    contenders: Mapping[str, Contender],
    rounds: int = 60,
    calls: int = 5,
    settle_seconds: float = 0.05,
    budget_seconds: float = 12,
) -> dict[str, float]:
    """The median time of a warm call of each contender. A call must return only when its result is ready.

    The rounds end early when the budget is spent, but not before each contender has been first in one.
    """
    calls_a_turn = {}
    for name, call in contenders.items():
        fastest = min(seconds_of(call) for _ in range(5))  # compiles
        calls_a_turn[name] = max(1, min(calls, int(TURN_SECONDS / fastest)))

    names = list(contenders)
    samples: dict[str, list[float]] = {name: [] for name in names}
    deadline = time.perf_counter() + budget_seconds
    for index in range(rounds):
        if index >= len(names) and time.perf_counter() > deadline:
            break
        first = index % len(names)
        for name in names[first:] + names[:first]:
            call = contenders[name]
            # The last contender's idle threads spin for a while, and would take this one's cores.
            time.sleep(settle_seconds)
            call()  # untimed: wakes its own threads and refills the caches
            samples[name] += [seconds_of(call) for _ in range(calls_a_turn[name])]
    return {name: statistics.median(times) for name, times in samples.items()}


def ratios(seconds: Mapping[str, float], subject: str) -> dict[str, float]:
    """The subject's time over that of each other contender: under 1, the subject is faster."""
    return {name: seconds[subject] / other for name, other in seconds.items() if name != subject}
