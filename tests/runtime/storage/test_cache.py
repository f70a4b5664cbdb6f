import ctypes
import errno
import os
import subprocess
import sys
from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest

from jax_npu import cli
from jax_npu.runtime.device import opening
from jax_npu.runtime.storage import cache
from support import assert_close, counting, into_a_dot, normal, on_cpu, on_npu, run_python

pytestmark = pytest.mark.usefixtures("cache_folder")
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
KEYS = [cache.key_of(str(number)) for number in range(4)]


def layer(params, x):
    y = into_a_dot(jnp.tanh(x @ params["w"] + params["b"]))
    return y, y, x @ params["w"]


def run(function=layer, seed=0):
    """Calls it as a new process would, and checks the answer. Returns the counts of compiles and of hits."""
    jax.clear_caches()
    args = {"w": normal(16, 16, seed=seed), "b": normal(16)}, normal(4, 16)
    with counting() as grown:
        actual = jax.jit(function)(*on_npu(args))
    assert_close(actual, on_cpu(function, *args), 2e-2)
    assert grown["device_flops"]
    return grown["device_compiles"], grown["cache_hits"]


def test_a_second_process_compiles_nothing():
    code = """
        import jax, jax_npu, numpy as np
        w, x = np.random.default_rng(0).standard_normal((2, 32, 32), np.float32)
        w = jax_npu.freeze(w)
        y = jax.jit(lambda w, x: jax.nn.softmax(jax.numpy.sort(x @ w) @ w) @ w)(w, x)
        print(jax_npu.stats()["device_compiles"], jax_npu.stats()["cache_hits"], np.asarray(y).tobytes().hex())
    """
    first, second = (run_python(code, PYTHONHASHSEED=seed).stdout.split() for seed in (1, 2))
    assert (first[:2], second) == (["2", "0"], ["0", "2", first[2]])


def test_the_key_covers_weights_graph_and_device(monkeypatch):
    assert [run(), run(), run(seed=1), run(lambda p, x: x @ p["w"] - p["b"])] == [(1, 0), (0, 1), (1, 0), (1, 0)]
    for name in ("emulator-fp16", "emulator-fp16-saturating"):
        monkeypatch.setenv("JAX_NPU_DEVICE", name)
        assert [run(), run()] == [(1, 0), (0, 1)]


def test_the_key_covers_the_versions(monkeypatch):
    run()
    updated = replace(opening.current_device(), facts={"NPU_DRIVER_VERSION": "a new one"})
    monkeypatch.setattr(opening, "current_device", lambda options: updated)
    assert run() == (1, 0)
    monkeypatch.setattr(opening.ov, "get_version", lambda: "2099.1")
    assert run() == (1, 0)
    monkeypatch.setattr(opening.metadata, "version", lambda name: "99")
    assert [run(), run()] == [(1, 0), (0, 1)]


def flipped(content, at):
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


