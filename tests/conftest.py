import gc
import os
import tempfile
from collections import Counter, defaultdict
from importlib import metadata

import pytest

import stand_in

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
os.environ["KERAS_BACKEND"] = "jax"
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its idle threads spin, on a core that another worker needs.
# The tests compile thousands of small programs for the host, and run each once or twice.
QUICK_COMPILES = ["backend_optimization_level=0", "llvm_disable_expensive_passes=true"]
if metadata.version("jaxlib").startswith("0.10."):  # Later releases drop these flags.
    QUICK_COMPILES += ["cpu_use_fusion_emitters=false", "cpu_parallel_codegen_split_count=1"]
os.environ.setdefault("XLA_FLAGS", " ".join(f"--xla_{flag}" for flag in QUICK_COMPILES))
gc.set_threshold(100_000, 20, 20)  # Tracing makes many objects, and each full collection walks all of JAX's.

# With `--device npu` these still get the emulator, as does a test that is marked `emulator` or sets JAX_NPU_DEVICE.
NEED_THE_EMULATOR = (
    "tests/runtime/device/test_worker.py",  # Its compilers are fakes, whose blobs no NPU loads.
    "tests/runtime/device/test_intel_compiler.py",  # Its compiler sees no device.
    # These need the digits of f32.
    "tests/end_to_end/test_xla_meaning.py::test_small_arguments_keep_their_digits",
    "tests/end_to_end/test_xla_meaning.py::test_the_tail_of_erfc_keeps_its_digits",
    "tests/end_to_end/test_xla_meaning.py::test_nan_from_an_input_or_from_the_region_itself[argmax]",
)


def pytest_addoption(parser):
    parser.addoption("--device", default="emulator", choices=["emulator", "npu"], help="where regions run")
    parser.addoption("--whole-grids", action="store_true", help="run every combination of the tests marked `thinned`")


def pytest_configure(config):
    for name in [name for name in os.environ if name.startswith("JAX_NPU_") and "_TEST_" not in name]:
        del os.environ[name]
    os.environ["JAX_NPU_DEVICE"] = config.getoption("--device")
    os.environ["JAX_NPU_MIN_REGION_FLOPS"] = "0"
    os.environ["JAX_NPU_DEBUG"] = "1"  # Verifies after every pass, and makes a crash of the compiler fail the test.
    # Off, so that tests count their own compiles. One that turns it on still cannot reach the user's.
    os.environ["JAX_NPU_CACHE_MB"] = "0"
    folder = tempfile.TemporaryDirectory(prefix="jax-npu-test-cache-")
    os.environ["JAX_NPU_CACHE_DIR"] = folder.name
    config.add_cleanup(folder.cleanup)
    config.addinivalue_line("markers", "emulator: runs on the plain emulator, whatever --device says")
    config.addinivalue_line("markers", "thinned: runs with each value of each parameter, but not in every combination")
    if config.getoption("--device") == "npu":
        require_an_npu()


def require_an_npu():
    from jax_npu.runtime.device.opening import current_device

    try:
        current_device()
    except RuntimeError as error:
        raise pytest.UsageError(f"--device npu needs a working NPU, so run `jax-npu doctor`: {error}") from None


def pytest_ignore_collect(collection_path, config):
    """The tests of the driver's faults need a driver that can play them."""
    if collection_path.name == "driver" and not (config.getoption("--device") == "npu" and stand_in.is_in_use()):
        return True
    return None


@pytest.hookimpl(trylast=True)  # After `-k`, which may ask for any one combination.
def pytest_collection_modifyitems(config, items):
    grids = defaultdict(list)
    for item in items:
        if item.get_closest_marker("thinned") and not config.getoption("--whole-grids"):
            grids[item.function].append(item)
    left_out = {item for grid in grids.values() for item in set(grid) - thinned(grid)}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def thinned(grid):
    """Cases that have each value of each parameter, about equally often: 5 masks on 2 devices make 5 cases, not 10."""
    values = {item: [(name, id(value)) for name, value in item.callspec.params.items()] for item in grid}
    uses, chosen = Counter(), set()
    while with_new_values := [item for item in grid if not all(uses[value] for value in values[item])]:
        chosen.add(item := min(with_new_values, key=lambda item: sum(uses[value] for value in values[item])))
        uses.update(values[item])
    return chosen


def pytest_collection_finish():
    """Spares later collections of garbage the many objects that the imports have made."""
    gc.collect()
    gc.freeze()


def pytest_report_header(config):
    return f"jax-npu: regions run on the {config.getoption('--device')}"


@pytest.fixture(autouse=True)
def chosen_device(request, monkeypatch):
    if request.node.get_closest_marker("emulator") or request.node.nodeid.startswith(NEED_THE_EMULATOR):
        monkeypatch.setenv("JAX_NPU_DEVICE", "emulator")


@pytest.fixture(autouse=True)
def fresh_programs(monkeypatch):
    """Options are read when a program compiles, and each warning is given once."""
    import jax

    from jax_npu.log import warn_once
    from jax_npu.runtime.background import wait_for_compiles

    # A compile may be slow, and tests count warnings. The test of the progress line sets its own time.
    monkeypatch.setattr("jax_npu.profiler.progress.QUIET_SECONDS", 3600)
    jax.clear_caches()
    warn_once.cache_clear()
    yield
    wait_for_compiles()  # Or the next test would count those of a busy function's upgrades.


@pytest.fixture(autouse=True)
def no_repeated_work(monkeypatch):
    import quick_jax

    quick_jax.reuse_host_executables(monkeypatch)
    quick_jax.reuse_lowering_contexts(monkeypatch)


@pytest.fixture
def npu():
    import jax

    return jax.devices("npu")[0]


@pytest.fixture
def cost_model(monkeypatch):
    """Placement as users get it."""
    monkeypatch.delenv("JAX_NPU_MIN_REGION_FLOPS")


@pytest.fixture
def cache_folder(monkeypatch, tmp_path):
    """Turns the cache on, in a new folder with an awkward name."""
    folder = tmp_path / "mes modèles" / "caché"
    monkeypatch.setenv("JAX_NPU_CACHE_DIR", str(folder))
    monkeypatch.delenv("JAX_NPU_CACHE_MB")
    return folder


@pytest.fixture(scope="session")
def intel_compiler():
    """A Python whose OpenVINO has Intel's NPU compiler."""
    if command := os.environ.get("JAX_NPU_TEST_COMPILER"):
        return command
    reason = "Intel's NPU compiler is not set up: `make test` runs tools/setup_npu_compiler.sh, which says why"
    return pytest.fail(reason) if os.environ.get("CI") == "true" else pytest.skip(reason)


def pytest_terminal_summary(terminalreporter):
    """Prints the shares that the differential test records, such as that of the calls which fell back."""
    calls = defaultdict(list)
    for report in terminalreporter.getreports("passed") + terminalreporter.getreports("failed"):
        for kind, flag in (value for name, value in report.user_properties if name == "share"):
            calls[kind].append(flag)
    for kind, flags in sorted(calls.items()):
        terminalreporter.write_line(f"{sum(flags)} of {len(flags)} {kind} ({sum(flags) / len(flags):.1%})")
