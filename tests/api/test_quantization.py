import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_npu
from jax_npu.compiler.ir.compression import compressed
from jax_npu.compiler.ir.copies import Compression
from jax_npu.compiler.ir.graph import Unsupported
from jax_npu.compiler.ir.levels import LEVELS, encoded
from jax_npu.runtime.device import compiling
from jax_npu.runtime.quantise.activations import import_nncf
from support import assert_close, check, counting, into_a_dot, normal, on_cpu, on_npu, run_python

PARAMS = {"up": normal(256, 384, scale=0.06), "bias": normal(384), "down": normal(384, 64, scale=0.05)}
X = normal(8, 256)
CNN = {"k": normal(16, 3, 3, 3, scale=0.2), "b": normal(16, 1, 1, scale=0.1), "w": normal(16, 10)}
IMAGES = [(normal(4, 3, 16, 16, seed=seed),) for seed in range(4)]


def mlp(p, x):
    return jax.nn.relu(x @ p["up"] + p["bias"]) @ p["down"]


def cnn(p, x):
    return jax.nn.relu(lax.conv(x, p["k"], (1, 1), "SAME") + p["b"]).mean((2, 3)) @ p["w"]


def region_of(function, *args):
    (region,) = jax_npu.explain(function, *args).to_dict()["regions"]
    return region


def error(actual, expected):
    return np.linalg.norm(np.asarray(actual) - np.asarray(expected)) / np.linalg.norm(expected)


@pytest.mark.thinned
@pytest.mark.parametrize("emulator", ["emulator", "emulator-fp16"])
@pytest.mark.parametrize(
    ("compress", "share", "largest"), [("int8", 0.55, 0.02), ("int4", 0.3, 0.2), ("nf4", 0.3, 0.2)]
)
def test_compressed_weights(compress, share, largest, emulator, monkeypatch, capsys):
    monkeypatch.setenv("JAX_NPU_DEVICE", emulator)
    params = jax_npu.freeze(PARAMS, compress=compress)
    region = region_of(mlp, params, X)
    assert region["weight_format"] == compress
    assert region["weight_bytes"] < share * region_of(mlp, PARAMS, X)["weight_bytes"]
    with counting() as grown:
        measured = error(jax.jit(mlp)(params, X), on_cpu(mlp, PARAMS, X))
    assert (grown["device_flops"], grown["host_fallbacks"]) == (region["flops"], 0)
    assert largest / 10 < measured < largest
    assert measured == pytest.approx(region["quantization_error"], rel=0.1)
    assert_close(params, PARAMS, 0)
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("quantised_by", ["freeze", "the model"])
def test_a_resident_int8_product_stays_in_range_before_its_scale(quantised_by, monkeypatch):
    """In the order of Intel's compiler the product would be 7 / 0.01 times the result, which is about 200."""
    monkeypatch.setenv("JAX_NPU_DEVICE", "emulator-fp16-saturating")
    monkeypatch.setattr("jax_npu.runtime.execution.binding.Binder._worth_compiling_in", lambda *_: set())
    integers, scales = np.full((256, 64), 127, np.int8), np.full(64, 0.01 / 127, np.float32)
    if quantised_by == "freeze":
        function, params = jax.jit(lambda w, x: x @ w), jax_npu.freeze(integers * scales, "int8")
    else:
        function, params = jax.jit(lambda p, x: x @ (p[0] * p[1])), jax_npu.freeze((integers, scales))
    for size, fallbacks in (80, 0), (800, 1):  # The second product does overflow, as it would on the device.
        with counting() as grown:
            actual = function(params, on_npu(x := size + X))
        assert (grown["region_calls"], grown["host_fallbacks"]) == (1, fallbacks)
        assert error(actual, x @ (integers * scales)) < 0.01


def test_only_marked_weights_are_compressed_even_when_closed_over():
    params = on_npu(PARAMS) | {"up": jax_npu.freeze(PARAMS["up"], compress="int8")}
    region = region_of(lambda x: mlp(params, x), on_npu(X))
    assert region["weight_bytes"] == pytest.approx(PARAMS["up"].size + 2 * PARAMS["down"].size, rel=0.02)
    assert 1e-3 < error(jax.jit(lambda x: mlp(params, x))(on_npu(X)), on_cpu(mlp, PARAMS, X)) < 2e-2


