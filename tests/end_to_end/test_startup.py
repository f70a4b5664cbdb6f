import subprocess

import pytest

from jax_npu import _plugin, cli
from support import run_python, warnings_of

USE_THE_NPU = """
    import jax, jax.numpy as jnp
    x = jax.device_put(jnp.ones((8, 8)), jax.devices("npu")[0])
    print(jax.jit(lambda x: x @ x)(x)[0, 0], jax.jit(lambda x: x @ x + 1)(x)[0, 0])
"""


def test_bystanders_pay_nothing():
    result = run_python(
        """
        import sys, jax, jax.numpy as jnp
        jax.jit(lambda x: x @ x)(jnp.ones((8, 8)))
        print(jax.default_backend(), [name for name in sys.modules if "openvino" in name or "jax_npu.compiler" in name])
        print("libopenvino" in open("/proc/self/maps").read())
        """,
        JAX_NPU_DEVICE=None,
    )
    assert (result.stdout, result.stderr) == ("cpu []\nFalse\n", "")


@pytest.mark.parametrize("platforms", ["npu,cpu", "npu"])
def test_jax_platforms_makes_it_the_default(platforms):
    code = "import jax.numpy as jnp; x = jnp.ones((8, 8)); y = x @ x; print(y.device.platform, y[0, 0])"
    assert run_python(code, JAX_PLATFORMS=platforms).stdout == "npu 8.0\n"


def without_hardware(code):
    patches = "hardware.find_npu = lambda: None; opening._open_npu = lambda properties: None"
    return f"\n    from jax_npu.runtime.device import hardware, opening; {patches}{code}"


def test_without_an_npu_there_is_one_warning():
    result = run_python(without_hardware(USE_THE_NPU), JAX_NPU_DEVICE=None)
    assert result.stdout == "8.0 9.0\n"
    (warning,) = warnings_of(result)
    assert "emulator" in warning


def test_asking_for_a_missing_npu_is_an_error_that_spares_the_cpu():
    code = without_hardware("; import jax; print(jax.numpy.ones(2).sum())" + USE_THE_NPU)
    result = run_python(code, JAX_NPU_DEVICE=" NPU ")
    assert result.stdout == "2.0\n"
    assert "JAX_NPU_DEVICE=npu, but this machine has no Intel NPU" in result.stderr


def test_a_misspelt_option_lists_the_valid_values():
    assert (
        "JAX_NPU_BIND='frozn' is not valid: use auto or frozen" in run_python(USE_THE_NPU, JAX_NPU_BIND="frozn").stderr
    )


def test_a_misspelt_name_gets_one_warning():
    development = dict.fromkeys(["JAX_NPU_TEST_GRAPHS", "JAX_NPU_WERROR", "JAX_NPU_SANITIZE", "JAX_NPU_TOOLS"], "1")
    (warning,) = warnings_of(run_python(USE_THE_NPU, JAX_NPU_CACHEDIR="x", **development))
    assert "JAX_NPU_CACHEDIR is not an option" in warning and "closest is JAX_NPU_CACHE_DIR" in warning


def test_a_folder_in_the_home_of_no_user(monkeypatch, capsys):
    monkeypatch.setenv("JAX_NPU_CACHE_DIR", "~cache")
    assert cli.main(["cache"]) == 1
    assert "JAX_NPU_CACHE_DIR='~cache' is not valid" in capsys.readouterr().err


def test_no_telemetry_sender_is_loaded_and_openvino_still_works_for_the_user():
    code = """
    import sys, openvino
    print([name for name in sys.modules if "telemetry" in name], callable(openvino.convert_model))
    """
    assert run_python(USE_THE_NPU + code, OPENVINO_TELEMETRY_OPTOUT=None).stdout.endswith("[] True\n")


def test_the_plugin_exports_only_its_entry_point():
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", "--just-symbols", _plugin.__file__], text=True)
    assert symbols.split() == ["PyInit__plugin"]
