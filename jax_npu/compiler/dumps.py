"""Writes files into JAX_NPU_DUMP_DIR."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

_LONGEST_NAME = 160  # Bytes. Most file systems limit a whole name to 255.


def dump(folder: Path, name: str, files: Mapping[str, bytes | list[str]]) -> None:
    """Writes each file, which is bytes or lines, as NAME_DIGEST and its suffix. The digest is of their contents."""
    contents = {key: x if isinstance(x, bytes) else "\n".join([*x, ""]).encode() for key, x in files.items() if x != []}
    digest = hashlib.sha256(b"".join(contents.values())).hexdigest()[:8]
    stem = f"{name.encode()[-_LONGEST_NAME:].decode(errors='ignore')}_{digest}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for suffix, content in contents.items():
            (folder / f"{stem}{suffix}").write_bytes(content)
    except OSError as error:
        raise RuntimeError(f"cannot write to JAX_NPU_DUMP_DIR: {error}") from error
