"""What a program holds goes with it. `make leaks` measures the same over many programs."""

import gc
import weakref

import jax
import numpy as np
import pytest

from jax_npu import _plugin
from programs import PROGRAMS, batch, weights
from support import on_npu

each_program = pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)


def alive():
    """The plugin's objects. Python's and C++'s own each other in turn, and each round frees one layer."""
    for _ in range(3):
        _plugin.release_queued_objects()
        gc.collect()
    return _plugin.live_objects()


@pytest.fixture(autouse=True)
def quick_collections():
    """Spares the collector the objects that imports and earlier tests made."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()


@each_program
def test_everything_goes_with_the_caches(program):
    from jax_npu.jax_bridge.host import HostExecutable
    from jax_npu.runtime.execution.function import Function

    before, function, params = alive(), jax.jit(program), on_npu(weights())
    for x in (batch(), batch() * np.nan):  # The second falls back, which compiles the checker's program.
        np.asarray(function(params, x))
    ours = [weakref.ref(each) for each in gc.get_objects() if type(each) in (Function, HostExecutable)]
    assert ours and alive()["functions"] == before["functions"] + 1
    jax.clear_caches()
    assert alive() == before | {"arrays": before["arrays"] + len(params)}
    assert not any(reference() for reference in ours)
    del params
    assert alive() == before


@pytest.mark.parametrize("name", ["region", "mixed"])
@pytest.mark.parametrize("drop", [dict.clear, lambda params: params["w"].delete()], ids=["dropped", "deleted"])
def test_constants_and_device_copies_go_with_their_weights(name, drop):
    def grown():
        now = alive()
        return now["regions"] - before["regions"], now["copies"] - before["copies"]

    function, before, sets = jax.jit(PROGRAMS[name]), alive(), on_npu([weights(0), weights(1)])
    for params in sets:
        function(params, batch())
        function(params, batch() * np.nan)
    for left, params in zip([(2, 2), (1, 2)], sets, strict=True):
        assert grown() == left
        drop(params)
    assert grown() == (1, 0 if drop is dict.clear else 1)


@each_program
def test_calls_leave_nothing_behind(program):
    function, params = jax.jit(program, donate_argnums=1), on_npu(weights())
    x = function(params, on_npu(batch()))
    before = alive()
    for _ in range(100):
        x = function(params, x)
    assert alive() == before
