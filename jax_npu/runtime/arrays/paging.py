"""Keeps the original values of compressed weights on disk. The host reads them only to check, fall back or look up."""

import os
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from jax_npu import _plugin
from jax_npu.runtime.storage import cache

_LEAST_BYTES = 1 << 22  # Each file costs a wait for the disk.
_SECONDS_BETWEEN_RELEASES = 0.02


def move_to_disk(handle: _plugin.Array) -> None:
    """Moves an array that nothing reads yet to a file, unless it is small, or the disk is full or is a RAM disk."""
    if handle.bytes().size < _LEAST_BYTES:
        return
    with suppress(OSError):
        folder = cache.folder() if cache.capacity() else Path(tempfile.gettempdir())
        folder.mkdir(0o700, parents=True, exist_ok=True)
        handle.move_to_file(os.fsencode(folder))


@contextmanager
def releasing_pages(handles: Iterable[_plugin.Array]) -> Iterator[None]:
    """Keeps freeing the arrays' mapped pages meanwhile. Otherwise a pass over a model would bring it all into RAM."""
    in_files, is_done = [handle for handle in handles if handle.is_in_file], threading.Event()

    def release() -> None:
        for handle in in_files:
            handle.release_pages()

    def keep_releasing() -> None:  # XLA reads the weights in one call, with no signal after each of them.
        while not is_done.wait(_SECONDS_BETWEEN_RELEASES):
            release()

    if not in_files:
        yield
        return
    thread = threading.Thread(target=keep_releasing, name="jax-npu pages", daemon=True)
    with suppress(RuntimeError):  # No thread starts while the interpreter exits, and the call must still be answered.
        thread.start()
    try:
        yield
    finally:
        is_done.set()
        if thread.is_alive():
            thread.join()
        release()
