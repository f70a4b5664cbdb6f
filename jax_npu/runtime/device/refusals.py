"""Remembers, in the cache, the regions on which Intel's compiler failed, so that the next run does not wait again."""

import json
import time
from typing import Any

from jax_npu.runtime.device import cache, worker


def remember(key: str, error: worker.CompilerError) -> None:
    if error.lasts:
        seconds, megabytes = worker.limits()
        _write(
            key, {"reason": str(error), "seconds": seconds, "megabytes": megabytes, "until": time.time() + error.lasts}
        )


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
