"""Finding and setting up the NPU, and what the driver holds for us."""

import gc
import json
import os
import re
import shlex
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_npu
import stand_in
from jax_npu import _plugin, cli
from jax_npu.checkup import measurements
from jax_npu.runtime.device import worker
from jax_npu.target import TILES
from programs import batch, region, weights
from support import assert_a_cache_hit_is_exact, assert_close, counting, normal, on_cpu, on_npu, run_python, warnings_of

EVERY_KIND_OF_PORT = """
    import jax, jax.numpy as jnp, numpy as np, stand_in

    def f(w, x, keep, rows, half):
        return jnp.where(keep, x @ w, half)[rows] @ w, (x @ w).astype(jnp.bfloat16)

    x = np.ones((2, 2, 2, 2, 2, 16), np.float32)
    args = np.eye(16, dtype=np.float32), x, x > 0, np.array([1, 0, 1]), x.astype(np.float16)
    npu = jax.devices("npu")[0]
    results = jax.jit(f)(*jax.device_put(args, npu))
    print(npu.device_kind, [float(y.sum()) for y in results], stand_in.count("launches"), stand_in.count("contexts"))
"""
IMPORT_PATH = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])


@pytest.mark.parametrize(
    ("platform", "extensions"), [("3720", 0), ("3720", 1), ("4000", 0), ("5010", 0), ("5020", 1), ("6010", 1)]
)
def test_each_platform_with_one_context(platform, extensions):
    """OpenVINO names the platform by the stand-in's PCI id."""
    code = f"""{EVERY_KIND_OF_PORT}
    from jax_npu.runtime.device.opening import current_device
    print(current_device().target.platform, current_device().target.tiles)
    """
    result = run_python(code, STAND_IN_PLATFORM=platform, STAND_IN_EXTENSIONS=extensions, PYTHONPATH=IMPORT_PATH)
    expected = f"Intel NPU [768.0, 512.0] 1 1\n{platform} {TILES[platform].most}\n"
    assert (result.stdout, warnings_of(result)) == (expected, [])


@pytest.mark.parametrize(("platform", "warnings"), [("4000", 0), ("3720", 1)])
def test_nf4_where_the_platform_has_it_and_else_int4(platform, warnings):
    code = """
    import jax, jax_npu, numpy as np, stand_in
    w, x = np.random.default_rng(0).standard_normal((2, 256, 256), np.float32)
    frozen, layer = jax_npu.freeze(w, "nf4"), jax.jit(lambda w, x: x @ w)
    for rows in x[:16], x[:1]:  # The weights are a constant, and then resident.
        print(0.05 < np.std(np.asarray(layer(frozen, rows)) - rows @ w) / np.std(rows @ w) < 0.15)
    print(stand_in.count("launches"), jax_npu.explain(layer, frozen, x).to_dict()["regions"][0]["weight_format"])
    """
    result = run_python(code, STAND_IN_PLATFORM=platform, PYTHONPATH=IMPORT_PATH)
    assert result.stdout == f"True\nTrue\n2 {'int4' if warnings else 'nf4'}\n", result.stderr
    assert ["cannot have nf4" in line for line in warnings_of(result)] == [True] * warnings


def test_auto_finds_an_npu_that_the_pci_bus_does_not_show_and_only_when_it_is_used():
    bystander = """
    import jax, stand_in
    jax.jit(lambda x: x @ x)(jax.numpy.ones((8, 8))), jax.devices("npu")
    assert stand_in.count("contexts") == 0
    """
    result = run_python(bystander + EVERY_KIND_OF_PORT, JAX_NPU_DEVICE=None, PYTHONPATH=IMPORT_PATH)
    assert result.stdout.endswith("[768.0, 512.0] 1 1\n") and not warnings_of(result)


