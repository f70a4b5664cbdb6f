"""Remembers, in the cache, the models that Intel's compiler failed on or that reset the NPU, to spare later runs."""

import time
from dataclasses import dataclass, replace

from jax_npu.config import Options
from jax_npu.runtime.device import worker
from jax_npu.runtime.storage import cache, records

_DAY = 24 * 3600.0


@dataclass(frozen=True)
class _Refusal:
    reason: str
    limits: tuple[float, float]  # The seconds and megabytes that the compiler had.
    until: float | None  # None if it holds until the compiler changes, which changes the model's key.
    nodes: list[str] | None = None  # The names of the nodes at fault, once a search for them has ended.


def remember(key: str, reason: str, is_certain: bool, options: Options) -> None:
    """A failure that is not certain to repeat, such as a timeout on a machine that may have been busy, lasts a day."""
    records.write(key, _Refusal(reason, worker.limits(options), None if is_certain else time.time() + _DAY))


def remember_long_job(key: str, reason: str, options: Options) -> None:
    """Replaces a blob by a refusal, since its job resets the NPU."""
    cache.forget(key)
    remember(key, reason, False, options)
    remember_nodes_at_fault(key, [])  # The compiler takes every part, so a search would find nothing.


def recall(key: str, options: Options) -> str:
    """The remembered reason for a failure. It is empty if there is none, it has expired, or a limit has been raised."""
    found = records.read(key, _Refusal)
    if not found or (found.until and time.time() > found.until):
        return ""
    if any(now > then for now, then in zip(worker.limits(options), found.limits, strict=True)):
        return ""
    return f"{found.reason}. This is remembered from an earlier try; `jax-npu cache clear` forgets it."


def remember_nodes_at_fault(key: str, names: list[str]) -> None:
    if found := records.read(key, _Refusal):
        records.write(key, replace(found, nodes=names))


def nodes_at_fault(key: str) -> list[str] | None:
    return found.nodes if (found := records.read(key, _Refusal)) else None
