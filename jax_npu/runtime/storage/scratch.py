"""Temporary folders for a compile. They hold the user's weights, so one that a killed process left is removed later."""

import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from jax_npu.runtime.storage.ownership import is_trusted

_PREFIX, _LOCK = "jax-npu-", "in-use.lock"


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yields a locked temporary folder. Raises OSError if there is no room for it."""
    _remove_abandoned()
    with tempfile.TemporaryDirectory(prefix=_PREFIX, ignore_cleanup_errors=True) as name, FileLock(Path(name, _LOCK)):
        yield Path(name)


def _remove_abandoned() -> None:
    """Removes this user's folders whose lock is free, which means that their process has ended.

    A folder with no model in it is kept, since its owner may have yet to lock it.
    """
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):  # The lock is held or missing, or another process has removed the folder.
            is_ours = stat.S_ISDIR((status := folder.lstat()).st_mode) and is_trusted(folder, status)
            if is_ours and stat.S_ISREG((folder / _LOCK).lstat().st_mode) and len(list(folder.iterdir())) > 1:
                FileLock(folder / _LOCK, blocking=False).acquire().lock.release()
                shutil.rmtree(folder)
