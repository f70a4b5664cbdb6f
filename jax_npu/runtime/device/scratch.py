"""Temporary folders for a compile. They hold the user's weights, so one that a killed process left is removed later."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

_PREFIX, _LOCK = "jax-npu-", "in-use.lock"


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yields a locked temporary folder. Raises OSError if there is no room for it."""
    _remove_abandoned()
    with tempfile.TemporaryDirectory(prefix=_PREFIX, ignore_cleanup_errors=True) as name, FileLock(Path(name, _LOCK)):
        yield Path(name)


def _remove_abandoned() -> None:
    """Removes the folders whose lock is free, which means that their process has ended.

    A folder with no model in it is kept, since its owner may have yet to lock it.
    """
    for lock in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/{_LOCK}"):
        with suppress(OSError):  # The lock is held, or the folder is another user's.
            if any(path != lock for path in lock.parent.iterdir()):
                FileLock(lock, blocking=False).acquire().lock.release()
                shutil.rmtree(lock.parent)
