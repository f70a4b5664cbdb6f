"""Resident weights: their device copies are right, shared, and freed with their arrays."""

import gc
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_npu
from jax_npu import _plugin
from jax_npu.compiler.emit import emulator_ports
from jax_npu.runtime.execution import binding
from jax_npu.runtime.guard.comparison import relative_error
from support import PORT_BYTES, TOLERANCE, assert_close, counting, into_a_dot, normal, on_cpu, on_npu, places

X = normal(4, 64)


@pytest.fixture(autouse=True)
def every_model_is_large(monkeypatch):
    monkeypatch.setattr(binding, "LARGE_MODEL_BYTES", 0)


def scanned(w, x):
    return lax.scan(lambda x, layer: (jnp.tanh(x @ layer), None), x, w)[0]


LAYOUTS = {
    "inputs first": ((64, 96), lambda w, x: x @ w),
    "outputs first": ((96, 64), lambda w, x: x @ w.T),
    "on the left": ((96, 64), lambda w, x: jax.vmap(lambda row: w @ row)(x[None].reshape(2, 2, 64).sum(0))),
    "by heads": ((64, 4, 8), lambda w, x: jnp.einsum("bi,ihd->bhd", x, w)),
    "heads first": ((4, 64, 8), lambda w, x: jnp.einsum("bi,hid->bhd", x, w)),
    "from heads": ((8, 8, 24), lambda w, x: jnp.einsum("bhd,hdo->bo", x.reshape(4, 8, 8), w)),
    "three in one": ((64, 96), lambda w, x: into_a_dot((x @ w[:, :32]) * (x @ w[:, 32:64]) + x @ w[:, 64:])),
    "strided": ((128, 96), lambda w, x: x @ w[1::2, 3::5]),
    "scaled": ((64, 96), lambda w, x: into_a_dot((x @ w) / 8)),
    "widened": ((64, 96), lambda w, x: x.astype("f4") @ w.astype("f4")),
    "stacked": ((3, 64, 64), scanned),
    "forwards and back": ((64, 96), lambda w, x: jnp.tanh(x @ w) @ w.T),
    "a convolution's": (
        (3, 16, 8),
        lambda w, x: lax.conv_general_dilated(
            x.reshape(1, 16, 16), w, (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC")
        ),
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_weight_is_copied_once_in_any_layout(name):
    shape, layer = LAYOUTS[name]

    def network(first, w, x):
        return layer(w, jnp.tanh(x @ first))

    first, function = on_npu(normal(64, 64, scale=0.1)), jax.jit(network)
    for seed in range(2):
        w = on_npu(normal(*shape, seed=seed, scale=0.1))
        assert places(network, first, w, X)["w"] == "resident"
        function(first, w, X)
        with counting() as grown:
            actual = function(first, w, X)
        assert (grown["region_calls"], grown["device_compiles"]) == (1, 0)
        assert grown["bytes_copied"] == PORT_BYTES * (X.size + actual.size)
        assert_close(actual, on_cpu(network, first, w, X))


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, jnp.float32) for name in LAYOUTS), ("strided", jnp.bfloat16), ("scaled", jnp.float16)]
)
def test_the_plugin_lays_out_a_changing_weight_as_python_does(name, dtype, monkeypatch):
    shape, layer = LAYOUTS[name]
    function, first = jax.jit(lambda first, w, x: layer(w, jnp.tanh(x @ first))), on_npu(normal(64, 64, scale=0.1))
    weights = [normal(*shape, seed=seed, scale=0.1).astype(dtype) for seed in range(5)]
    expected = [function(first, on_npu(w), X) for w in weights][:2]
    monkeypatch.delattr("jax_npu.runtime.arrays.copying.arranged")
    with counting() as grown:
        actual = [function(first, on_npu(w), X) for w in weights[:2]]
    assert (grown["region_calls"], grown["host_fallbacks"]) == (2, 0)
    assert_close(actual, expected, 0)


