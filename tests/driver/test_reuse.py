"""What weights that change in each call, and frames of bytes, ask of the driver."""

import os
from pathlib import Path

import jax
import pytest

import stand_in
from support import assert_close, counting, normal, on_npu, run_python, warnings_of

IMPORT_PATH = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])

# Each new request allocates its own ports, so "allocations ever" counts requests too.
TRAINING = """
    import jax, jax.numpy as jnp, numpy as np, jax_npu, stand_in

    random, npu = np.random.default_rng(0), jax.devices("npu")[0]
    model = jax.jit(lambda p, u: jnp.tanh(u / 255 @ p["a"]) @ p["b"])
    update = jax.jit(lambda p: {name: jnp.roll(w, 1, 0) for name, w in p.items()}, donate_argnums=0)
    params = jax.device_put({name: random.normal(0, 0.1, (64, 64)).astype("f4") for name in "ab"}, npu)
    history = []
    for step in range(16):
        if step == 6:
            before = [stand_in.count(name) for name in ("allocations ever", "launches")]
        params = update(params)
        history.append(jax.tree.map(lambda w: -w, params))
        for p, dtype in ((params, np.uint8), (history[-1], np.int8)):
            u, a, b = random.integers(256, size=(8, 64)).astype(dtype), np.array(p["a"]), np.array(p["b"])
            np.testing.assert_allclose(model(p, u), np.tanh(u / 255 @ a) @ b, atol=5e-3)
    print(stand_in.count("allocations ever") - before[0], stand_in.count("launches") - before[1])
"""


@pytest.mark.parametrize(("platform", "extensions"), [("4000", 1), ("3720", 0)])
def test_a_step_allocates_nothing_with_or_without_mutable_command_lists(platform, extensions):
    result = run_python(TRAINING, STAND_IN_PLATFORM=platform, STAND_IN_EXTENSIONS=extensions, PYTHONPATH=IMPORT_PATH)
    assert (result.stdout, warnings_of(result)) == ("0 20\n", [])


def test_a_lost_device_takes_the_reused_copies_with_it(cache_folder, monkeypatch):
    function, x = jax.jit(lambda x, w: x @ w), normal(4, 64)

    def is_on_the_device(seed):
        with counting() as grown:
            assert_close(function(x, on_npu(w := normal(64, 64, seed=seed))), x @ w)
        return bool(grown["device_flops"])

    assert all(map(is_on_the_device, range(7)))
    contexts = stand_in.count("contexts")
    with monkeypatch.context() as playing:
        playing.setenv("STAND_IN_FAULT", "lost")
        assert not is_on_the_device(7)
    assert [*map(is_on_the_device, range(20))][-1] and stand_in.count("contexts") > contexts
