"""The disk cache: one checksummed file for each key. A fault in it costs a compile, never a result."""

import hashlib
import os
import re
import stat
import struct
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from jax_npu import config
from jax_npu.log import logger, warn_once
from jax_npu.runtime.storage.ownership import is_trusted

# The suffixes of the kinds of entry: a compiled region, a function's bundle, XLA's code for its host program, and a
# small record in JSON.
BLOB, PLAN, HOST_CODE, RECORD = ".jaxnpu", ".jaxplan", ".jaxhost", ".jaxrecord"
_MAGIC = b"jax-npu\0"
_FORMAT = 1
_HEADER = struct.Struct("<8sI32s")  # Magic, format, and the SHA-256 of key and content.
_NAME = re.compile(r"[0-9a-f]{64}\.(jaxnpu|jaxplan|jaxhost|jaxrecord)(\.\w+\.tmp)?")
_ABANDONED_SECONDS = 3600


class Entry(NamedTuple):
    last_used: float
    size: int
    path: Path


def folder() -> Path:
    if chosen := config.CACHE_DIR.get():
        return chosen
    variable, usual = ("LOCALAPPDATA", "~/AppData/Local") if sys.platform == "win32" else ("XDG_CACHE_HOME", "~/.cache")
    return Path(os.environ.get(variable) or os.path.expanduser(usual), "jax-npu")


def capacity() -> int:
    """The cache's limit in bytes. 0 means that the cache is off."""
    return int(min(config.CACHE_MB.get() * 2**20, sys.maxsize))


def key_of(*parts: str | Path | bytes | memoryview) -> str:
    """A hash of the parts. A path stands for the content of its file."""
    key = hashlib.sha256()
    for part in parts:
        if isinstance(part, Path):
            with part.open("rb") as file:
                key.update(hashlib.file_digest(file, "sha256").digest())
        else:
            key.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return key.hexdigest()


def read(key: str, kind: str = BLOB) -> bytes | None:
    path = folder() / f"{key}{kind}"
    try:
        with _open(path) as file:
            # A blob is code, and its checksum does not prove its author. An installer's entries are an administrator's.
            status = os.fstat(file.fileno())
            is_safe = stat.S_ISREG(status.st_mode) and is_trusted(path, status, or_administrators=True)
            header, content = (file.read(_HEADER.size), file.read()) if is_safe else (b"", b"")
    except OSError:
        return None
    if not is_safe:
        fault = "may have been written by another user"
    elif header != _header(key, content):
        fault = "is damaged, or from another version"
    else:
        with suppress(OSError):
            os.utime(path)
        return content
    warn_once(f"the cache entry {path} {fault}, so it is made again")
    return None


def write(key: str, content: bytes, kind: str = BLOB) -> None:
    """Warns if it fails, but not for a record: losing one costs no compile, and a read-only cache loses them all."""
    warn = logger.debug if kind == RECORD else warn_once
    if _HEADER.size + len(content) > capacity():
        warn("a compiled region is larger than the whole cache, so it is not kept: raise JAX_NPU_CACHE_MB")
        return
    path = folder() / f"{key}{kind}"
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        descriptor, unfinished = tempfile.mkstemp(".tmp", f"{path.name}.", path.parent)
        try:
            with open(descriptor, "wb") as file:
                file.write(_header(key, content))
                file.write(content)
            os.replace(unfinished, path)
        finally:
            Path(unfinished).unlink(missing_ok=True)
        _trim()
    except OSError as error:
        warn(
            f"cannot write to the cache in {folder()} ({error.strerror}), so the next run will compile again. "
            "JAX_NPU_CACHE_DIR moves the cache, and JAX_NPU_CACHE_MB=0 turns it off."
        )


def forget(key: str, kind: str = BLOB) -> None:
    with suppress(OSError):  # There is no such entry, or the folder is read-only.
        (folder() / f"{key}{kind}").unlink()


def entries() -> list[Entry]:
    """The files that are ours by both name and content, least recently used first. The folder may hold others."""
    return list(filter(_starts_as_ours, _named_as_ours()))


def _named_as_ours() -> list[Entry]:
    found = []
    with suppress(FileNotFoundError):
        for path in folder().iterdir():
            with suppress(OSError):
                if _NAME.fullmatch(path.name) and stat.S_ISREG((status := path.lstat()).st_mode):
                    found.append(Entry(status.st_mtime, status.st_size, path))
    return sorted(found)


def _starts_as_ours(entry: Entry) -> bool:
    with suppress(OSError), _open(entry.path) as file:
        return _MAGIC.startswith(file.read(len(_MAGIC)) or b"")
    return False


def _open(path: Path) -> BinaryIO:
    """Follows no link and waits for no pipe, either of which another user could put in a shared folder."""
    wary = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)
    return open(path, "rb", buffering=0, opener=lambda name, flags: os.open(name, flags | wary))


def _trim() -> None:
    # A recent unfinished file belongs to a process that is still writing it.
    long_ago = time.time() - _ABANDONED_SECONDS
    settled = [entry for entry in _named_as_ours() if entry.path.suffix != ".tmp" or entry.last_used < long_ago]
    if sum(entry.size for entry in settled) <= capacity():  # Then only abandoned files need opening.
        settled = [entry for entry in settled if entry.path.suffix == ".tmp"]
    settled = list(filter(_starts_as_ours, settled))
    excess = sum(entry.size for entry in settled) - capacity()
    for entry in settled:
        if excess > 0 or entry.path.suffix == ".tmp":
            with suppress(PermissionError):  # It is an administrator's, or on Windows another process has it open.
                entry.path.unlink(missing_ok=True)
                excess -= entry.size


def _header(key: str, content: bytes) -> bytes:
    checksum = hashlib.sha256(key.encode())
    checksum.update(content)
    return _HEADER.pack(_MAGIC, _FORMAT, checksum.digest())