DAMAGE = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[:-100],
    "flipped bit": lambda content: flipped(content, len(content) // 2),
    "another format": lambda content: flipped(content, 8),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_replaced(damage, cache_folder, caplog):
    run()
    (entry,) = cache_folder.glob("*.jaxnpu")
    entry.write_bytes(DAMAGE[damage](entry.read_bytes()))
    assert [run(), run()] == [(1, 0), (0, 1)]
    assert "is damaged, or from another version" in caplog.text


def test_a_blob_that_openvino_rejects_is_replaced(cache_folder, caplog):
    run()
    (entry,) = cache_folder.glob("*.jaxnpu")
    cache.write(entry.stem, bytes(1000))
    assert [run(), run()] == [(1, 0), (0, 1)]
    assert "does not load" in caplog.text


def test_an_entry_serves_only_its_own_key(cache_folder):
    cache.write(KEYS[0], b"blob")
    (entry,) = cache_folder.iterdir()
    entry.rename(entry.with_stem(KEYS[1]))
    assert cache.read(KEYS[1]) is None


def test_a_loaded_model_neither_reads_nor_keeps_the_bytes_that_it_came_from(monkeypatch):
    run()
    blobs, read = [], cache.read
    monkeypatch.setattr(cache, "read", lambda *key: blobs.append(read(*key)) or blobs[-1])
    args = {"w": normal(16, 16), "b": normal(16)}, normal(4, 16)
    jax.clear_caches()
    function, placed = jax.jit(layer), on_npu(args)
    function(*placed)
    blob = max(filter(None, blobs), key=lambda content: content.count(b"<layer "))
    blobs.clear()
    assert sys.getrefcount(blob) == 2
    ctypes.memset(blob, 0, len(blob))
    assert_close(function(*placed), on_cpu(layer, *args))


# The errors are simulated, because the superuser may write anywhere.
@pytest.mark.parametrize(("step", "number"), [("open", errno.EROFS), ("replace", errno.ENOSPC)])
def test_a_read_only_or_full_folder_still_serves_what_it_has(step, number, cache_folder, monkeypatch, caplog):
    run()
    before, original = list(cache_folder.iterdir()), getattr(os, step)

    def fail(path, *args, **kwargs):
        if str(path).startswith(str(cache_folder)) and (step != "open" or args[0] & os.O_CREAT):
            raise OSError(number, os.strerror(number))
        return original(path, *args, **kwargs)

    monkeypatch.setattr(os, step, fail)
    assert [run(), run(seed=1), run(seed=2)] == [(0, 1), (1, 0), (1, 0)]
    (warning,) = caplog.messages
    assert os.strerror(number) in warning and "JAX_NPU_CACHE_DIR" in warning
    assert list(cache_folder.iterdir()) == before


def test_a_file_in_place_of_the_folder(cache_folder, caplog, capsys):
    cache_folder.parent.mkdir()
    cache_folder.write_text("mine")
    assert run() == (1, 0)
    assert "cannot write to the cache" in caplog.text
    assert cli.main(["cache", "clear"]) == 1
    assert cache_folder.name in capsys.readouterr().err


def test_0_turns_it_off(cache_folder, monkeypatch):
    monkeypatch.setenv("JAX_NPU_CACHE_MB", "0")
    assert [run(), run()] == [(1, 0), (1, 0)]
    assert not cache_folder.exists()


@posix_only
def test_it_is_private(cache_folder, caplog):
    cache.write(KEYS[0], b"blob")
    (entry,) = cache_folder.iterdir()
    assert (cache_folder.stat().st_mode & 0o777, entry.stat().st_mode & 0o777) == (0o700, 0o600)
    for mode in 0o620, 0o602:
        entry.chmod(mode)
        assert cache.read(KEYS[0]) is None
    assert "another user" in caplog.text


@posix_only
@pytest.mark.parametrize(("owner", "content"), [(1000, b"blob"), (0, b"blob"), (1001, None)])
def test_an_entry_must_be_the_users_or_roots(owner, content, monkeypatch, caplog):
    cache.write(KEYS[0], b"blob")
    fstat = os.fstat
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    monkeypatch.setattr(os, "fstat", lambda file: os.stat_result((*fstat(file)[:4], owner, *fstat(file)[5:])))
    assert cache.read(KEYS[0]) == content
    assert bool(caplog.messages) == (content is None)


@posix_only
def test_a_link_or_a_pipe_is_no_entry(cache_folder, tmp_path):
    cache.write(KEYS[0], b"blob")
    (entry,) = cache_folder.iterdir()
    entry.symlink_to(entry.rename(tmp_path / "elsewhere"))
    os.mkfifo(entry.with_stem(KEYS[1]))
    assert (cache.read(KEYS[0]), cache.read(KEYS[1]), cache.entries()) == (None, None, [])


def test_a_read_only_folder_loses_records_in_silence(monkeypatch, caplog):
    cache.write(KEYS[0], b"blob")

    def refuse(*args):
        raise OSError(errno.EROFS, "read-only")

    monkeypatch.setattr(os, "utime", refuse)
    monkeypatch.setattr(cache.tempfile, "mkstemp", refuse)
    cache.write(KEYS[0], b"{}", cache.RECORD)
    assert (cache.read(KEYS[0]), cache.read(KEYS[0], cache.RECORD), caplog.messages) == (b"blob", None, [])


def test_each_kind_is_counted_and_forgotten_apart():
    kinds = cache.BLOB, cache.PLAN, cache.RECORD
    for kind in kinds:
        cache.write(KEYS[0], kind.encode(), kind)
    assert len(cache.entries()) == 3
    cache.forget(KEYS[0], cache.PLAN)
    cache.forget(KEYS[1], cache.PLAN)
    assert [cache.read(KEYS[0], kind) for kind in kinds] == [b".jaxnpu", None, b".jaxrecord"]


def test_a_write_that_fits_opens_no_other_entry(monkeypatch):
    cache.write(KEYS[0], b"blob")
    opened, original = [], cache._open
    monkeypatch.setattr(cache, "_open", lambda path: opened.append(path) or original(path))
    cache.write(KEYS[1], b"{}", cache.RECORD)
    assert not opened
    assert len(cache.entries()) == len(opened) == 2


def test_the_least_recently_used_go_first(cache_folder, monkeypatch, caplog):
    monkeypatch.setenv("JAX_NPU_CACHE_MB", "1")
    for age, key in enumerate(KEYS[:3]):
        cache.write(key, bytes(300_000))
        os.utime(cache_folder / f"{key}.jaxnpu", (age, age))
    cache.read(KEYS[0])
    cache.write(KEYS[3], bytes(300_000))
    cache.write(KEYS[1], bytes(2_000_000))
    assert [cache.read(key) is not None for key in KEYS] == [True, False, True, True]
    assert "larger than the whole cache" in caplog.text


def test_what_a_killed_writer_left_is_removed_once_it_is_old(cache_folder):
    cache_folder.mkdir(parents=True)
    old, new = (cache_folder / f"{key}.jaxnpu.abc.tmp" for key in KEYS[:2])
    old.touch(), new.touch(), os.utime(old, (0, 0))
    cache.write(KEYS[2], b"blob")
    assert (old.exists(), new.exists()) == (False, True)


def test_several_processes_fill_it_at_once(cache_folder, monkeypatch):
    monkeypatch.setenv("JAX_NPU_CACHE_MB", "1")
    code = """if True:
        from jax_npu.runtime.storage import cache
        input()
        for number in list(range(6)) * 15:
            key, content = cache.key_of(str(number)), bytes([number]) * 300_000
            assert cache.read(key) in (None, content)
            cache.write(key, content)
    """
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "bufsize": 0}
    processes = [subprocess.Popen([sys.executable, "-c", code], **pipes) for _ in range(3)]
    for process in processes:
        process.stdin.write(b"\n")
    assert [(process.communicate()[1], process.returncode) for process in processes] == [(b"", 0)] * 3
    assert 0 < sum(path.stat().st_size for path in cache_folder.iterdir()) <= 2**20


