"""Remembers, in the cache, the regions on which Intel's compiler failed, so that the next run does not wait again."""

import json
import time

from jax_npu.runtime.device import cache, worker


def remember(key: str, error: worker.CompilerError) -> None:
    if error.lasts:
        seconds, megabytes = worker.limits()
        record = {"reason": str(error), "seconds": seconds, "megabytes": megabytes, "until": time.time() + error.lasts}
        cache.write(cache.key_of("refusal", key), json.dumps(record).encode())


def recall(key: str) -> str | None:
    """The remembered reason for a failure, or None if there is none, it has expired, or a limit has been raised."""
    if (content := cache.read(cache.key_of("refusal", key))) is None:
        return None
    record, (seconds, megabytes) = json.loads(content), worker.limits()
    if seconds > record["seconds"] or megabytes > record["megabytes"] or time.time() > record["until"]:
        return None
    return f"{record['reason']}. This is remembered from an earlier try; `jax-npu cache clear` forgets it."
