"""Remembers, in the cache, the regions that Intel's compiler failed on or that reset the NPU, to spare later runs."""

import json
import time
from typing import Any

from jax_npu.runtime.device import cache, worker

_DAY = 24 * 3600.0


def remember(key: str, error: worker.CompilerError) -> None:
    if error.lasts:
        seconds, megabytes = worker.limits()
        _write(
            key, {"reason": str(error), "seconds": seconds, "megabytes": megabytes, "until": time.time() + error.lasts}
        )


def remember_long_job(key: str, reason: str) -> None:
    """Replaces a blob by a refusal, since its job resets the NPU. It lasts a day, as the NPU may have been busy."""
    if key:
        cache.write(key, b"")
        remember(key, worker.CompilerError(reason, _DAY))
        remember_nodes_at_fault(key, [])  # The compiler takes every part, so a search would find nothing.


def recall(key: str) -> str | None:
    """The remembered reason for a failure, or None if there is none, it has expired, or a limit has been raised."""
    if not (record := _read(key)):
        return None
    seconds, megabytes = worker.limits()
    if seconds > record["seconds"] or megabytes > record["megabytes"] or time.time() > record["until"]:
        return None
    return f"{record['reason']}. This is remembered from an earlier try; `jax-npu cache clear` forgets it."


def remember_nodes_at_fault(key: str, names: list[str]) -> None:
    """Adds the names of the nodes at fault to a remembered failure, so that they are forgotten along with it."""
    if record := _read(key):
        _write(key, record | {"nodes": names})


def nodes_at_fault(key: str) -> list[str] | None:
    """The names of the nodes at fault, or None if no search for them has ended."""
    return _read(key).get("nodes")


def _read(key: str) -> dict[str, Any]:
    return json.loads(content) if key and (content := cache.read(cache.key_of("refusal", key))) else {}


def _write(key: str, record: dict[str, Any]) -> None:
    cache.write(cache.key_of("refusal", key), json.dumps(record).encode())