def test_the_selftest(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(measurements, "PERCEPTRONS", {"tiny layers": (4, 32, 2)})
    compiled, compile_blob = set(), worker.compile_blob

    def note(xml, blob, properties, *rest):
        compiled.update(f"{name}={value}" for name, value in properties.items())
        return compile_blob(xml, blob, properties, *rest)

    monkeypatch.setattr(worker, "compile_blob", note)
    before = stand_in.count("launches")
    assert cli.main(["selftest", "reverse", "--report", str(tmp_path / "report.txt")]) == 0
    printed = capsys.readouterr().out
    assert "will run on the NPU" in printed and printed.count("the cost model assumes") == 3
    assert "wake from suspend takes" in printed and stand_in.count("launches") > before
    times = re.findall(r"\d+ us with (\w+=\w+)", printed.split("tiny layers take")[1])
    assert times == ["NPU_TILES=2", "NPU_TILES=4", "NPU_TILES=6", "NPU_TURBO=YES"] and compiled >= set(times)


def test_properties_reach_the_driver_and_the_caches_key(cache_folder, monkeypatch):
    params, before = on_npu(weights()), stand_in.count("queues with options")
    for properties, compiles in (("", 1), ("npu_turbo = yes,", 1), ("NPU_TILES=2", 1), ('"NPU_TURBO=YES"', 0)):
        monkeypatch.setenv("JAX_NPU_PROPERTIES", properties)
        jax.clear_caches()
        with counting() as grown:
            jax.jit(region)(params, batch())
        assert (grown["device_compiles"], grown["region_calls"]) == (compiles, 1)
    assert stand_in.count("queues with options") > before


def test_a_large_region_gets_the_tiles_that_the_chip_has(tmp_path):
    code = """
    import jax, numpy as np, stand_in
    jax.jit(lambda x: x @ x)(jax.device_put(np.eye(512, dtype=np.float32), jax.devices("npu")[0])).block_until_ready()
    assert stand_in.count("launches") == 1
    """
    assert run_python(code, STAND_IN_TILES=5, PYTHONPATH=IMPORT_PATH, JAX_NPU_DUMP_DIR=tmp_path).returncode == 0
    (settings,) = tmp_path.glob("*.json")
    assert json.loads(settings.read_text())["properties"]["NPU_TILES"] == "5"


@pytest.mark.parametrize(
    ("properties", "says"),
    [
        ("NPU_TURBOO=YES", "NPU_TURBOO.*lists.*NPU_TURBO"),
        ("NPU_TURBO=maybe", "not a valid BOOL"),
        ("NPU_MAX_TILES=4", "NPU_MAX_TILES=4, which the NPU does not take"),
        ("NPU_TURBO", "NAME=VALUE"),
    ],
)
def test_a_bad_property_is_named(properties, says, monkeypatch):
    monkeypatch.setenv("JAX_NPU_PROPERTIES", properties)
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"JAX_NPU_PROPERTIES.*{says}"):
        jax.jit(region)(on_npu(weights()), batch())


def test_the_worker_loads_nothing_and_another_one_is_told_the_platform(monkeypatch, tmp_path):
    (script := tmp_path / "worker.py").write_text(
        "import runpy, sys\nimport stand_in\nassert 'NPU_PLATFORM=4000' in sys.argv\n"
        "runpy.run_path(sys.argv[1])['do'](*sys.argv[2:])\n"
        f"open({str(tmp_path / 'loads')!r}, 'w').write(str(stand_in.count('loads')))"
    )
    monkeypatch.setenv("PYTHONPATH", IMPORT_PATH)
    monkeypatch.setenv("JAX_NPU_COMPILER", shlex.join([sys.executable, str(script)]))
    with counting() as grown:
        jax.jit(region)(on_npu(weights()), batch())
    assert (grown["region_calls"], (tmp_path / "loads").read_text()) == (1, "0")


def test_a_loaded_blob_takes_no_memory_of_ours_and_a_cache_hit_is_exact(cache_folder):
    assert_a_cache_hit_is_exact(region, on_npu(weights(width=1024)), batch(width=1024))
    params = on_npu(weights(width=1024))
    jax.jit(region)(params, batch(width=1024))
    mappings = Path("/proc/self/smaps").read_text().split(".loaded (deleted)\n")[1:]
    assert mappings and {mapping.split("Rss:")[1].split()[0] for mapping in mappings} == {"0"}


def held():
    for _ in range(3):
        _plugin.release_queued_objects()
        gc.collect()
    return {name: stand_in.count(name) for name in ("allocations", "bytes", "graphs", "queues")}


