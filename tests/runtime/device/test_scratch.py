import os
import tempfile

import pytest

from jax_npu.runtime.storage import scratch

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")


@pytest.mark.parametrize("flaw", [None, "another user's", "shared", "a link", "its lock is a link"])
def test_only_the_users_own_abandoned_folder_is_opened(flaw, monkeypatch, tmp_path):
    folder = tmp_path / "jax-npu-left"
    folder.mkdir(0o700)
    (folder / "region.bin").touch()
    (lock := folder / "in-use.lock").touch()
    match flaw:
        case "another user's":
            monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
        case "shared":
            folder.chmod(0o777)
        case "a link":
            folder.symlink_to(folder.rename(tmp_path / "elsewhere"))
        case "its lock is a link":
            lock.symlink_to(lock.rename(tmp_path / "elsewhere"))
    locked, file_lock = [], scratch.FileLock
    monkeypatch.setattr(scratch, "FileLock", lambda path, **options: locked.append(path) or file_lock(path, **options))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with scratch.scratch_folder():
        pass
    assert (lock in locked, (folder / "region.bin").exists()) == (flaw is None, flaw is not None)