@pytest.mark.parametrize("device", [None, "emulator-fp16"])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16, jnp.bfloat16])
def test_every_kind_of_value_crosses_a_port_as_numpy_rounds_it(dtype, device, monkeypatch):
    if device:
        monkeypatch.setenv("JAX_NPU_DEVICE", device)
    halves = np.arange(0x7BFF, dtype=np.uint16).view(np.float16).astype(np.float32)
    values = np.concatenate([halves, -(halves[:-1] + halves[1:]) / 2, np.nextafter((halves[:-1] + halves[1:]) / 2, 0)])
    values = values[np.abs(values) < 65000].astype(dtype)[None]
    with counting() as grown:
        actual = jax.jit(jnp.dot)(*on_npu((np.ones((1, 1), dtype), values)))
    assert grown["device_flops"]
    is_half = os.environ["JAX_NPU_DEVICE"] != "emulator"
    np.testing.assert_array_equal(actual, values.astype(np.float16).astype(dtype) if is_half else values)


def test_functions_and_shapes_share_a_copy_which_goes_with_its_array():
    gc.disable()
    try:
        w, x = on_npu(normal(512, 512)), normal(3, 512)
        functions = [jax.jit(lambda w, x: jnp.tanh(x @ w)), jax.jit(lambda w, x: jnp.abs(x @ w))]
        with counting() as used:
            for function in functions:
                function(w, x), function(w, x[:1])
        with counting() as dropped:
            del w
    finally:
        gc.enable()
    assert used["region_calls"] == 4
    assert 1 <= used["bytes_copied"] / (PORT_BYTES * 512 * 512) < 1.1
    assert -dropped["device_bytes"] >= PORT_BYTES * 512 * 512


def test_swapped_weights_are_freed_without_the_garbage_collector():
    function, before = jax.jit(lambda p, x: jnp.tanh(x @ p["a"]) @ p["b"]), _plugin.live_objects()
    gc.disable()
    try:
        for seed in range(4):
            with counting() as grown:
                function(jax_npu.freeze({name: normal(64, 64, seed=seed, scale=0.1) for name in "ab"}), X)
            assert (grown["region_calls"], grown["host_fallbacks"]) == (1, 0)
            now = _plugin.live_objects()
            assert now["arrays"] <= before["arrays"] and now["copies"] <= before["copies"]
    finally:
        gc.enable()


@pytest.mark.thinned
@pytest.mark.parametrize("compress", ["int8", "int4"])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_compressed_copy_holds_what_a_compressed_constant_does(compress, dtype, monkeypatch):
    def network(params, x):
        return jnp.tanh(x @ params["a"].astype("f4")) @ params["b"].astype("f4").T

    plain, x = {"a": normal(256, 48, scale=0.06).astype(dtype), "b": normal(64, 48).astype(dtype)}, normal(4, 256)
    params = jax_npu.freeze(plain, compress)
    (region,) = jax_npu.explain(network, params, x).to_dict()["regions"]
    assert list(places(network, params, x).values()) == ["resident", "resident", "copied"]
    assert region["weight_format"] == {"int8": "int8", "int4": "int4+int8"}[compress]
    assert region["weight_bytes"] < 1.1 * (256 * 48 / int(8 / int(compress[-1])) + 64 * 48)
    with counting() as grown:
        actual = np.asarray(jax.jit(network)(params, x))
    assert (grown["region_calls"], grown["host_fallbacks"]) == (1, 0)

    monkeypatch.setattr(binding, "LARGE_MODEL_BYTES", 1e9)
    jax.clear_caches()
    assert places(network, params, x)["params['a']"] == "constant"
    constant = np.asarray(jax.jit(network)(params, x))
    assert (
        relative_error(actual, constant) < 0.1 * relative_error(constant, np.asarray(on_cpu(network, plain, x))) + 1e-3
    )


def test_one_function_takes_weights_of_each_format():
    function, w = jax.jit(lambda w, x: x @ w), normal(128, 64)
    x = normal(4, 128)
    errors = [
        relative_error(np.asarray(function(jax_npu.freeze(w, each), x)), x @ w) for each in (None, "int4", "int8", None)
    ]
    assert max(errors[0], errors[3]) < 2e-3 < errors[2] < 0.02 < errors[1]


