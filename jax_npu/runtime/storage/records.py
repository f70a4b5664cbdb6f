"""Small typed entries of the disk cache, as JSON."""

from typing import TypeVar

import msgspec

from jax_npu.runtime.storage import cache

T = TypeVar("T")


def read(key: str, kind: type[T]) -> T | None:
    """The record, or None if there is none of that type."""
    try:
        return msgspec.json.decode(cache.read(key, cache.RECORD) or b"", type=kind)
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        return None


def write(key: str, record: object) -> None:
    cache.write(key, msgspec.json.encode(record), cache.RECORD)