def test_the_command_shows_it_and_clears_only_our_files(cache_folder, monkeypatch, capsys):
    assert cli.main(["cache", "clear"]) == 0
    (cache_folder / f"{KEYS[0]}.jaxnpu").mkdir(parents=True)
    for name in ("notes.txt", "model.jaxnpu", f"{KEYS[1]}.jaxnpu"):
        (cache_folder / name).write_bytes(b"mine" * 2**19)
    others = set(cache_folder.iterdir())
    monkeypatch.setenv("JAX_NPU_CACHE_MB", "1")
    cache.write(KEYS[2], bytes(2**19))
    capsys.readouterr()

    assert cli.main(["cache"]) == 0
    assert capsys.readouterr().out == f"folder   {cache_folder}\nentries  1\nsize     0.5 MB\nlimit    1 MB\n"
    assert cli.main(["cache", "clear"]) == 0
    assert "removed 1 entry" in capsys.readouterr().out
    assert set(cache_folder.iterdir()) == others


def test_the_command_reports_a_bad_option(monkeypatch, capsys):
    monkeypatch.setenv("JAX_NPU_CACHE_MB", "lots")
    assert cli.main(["cache"]) == 1
    assert "JAX_NPU_CACHE_MB='lots' is not valid" in capsys.readouterr().err
