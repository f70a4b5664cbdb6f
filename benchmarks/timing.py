"""Interleaved timing, so that a change in the machine's speed meets every contender alike."""

import statistics
import time
from collections.abc import Callable, Mapping

Contender = Callable[[], object]


def median_seconds(
    contenders: Mapping[str, Contender], rounds: int = 30, calls: int = 5, settle_seconds: float = 0.05
) -> dict[str, float]:
    """The median time of a warm call of each contender. A call must return only when its result is ready."""
    for call in contenders.values():
        for _ in range(calls):  # compiles; weights may be bound only after a few calls
            call()

    names = list(contenders)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for index in range(rounds):
        first = index % len(names)
        for name in names[first:] + names[:first]:
            call = contenders[name]
            # The last contender's idle threads spin for a while, and would take this one's cores.
            time.sleep(settle_seconds)
            call()  # untimed: wakes its own threads and refills the caches
            for _ in range(calls):
                start = time.perf_counter()
                call()
                samples[name].append(time.perf_counter() - start)
    return {name: statistics.median(times) for name, times in samples.items()}


def ratios(seconds: Mapping[str, float], subject: str) -> dict[str, float]:
    """The subject's time over that of each other contender: under 1, the subject is faster."""
    return {name: seconds[subject] / other for name, other in seconds.items() if name != subject}
