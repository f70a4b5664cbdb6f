"""Options as people type them, and folders that fail."""

import tempfile

import jax
import pytest

from jax_npu import config
from jax_npu.runtime.storage.scratch import scratch_folder
from programs import batch, region, weights
from support import assert_close, check, counting, on_cpu, on_npu, run_python


@pytest.mark.parametrize(
    ("option", "text", "value"),
    [
        (config.VERIFY, "0", "off"),
        (config.VERIFY, "'True'", "on"),
        (config.CACHE_MB, '"12"', 12),
        (config.CACHE_DIR, '""', None),
        (config.COMPILER, '"a b" "c"', ("a b", "c")),
        (config.PROPERTIES, "NPU_COMPILATION_MODE_PARAMS=a=1 b=2", {"NPU_COMPILATION_MODE_PARAMS": "a=1 b=2"}),
    ],
)
def test_what_people_type(option, text, value, monkeypatch):
    monkeypatch.setenv(option.variable, text)
    assert option.get() == value


@pytest.mark.parametrize("quote", ['"', "'"])
def test_quoted_folders_a_huge_cache_and_a_long_name(quote, monkeypatch, tmp_path):
    def function(params, x):
        return region(params, x)

    function.__name__ = "é" * 300
    monkeypatch.setenv("JAX_NPU_CACHE_MB", "1e308")
    for name in ("CACHE", "DUMP"):
        monkeypatch.setenv(f"JAX_NPU_{name}_DIR", f"{quote}{tmp_path / name} folder{quote}")
    check(function, weights(), batch())
    assert {path.parent.name for path in tmp_path.glob("*/*")} == {"CACHE folder", "DUMP folder"}


def test_a_temporary_folder_that_is_gone_and_comes_back(monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    function, params = jax.jit(region), on_npu(weights())
    assert_close(function(params, batch()), on_cpu(region, weights(), batch()))
    (warning,) = caplog.messages
    assert "gone: No such file or directory" in warning
    (tmp_path / "gone").mkdir()
    with counting() as grown:
        function(params, batch())
    assert grown["region_calls"] == 1


def test_what_a_killed_compile_left_is_removed_and_a_running_one_is_spared(monkeypatch, tmp_path):
    code = """
        import os
        from jax_npu.runtime.storage.scratch import scratch_folder
        with scratch_folder() as folder:
            (folder / "emulated.bin").write_text("weights")
            os._exit(1)
    """
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with scratch_folder() as running:
        (running / "region.bin").write_text("weights")
        run_python(code, TMPDIR=tmp_path)
        assert len(list(tmp_path.glob("*/*.bin"))) == 2
        check(region, weights(), batch())
        assert list(tmp_path.iterdir()) == [running]


@pytest.mark.parametrize("interrupted", ["builder.Builder.build", "checker.Checker._accepts"])
def test_a_traceback_can_be_inspected_after_ctrl_c(interrupted):
    code = f"""
        import gc, sys, traceback, jax, numpy as np
        from jax_npu.runtime.building import builder
        from jax_npu.runtime.guard import checker

        def interrupt(*args):
            frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
            kept.extend(frame.f_locals for frame in frames if "jax_npu" in frame.f_code.co_filename)
            raise KeyboardInterrupt

        kept, {interrupted} = [], interrupt
        try:
            jax.jit(lambda x: jax.numpy.sort(x @ x))(jax.device_put(np.ones((1024, 1024), "f"), jax.devices("npu")[0]))
            for _ in range(9999):
                pass
        except KeyboardInterrupt:
            jax.clear_caches(), gc.collect()
            values = [value for frame in kept for value in frame.values()]
            shown = [repr(getattr(x, "arguments", x)) for x in values]
            print(bool(shown))
    """
    result = run_python(code, JAX_NPU_VERIFY="on")
    assert (result.returncode, result.stdout) == (0, "True\n"), result.stderr