@pytest.mark.thinned
@pytest.mark.parametrize("dtype", [jnp.int8, jnp.uint8, jnp.int4, jnp.uint4])
@pytest.mark.parametrize("groups", [1, 2])
def test_weights_that_are_integers_stay_so(dtype, groups):
    def layer(params, x):
        return x @ ((params["q"].astype("f4").reshape(groups, -1, 32) - 3) * params["scale"]).reshape(64, 32)

    function = jax.jit(layer)
    for seed in range(3):
        integers = np.random.default_rng(seed).integers(jnp.iinfo(dtype).min, jnp.iinfo(dtype).max + 1, (64, 32))
        plain = {"q": integers.astype(dtype), "scale": 0.01 + abs(normal(groups, 1, 32, seed=seed, scale=0.01))}
        params = on_npu(plain)
        (region,) = jax_npu.explain(function, params, X).to_dict()["regions"]
        assert (region["weight_format"], region["input_bytes"]) == (f"int{jnp.iinfo(dtype).bits}", X.nbytes)
        assert places(function, params, X)["params['q']"] == "resident"
        with counting() as grown:
            assert_close(function(params, X), on_cpu(layer, plain, X))
        assert grown["device_flops"]


@pytest.mark.parametrize("value", [np.nan, 1e6])
def test_the_host_answers_for_a_weight_beyond_half_precision(value, monkeypatch, caplog):
    monkeypatch.setenv("JAX_NPU_DEVICE", "emulator-fp16")
    function, good = jax.jit(lambda w, x: jax.nn.relu(x @ w)), normal(64, 32)
    bad = good.copy()
    bad[3, 5] = value
    for w, fallbacks in ((good, 0), (bad, 1), (-good, 0)):
        with counting() as grown:
            assert_close(function(on_npu(w), X), np.maximum(X @ w, 0), 2e-3)
        assert grown["host_fallbacks"] == fallbacks
    assert len(caplog.messages) == 1


def test_a_failed_allocation_is_answered_by_the_host(monkeypatch, caplog):
    function, w = jax.jit(lambda w, x: jnp.tanh(x @ w)), on_npu(normal(64, 32, scale=0.1))
    with monkeypatch.context() as patch:
        patch.setattr("jax_npu.runtime.arrays.copying.arranged", lambda *_: np.empty(2**60, np.uint8))
        for _ in range(2):
            assert_close(function(w, X), np.tanh(X @ np.asarray(w)), TOLERANCE)
    (warning,) = caplog.messages
    assert "out of memory" in warning and "Traceback" not in warning and "the device failed" not in warning
    with counting() as grown:
        function(w, X)
    assert not grown["device_compiles"]
    assert grown["device_flops"]


def test_an_input_that_has_not_changed_is_not_copied_again():
    function, x, w = jax.jit(lambda x, w: jnp.sort(x @ w)), *on_npu((normal(256, 64), normal(64, 8)))
    function(x, w)
    with counting() as grown:
        actual = function(x, w)
    assert grown["bytes_copied"] == PORT_BYTES * actual.size
    assert_close(function(2 * x, w), 2 * np.asarray(actual))


@pytest.mark.emulator
@pytest.mark.parametrize("compress", [None, "int8"])
def test_the_fp16_emulator_widens_a_huge_weight_in_blocks(compress, monkeypatch):
    monkeypatch.setenv("JAX_NPU_DEVICE", "emulator-fp16")
    monkeypatch.setattr("jax_npu.runtime.execution.binding.LARGE_MODEL_BYTES", 0)
    monkeypatch.setattr(emulator_ports, "_HUGE", 1 << 16)
    sizes, w, x = [], normal(1000, 256, scale=0.05), normal(4, 256)

    def fit(model, copies):
        emulator_ports.fit_weight_ports(model, copies)
        floats = (node.output(0) for node in model.get_ops() if node.get_output_element_type(0).to_string() == "f32")
        sizes.extend(np.prod(value.shape) for value in floats)

    monkeypatch.setattr("jax_npu.runtime.device.compiling.fit_weight_ports", fit)
    with counting() as grown:
        actual = jax.jit(lambda w, x: x @ w.T)(jax_npu.freeze(w, compress), x)
    assert (grown["region_calls"], grown["host_fallbacks"], max(sizes)) == (1, 0, 334 * 256)
    assert_close(actual, x @ w.T, 0.02 if compress else 2e-3)