def test_a_fault_is_told_from_the_intended_error(monkeypatch):
    monkeypatch.setenv("JAX_NPU_DEVICE", "emulator-fp16")
    function, tiny = jax.jit(lambda w, x: x @ w), 1e-7 * X
    with counting() as grown:
        actual = function(jax_npu.freeze(PARAMS["up"], compress="int4"), tiny)
    assert grown["host_fallbacks"] == 1
    assert_close(actual, tiny @ PARAMS["up"])


def test_a_refused_format_falls_back_to_the_next_wider(monkeypatch, caplog):
    compile_model = compiling.compile_model

    def refusing_int4(device, model, *rest):
        if any(op.get_output_element_type(0).bitwidth == 4 for op in model.get_ops()):
            raise Unsupported("Intel's compiler crashed")
        return compile_model(device, model, *rest)

    monkeypatch.setattr(compiling, "compile_model", refusing_int4)
    assert 1e-3 < error(jax.jit(mlp)(jax_npu.freeze(PARAMS, compress="int4"), X), on_cpu(mlp, PARAMS, X)) < 2e-2
    (warning,) = caplog.messages
    assert "int4" in warning and "crashed" in warning


@pytest.mark.parametrize("refused_by", ["the platform", "the compiler"])
def test_nf4_falls_back_to_int4_with_one_warning(refused_by, monkeypatch, caplog):
    compile_model = compiling.compile_model

    def refusing_nf4(device, model, *rest):
        if any(op.get_output_element_type(0).get_type_name() == "nf4" for op in model.get_ops()):
            raise Unsupported("Intel's compiler refused its region")
        return compile_model(device, model, *rest)

    monkeypatch.setattr(compiling, "compile_model", refusing_nf4)
    monkeypatch.setenv("JAX_NPU_PLATFORM", "3720" if refused_by == "the platform" else "4000")
    function, params = jax.jit(mlp), jax_npu.freeze(PARAMS, compress="nf4")
    assert_close(function(params, X), jax.jit(mlp)(jax_npu.freeze(PARAMS, compress="int4"), X), 2e-3)
    function(params, X[:1])
    (warning,) = caplog.messages
    assert "cannot have nf4" in warning


def test_nf4_chooses_the_scale_with_the_least_error():
    rows = np.concatenate([normal(62, 512), np.zeros((1, 512), np.float32), np.tile(-3 * LEVELS["nf4"], (1, 32))])
    codes, scales = (compressed(rows, Compression("nf4", 512), wants_scales) for wants_scales in (False, True))
    ours, largest = LEVELS["nf4"][codes].reshape(rows.shape) * scales[:, None], np.abs(rows[:62]).max(1, keepdims=True)
    by_largest = LEVELS["nf4"][encoded(rows[:62] / largest, "nf4").view(np.uint8)] * largest
    assert error(ours[:62], rows[:62]) < 0.97 * error(by_largest, rows[:62])
    assert_close(ours[62:], rows[62:], 1e-6)


def test_calibrated_int8(cache_folder, capsys):
    quantized = jax_npu.quantize(cnn, CNN, iter(IMAGES))
    assert "Statistics collection" in capsys.readouterr().err
    assert region_of(quantized, *IMAGES[0])["weight_format"] == "int8, int8 activations"
    for function, batch in ((quantized, 4), (quantized, 1), (jax.jit(quantized), 4)):
        image = on_npu(normal(batch, 3, 16, 16, seed=9))
        assert 1e-4 < error(function(image), on_cpu(cnn, CNN, image)) < 3e-2
    with counting() as grown:
        jax_npu.quantize(cnn, CNN, IMAGES)
    assert (grown["device_compiles"], grown["cache_hits"]) == (0, 1)
    with pytest.raises(jax.errors.JaxRuntimeError, match="only axis 0 may differ"):
        quantized(normal(4, 3, 8, 8))
    with pytest.raises(jax.errors.JaxRuntimeError, match="quantise the larger one"):
        jax.jit(lambda x: quantized(jnp.tanh(x)))(on_npu(IMAGES[0][0]))


