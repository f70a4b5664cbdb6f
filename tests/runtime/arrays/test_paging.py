"""The original values of compressed weights lie in files, and a check makes no second copy of their integers."""

import gc
import os
import shutil
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_npu
from jax_npu import _plugin
from jax_npu.compiler.checks import reference_module
from jax_npu.compiler.hlo.read import read_program
from jax_npu.jax_bridge.host import HostExecutable, as_received
from jax_npu.runtime.arrays import arranging
from jax_npu.runtime.arrays.handles import handle_of
from support import assert_close, counting, normal, on_cpu

W, X = normal(1024, 1024, scale=0.03), normal(4, 1024)


def mapping_of(array):
    """The path of the file that holds the array, which is empty for plain memory, and its resident kB."""
    address, lines = array.unsafe_buffer_pointer(), iter(Path("/proc/self/smaps").read_text().splitlines())
    for line in lines:
        if line.startswith(f"{address:x}-"):
            resident = next(each for each in lines if each.startswith("Rss:"))
            return " ".join(line.split()[5:]), int(resident.split()[1])
    return "", 0


@pytest.fixture
def disk(cache_folder, tmp_path):
    if sys.platform != "linux":
        pytest.skip("only Linux keeps arrays in files")
    devices = (line.split() for line in Path("/proc/self/mountinfo").read_text().splitlines())
    number = f"{os.major(tmp_path.stat().st_dev)}:{os.minor(tmp_path.stat().st_dev)}"
    if any(words[2] == number and "tmpfs" in words for words in devices) or shutil.disk_usage(tmp_path).free < 9 << 30:
        pytest.skip("the temporary folder is in memory, or nearly full")
    return cache_folder


@pytest.fixture
def resident(monkeypatch):
    monkeypatch.setattr("jax_npu.runtime.execution.binding.LARGE_MODEL_BYTES", 0)


@pytest.mark.usefixtures("resident")
def test_a_compressed_weight_leaves_memory_and_keeps_its_values(disk):
    w, function = jax_npu.freeze(W, "int8"), jax.jit(lambda w, x: jax.nn.relu(x @ w))
    path, kilobytes = mapping_of(w)
    assert (path.startswith(str(disk)), kilobytes, list(disk.iterdir())) == (True, 0, [])
    with counting() as grown:
        compressed = function(w, X)
    assert (grown["region_calls"], grown["host_checks"], grown["host_fallbacks"], mapping_of(w)[1]) == (1, 1, 0, 0)
    assert_close(compressed, np.maximum(X @ W, 0), 0.03)

    x = X.copy()
    x[0, 0] = np.nan
    with counting() as grown, np.errstate(invalid="ignore"):
        assert_close(function(w, x)[1:], np.maximum(X @ W, 0)[1:], 1e-5)
    assert grown["host_fallbacks"] == 1
    np.testing.assert_array_equal(w[np.array([3, 1000])], W[[3, 1000]])
    np.testing.assert_array_equal(w, W)

    del w
    gc.collect()
    _plugin.release_queued_objects()
    assert path not in Path("/proc/self/maps").read_text()


@pytest.mark.usefixtures("disk")
def test_a_weight_in_a_file_can_be_donated_and_frozen_again():
    first = jax_npu.freeze(W, "int8")
    second = jax_npu.freeze(first, "int4")
    assert [handle_of(w).is_in_file for w in (first, second)] == [True, True]
    np.testing.assert_array_equal(jax.jit(lambda w: w + 1, donate_argnums=0)(first), W + 1)
    assert first.is_deleted()
    np.testing.assert_array_equal(second, W)


def test_a_weight_stays_in_memory_if_there_is_no_disk_for_it(cache_folder, monkeypatch):
    cache_folder.parent.touch()  # A file is where the cache's folder should go.
    weights = [jax_npu.freeze(W, "int8")]
    with tempfile.TemporaryDirectory(dir="/dev/shm" if sys.platform == "linux" else None) as in_memory:
        monkeypatch.setenv("JAX_NPU_CACHE_DIR", in_memory)
        weights.append(jax_npu.freeze(W, "int8"))
    for w in weights:
        assert not handle_of(w).is_in_file
        np.testing.assert_array_equal(w, W)


@pytest.mark.usefixtures("resident")
@pytest.mark.parametrize("compress", ["int8", "int4"])
def test_a_check_reads_the_integers_that_the_device_holds(compress, monkeypatch):
    made, compressed = [], arranging.compressed

    def spy(*args):
        made.append(result := compressed(*args))
        return result

    monkeypatch.setattr(arranging, "compressed", spy)
    with counting() as grown:
        jax.jit(lambda w, x: x @ w)(jax_npu.freeze(W, compress), X).block_until_ready()
    assert (grown["region_calls"], grown["host_checks"], grown["host_fallbacks"]) == (1, 1, 0)
    assert [x.size for x in made].count(W.size) == 1


@pytest.mark.parametrize(
    ("dot", "shape"),
    [
        (lambda w, x: x @ w.T, (4100, 64)),
        (lambda w, x: w @ x.T, (4100, 64)),
        (lambda w, x: jnp.einsum("bi,bjik->bjk", x, w.transpose(1, 3, 0, 2)), (64, 2, 1030, 2)),
    ],
)
def test_the_reference_widens_a_large_weight_in_blocks(dot, shape, monkeypatch):
    monkeypatch.setattr(reference_module, "_BLOCK", 1 << 16)
    w, x = normal(*shape).astype(jnp.bfloat16), normal(2, 64).astype(jnp.bfloat16)
    program = read_program(as_received(jax.jit(dot).lower(w, x).compiler_ir()))
    arguments, results = program.main.arguments, program.main.results
    host = HostExecutable(reference_module.reference_module(program, arguments, results, set()), arguments, results)
    assert host.memory_use()["temp"] < 4 * w.size * 0.6
    assert_close(host([w, x])[0], on_cpu(dot, w, x), 5e-3)
