"""Intel's compiler is played by a function here, which spares each compile the start of a process."""

import functools
import math
import re
import time

import jax
import jax.numpy as jnp
import pytest

import jax_npu
from jax_npu.runtime.building import culprits
from jax_npu.runtime.device import worker
from jax_npu.runtime.guard import search
from support import assert_close, counting, normal, on_cpu, on_npu

pytestmark = pytest.mark.emulator
ARGUMENTS = [normal(16, 16, seed=seed, scale=0.25) for seed in range(4)], normal(4, 16)


def network(weights, x):
    x = jax.nn.sigmoid(x @ weights[0])
    for w in weights[1:3]:
        x = jnp.tanh(x @ w)
    return jax.nn.standardize(x, variance=x.var(-1, keepdims=True)) @ weights[3]


@pytest.fixture
def compiler(cache_folder, monkeypatch):
    """Installs a function from a model's node names to an error, or None. Returns the deadline of each compile."""

    def install(error_of):
        deadlines = []

        def compile_blob(xml, blob, properties, through_driver=False, seconds=math.inf, options=None):
            deadlines.append(seconds)
            if error := error_of(re.findall(r'<layer id="\d+" name="(\w+)"', xml.read_text())):
                raise error

        monkeypatch.setenv("JAX_NPU_COMPILER", "python")
        monkeypatch.setattr(worker, "compile_blob", compile_blob)
        return deadlines

    return install


def refusing(kind, message="no", most=0):
    def error_of(names):
        found = [name for name in names if name.startswith(kind)]
        return worker.CompilerError(message.format(found[0]), worker.Outlook.CERTAIN) if len(found) > most else None

    return error_of


@functools.cache
def expected():
    return on_cpu(network, *ARGUMENTS)


def run():
    """Calls the network as a new process would. Returns its compiles, its share of FLOPs, and its ops on the host."""
    jax.clear_caches()
    function, arguments = jax.jit(network), on_npu(ARGUMENTS)
    with counting() as grown:
        actual = jax.block_until_ready(function(*arguments))
    report = jax_npu.explain(function, *arguments).to_dict()
    assert bool(grown["device_flops"]) == bool(report["regions"])
    assert_close(actual, expected())
    return grown["device_compiles"], report["offloaded_flops_fraction"], report["host_ops"]


def test_only_the_op_at_fault_and_its_twins_leave_and_the_next_process_compiles_nothing(compiler, caplog):
    compiler(refusing("Tanh", "no tiling"))
    compiles, share, on_host = run()
    assert (compiles, share) == (1 + 3 + 3, 1)  # The region, its parts, and the regions around the two tanhs.
    assert {(op["op"], op["reason"]) for op in on_host} == {("tanh", "no tiling")}
    (warning,) = caplog.messages
    assert re.search(r"tanh at \S*test_culprits.py:\d+ runs on the host: no tiling", warning)
    assert run()[:2] == (0, 1)


def test_a_node_that_the_message_names_is_tried_first_and_all_its_ops_leave(compiler):
    compiler(refusing("MVN", "'VPU.MVN6' op failed"))
    compiles, share, on_host = run()
    assert (compiles, share) == (1 + 1 + 2, 1)
    assert {"reduce", "rsqrt"} <= {op["op"] for op in on_host}


def test_a_message_that_names_the_wrong_node_misleads_nobody(compiler):
    compiler(refusing("Sigmoid", "'VPU.MVN6' op failed"))
    _, share, on_host = run()
    assert share == 1 and "divide" in {op["op"] for op in on_host} and "rsqrt" not in {op["op"] for op in on_host}


def test_a_region_that_is_only_too_large_is_split(compiler):
    compiler(refusing("MatMul", most=3))
    _, share, on_host = run()
    assert (share, [op["op"] for op in on_host]) == (1, ["tanh"])


def test_the_compiles_are_bounded_and_the_next_process_does_not_go_on(compiler, monkeypatch):
    monkeypatch.setattr(search, "_MOST_COMPILES", 1)
    compiler(refusing("Tanh"))
    assert [run()[:2], run()[:2]] == [(2, 0), (0, 0)]


def test_a_search_that_had_no_budget_is_left_to_the_next_process(compiler, monkeypatch):
    compiler(refusing("Tanh"))
    with monkeypatch.context() as patch:
        patch.setattr(culprits, "_MOST_SEARCHES", 0)
        assert run()[1] == 0
    assert run()[1] == 1


def test_the_time_is_bounded(compiler, monkeypatch):
    def slow(names):
        monkeypatch.setattr(time, "monotonic", lambda now=time.monotonic: now() + 90)
        return refusing("Tanh")(names)

    monkeypatch.setenv("JAX_NPU_COMPILE_SECONDS", "100")
    deadlines = compiler(slow)
    assert run()[:2] == (3, 0)
    assert deadlines[1] == 25 and deadlines[2] <= 10


def test_a_temporary_failure_ends_the_search_and_a_later_call_searches_again(compiler):
    refuse = refusing("Tanh", "cannot tile {}")
    deadlines = compiler(lambda names: worker.CompilerError("killed") if deadlines[1:] else refuse(names))
    function, arguments = jax.jit(network), on_npu(ARGUMENTS)
    with counting() as grown:
        jax.block_until_ready(function(*arguments))
    assert (grown["device_compiles"], grown["region_calls"]) == (2, 0)
    compiler(refuse)
    with counting() as grown:
        jax.block_until_ready(function(*arguments))
    assert (grown["device_compiles"], grown["region_calls"]) == (1 + 3, 3)  # The remembered message names the node.