def test_inputs_far_outside_the_calibrated_range_fall_back():
    bright = jax.device_put(20 * IMAGES[0][0], jax.devices("cpu")[0])
    assert_close(jax_npu.quantize(cnn, CNN, IMAGES)(bright), on_cpu(cnn, CNN, bright))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (
            lambda: jax_npu.freeze(PARAMS, compress="int2"),
            "'int2' is not valid: use None or one of 'int8', 'int4', 'nf4'",
        ),
        (lambda: jax_npu.freeze({"w": X * np.nan}, compress="int8"), r"weights\['w'\] have NaN"),
        (lambda: jax_npu.quantize(cnn, CNN | {"w": CNN["w"] * np.nan}, IMAGES), "have NaN"),
        (lambda: jax_npu.quantize(cnn, CNN, IMAGES)({"x": X}), "calibrated on batches like"),
        (lambda: jax_npu.quantize(cnn, CNN, []), "calibration data is empty"),
        (lambda: jax_npu.quantize(cnn, CNN, [X]), r"calibration data of shapes \[\(8, 256\)\]"),
        (lambda: jax_npu.quantize(cnn, CNN, [*IMAGES, X]), "batch 4 has shapes"),
    ],
)
def test_errors_name_the_cause(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()


def test_only_quantize_needs_nncf(cache_folder):
    code = """
        import sys
        sys.modules["nncf"] = None
        import jax, jax_npu, numpy as np
        w, x = np.random.default_rng(0).standard_normal((2, 128, 128), np.float32)
        for compress in "int8", "int4":
            frozen = jax_npu.freeze(w, compress)
            y = jax.jit(lambda w, x: x @ w)(frozen, x)
            print(jax_npu.stats()["region_calls"], round(np.log10(np.std(np.asarray(y) - x @ w) / np.std(x @ w))))
        jax_npu.quantize(lambda w, x: x @ w, w, [x])
    """
    process = run_python(code)
    assert process.stdout == "1 -2\n2 -1\n", process.stderr
    assert 'pip install "nncf>=3.4"' in process.stderr


def convolution(groups, dilation):
    return lambda w, x: lax.conv_general_dilated(x, w, (1, 1), [(2, 2)] * 2, [dilation] * 2, None, None, groups)


LAYERS = {
    "dense": (lambda w, x: x @ w.T, (33, 256), (8, 256), "int4"),
    "groups of 32": (lambda w, x: x @ w.T, (33, 96), (8, 96), "int4"),
    "no group": (lambda w, x: x @ w.T, (33, 100), (8, 100), "int8"),
    "convolution": (convolution(1, 1), (32, 16, 4, 4), (1, 16, 8, 8), "int8"),
    "grouped": (convolution(2, 1), (32, 8, 4, 4), (1, 16, 8, 8), "int8"),
    "transposed": (convolution(1, 2), (32, 16, 4, 4), (1, 16, 8, 8), "int8"),
    "grouped and transposed": (convolution(2, 2), (32, 8, 4, 4), (1, 16, 8, 8), "int8"),
}


@pytest.mark.parametrize("name", LAYERS)
def test_each_output_of_a_constant_has_its_own_scales(name):
    """Each output's weights are whole numbers times a power of two of its own, so its own scales lose nothing."""
    layer, shape, data, expected = LAYERS[name]
    rows = integers(jnp.int4, *shape).astype(np.float32).reshape(shape[0], -1)
    rows[:, ::32], rows[1] = -8, 0
    weights = (rows * 0.5 ** (np.arange(len(rows), dtype=np.float32) % 9)[:, None]).reshape(shape)
    frozen, x = jax_npu.freeze(weights, "int4"), normal(*data)
    assert region_of(layer, frozen, x)["weight_format"] == expected
    with counting() as grown:
        actual = jax.jit(layer)(frozen, x)
    assert (grown["region_calls"], grown["host_fallbacks"]) == (1, 0)
    assert error(actual, on_cpu(layer, weights, x)) < 1e-5


def integers(dtype, *shape):
    return np.random.default_rng(0).integers(jnp.iinfo(dtype).min, jnp.iinfo(dtype).max + 1, shape).astype(dtype)


DEQUANTISATIONS = {
    "by-channel": (lambda q, s, x: x @ (q.astype(jnp.float32) * s[0]), jnp.int8),
    "scaled-after": (lambda q, s, x: (x @ q.astype(jnp.float32)) * s[0], jnp.int8),
    "zero-point": (lambda q, s, x: x @ ((q.astype(jnp.int32) - 128).astype(jnp.float32) * s[0, 0]), jnp.uint8),
    "transposed": (
        lambda q, s, x: x.reshape(-1, 64) @ (s[0] * (q.astype(jnp.float32) - 7)).T,
        jnp.uint8,
    ),
    "groups": (lambda q, s, x: x @ (q.astype(jnp.float32).reshape(2, 128, 64) * s[:, None]).reshape(256, 64), jnp.int4),
    "offset": (lambda q, s, x: x @ (q.astype(jnp.float32) * s[0] - s[1]), jnp.uint4),
}


@pytest.mark.parametrize("name", DEQUANTISATIONS)
def test_weights_that_are_already_integers_stay_so(name):
    layer, dtype = DEQUANTISATIONS[name]
    params = {"q": integers(dtype, 256, 64), "s": 0.01 + np.abs(normal(2, 64, scale=0.01))}

    def model(p, x):
        return (y := layer(p["q"], p["s"], x)) @ y.T  # One more dot, which has no weights.

    region, bits = region_of(model, params, X), jnp.iinfo(dtype).bits
    assert region["weight_format"] == f"int{bits}"
    assert region["weight_bytes"] < 1.1 * params["q"].size * bits / 8
    check(model, params, X, host_ops=[])


PAIRS = {
    "floats": lambda x, s, z: (jnp.clip(jnp.round(x / s) + z, 0, 255) - z) * s,
    "uint8": lambda x, s, z: (jnp.clip(jnp.round(x / s + z), 0, 255).astype(jnp.uint8).astype(jnp.int32) - z) * s,
    "int8": lambda x, s, z: jnp.round(x * (1 / s)).astype(jnp.int8).astype(jnp.float32) * s,
    "straight-through": lambda x, s, z: x + lax.stop_gradient(jnp.round(jnp.clip(x / s, -127, 127)) * s - x),
}


def between_pairs(pair):
    def function(p, x):
        y = lax.conv(pair(x, 0.03, 120), p["q"].astype(jnp.float32) * p["s"], (1, 1), "SAME")
        return into_a_dot(pair(jax.nn.relu(y + p["b"]), 0.02, 0))

    return function, {
        "q": integers(np.int8, 16, 3, 3, 3),
        "s": 0.002 + np.abs(normal(16, 1, 1, 1)) / 1e3,
        "b": CNN["b"],
    }


@pytest.mark.parametrize("name", PAIRS)
def test_quantise_dequantise_pairs_become_the_int8_form(name):
    function, params = between_pairs(PAIRS[name])
    assert region_of(function, params, *IMAGES[0])["weight_format"] == "int8, int8 activations"
    nodes = check(function, params, *IMAGES[0], host_ops=[], tolerance=1e-2)  # A value may fall to the next level.
    assert nodes == {"fake_quantize": 2, "convolution": 1, "add": 1, "relu": 1, "matmul": 1}
    check(function, params, IMAGES[0][0] * 1e30, fallbacks=1)


def test_integers_that_wrap_are_no_such_pair():
    def wrapping(x, s, z):
        return (jnp.round(x / s).astype(jnp.int8) + jnp.int8(100)).astype(jnp.float32) * s

    assert not check(*between_pairs(wrapping), *IMAGES[0], regions=2, tolerance=1e-2)["fake_quantize"]


def test_a_true_int8_dot_stays_exact():
    q = integers(np.int8, 2048, 8)
    check(lambda a, b: lax.dot(a, b, preferred_element_type=jnp.int32), q.T, q, regions=0)


def test_other_threads_can_print_while_nncf_runs(monkeypatch, capsys):
    nncf, stdout, seen = import_nncf(), sys.stdout, []
    quantize = nncf.quantize
    monkeypatch.setattr(nncf, "quantize", lambda *a, **k: seen.append(sys.stdout) or quantize(*a, **k))
    jax_npu.quantize(mlp, PARAMS, [X])
    assert (seen, capsys.readouterr().out) == ([stdout], "")