def test_more_regions_than_queues_share_one_and_leave_nothing_behind(cache_folder, monkeypatch):
    """Equal weights make equal blobs, so the compiler runs once."""
    monkeypatch.setenv("JAX_NPU_VERIFY", "off")
    before, w, x = held(), normal(16, 16), on_npu(normal(4, 16))
    functions = [(jax.jit(lambda w, x: jnp.tanh(x @ w)), jax_npu.freeze(w)) for _ in range(130)]
    with counting() as grown:
        results = [function(frozen, x) for function, frozen in functions * 4]
    assert (grown["region_calls"], grown["host_fallbacks"]) == (520, 0)
    assert (stand_in.count("graphs") - before["graphs"], stand_in.count("queues")) == (130, 1)
    assert_close(results[-1], on_cpu(lambda w, x: jnp.tanh(x @ w), w, np.asarray(x)))
    del functions
    assert held() == before


def test_the_stand_in_is_strict(monkeypatch):
    from jax_npu.compiler.emit.openvino_import import opset, ov

    def compile_relu(shape, dtype=np.float32):
        x = opset.parameter(shape, dtype)
        model = ov.Model([opset.relu(x)], [x])
        for number, port in enumerate([*model.inputs, *model.outputs]):
            port.get_tensor().set_names({f"port_{number}"})
        return ov.Core().compile_model(model, "NPU", {"NPU_SHARED_COMMON_QUEUE": "NO"})

    for port in (([2] * 6,), ([4], np.float64)):
        with pytest.raises(RuntimeError, match="a port"):
            compile_relu(*port)
    monkeypatch.setenv("STAND_IN_QUEUES", str(held()["queues"] + 2))
    with pytest.raises(RuntimeError, match="zeCommandQueueCreate"):
        [(model := compile_relu([4]), model(np.ones(4, np.float32))) for _ in range(3)]


@pytest.mark.parametrize(("platform", "extensions", "imports"), [("4000", 1, 1), ("4000", 0, 0), ("3720", 1, 0)])
def test_the_stand_in_imports_whole_pages_where_the_driver_does(platform, extensions, imports):
    code = """
        import mmap, numpy as np, stand_in
        from jax_npu.compiler.emit.openvino_import import opset, ov

        x = opset.parameter([1024], np.float32)
        model = ov.Model([opset.relu(x)], [x])
        model.input().get_tensor().set_names({"x"}), model.output().get_tensor().set_names({"y"})
        request = ov.Core().compile_model(model, "NPU").create_infer_request()
        page = np.frombuffer(mmap.mmap(-1, 4096), np.float32)
        request.set_input_tensor(ov.Tensor(page, shared_memory=True))
        request.infer()
        print(stand_in.count("imports"), stand_in.count("launches"))
    """
    result = run_python(code, STAND_IN_PLATFORM=platform, STAND_IN_EXTENSIONS=extensions, PYTHONPATH=IMPORT_PATH)
    assert result.stdout == f"{imports} 1\n", result.stderr


# If the driver cannot update a command list, OpenVINO gives each request a copy of its own.
@pytest.mark.parametrize(("extensions", "copies"), [(1, 1), (0, 4)])
def test_functions_read_one_host_tensor_in_place_which_goes_with_its_array(extensions, copies):
    code = """
        import jax, numpy as np, stand_in

        w, size = jax.device_put(np.ones((1024, 1024), np.float32), jax.devices("npu")[0]), 2 * 1024 * 1024
        function = jax.jit(lambda w, x: x @ w)
        sums = [float(function(w, np.ones((rows, 1024), np.float32))[0, 0]) for rows in (1, 2, 3, 1)]
        held = stand_in.count("bytes")
        del w
        print(sums, held // size, stand_in.count("bytes") // size, stand_in.count("imports"))
    """
    result = run_python(code, STAND_IN_PLATFORM=3720, STAND_IN_EXTENSIONS=extensions, PYTHONPATH=IMPORT_PATH)
    assert result.stdout == f"{[1024.0] * 4} {copies} 0 0\n", result.stderr
