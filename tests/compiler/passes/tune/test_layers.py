"""Each quicker form of a layer is taken, and is exact, with constant weights and once the weights have changed."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jax_npu
from support import assert_close, check, counting, into_a_dot, normal, on_cpu, on_npu


def conv(x, kernel, strides=1, padding="SAME", dilation=1, groups=1):
    pixels = "DHW"[2 - x.ndim :]
    axes, count = (f"N{pixels}C", f"{pixels}IO", f"N{pixels}C"), len(pixels)
    return lax.conv_general_dilated(x, kernel, (strides,) * count, padding, None, (dilation,) * count, axes, groups)


def layer(x, kernel, **options):
    return lambda p, x: conv(x, p["kernel"], **options), {"kernel": kernel}, x


def transposed(x, kernel, strides, padding="SAME", **options):
    return lambda p, x: lax.conv_transpose(x, p["kernel"], strides, padding, **options), {"kernel": kernel}, x


def dense(x, outputs):
    shapes = {"kernel": (x[-1], outputs), "bias": (outputs,)}
    return lambda p, x: jnp.tanh(x @ p["kernel"] + p["bias"]), shapes, x


def normed(product, kernel):
    shapes = {"kernel": kernel, "gain": (32,), "bias": (32,)}
    return lambda p, x: jnp.tanh(product(x, p["kernel"])) * p["gain"] + p["bias"], shapes, (2, 18, 16, 8)


def pooled(reduce, x, axes):
    return lambda p, x: reduce(x @ p["kernel"], axes), {"kernel": (x[-1], 16)}, x


# For each layer: how many of some ops it has with constant weights, and with resident ones. One matmul ends each.
NO_CONVOLUTION, NOT_TRANSPOSED = {"convolution": 0, "matmul": 2}, {"convolution": 1, "transposed_convolution": 0}
LAYERS = {
    "stft": (layer((2, 403, 1), (50, 1, 6), strides=16), NO_CONVOLUTION, NO_CONVOLUTION),
    "waveform": (layer((1, 99, 2), (10, 2, 8), strides=5, padding="VALID"), NO_CONVOLUTION, NO_CONVOLUTION),
    "gapped frames": (layer((1, 99, 3), (4, 3, 8), strides=7), NO_CONVOLUTION, NO_CONVOLUTION),
    "filter": (layer((2, 150, 2), (45, 2, 3)), NO_CONVOLUTION, NO_CONVOLUTION),
    "decimating filter": (layer((1, 151, 1), (61, 1, 1), strides=2, padding="VALID"), NO_CONVOLUTION, NO_CONVOLUTION),
    "very long filter": (layer((1, 9000, 1), (8000, 1, 1), padding="VALID"), {"convolution": 1}, {"convolution": 1}),
    "inverse stft": (transposed((2, 9, 6), (30, 6, 1), (8,), "VALID"), NOT_TRANSPOSED, NOT_TRANSPOSED),
    "a gradient's kernel": (transposed((1, 9, 6), (13, 2, 6), (4,), transpose_kernel=True), *[NOT_TRANSPOSED] * 2),
    "wide upsampling": (transposed((2, 4, 5, 3), (16, 13, 3, 2), (8, 3)), NOT_TRANSPOSED, NOT_TRANSPOSED),
    "upsampling": (transposed((1, 4, 5, 3), (3, 3, 3, 4), (2, 2)), {"transposed_convolution": 1}, NOT_TRANSPOSED),
    "sparse upsampling": (
        transposed((1, 4, 5, 3), (2, 2, 3, 4), (3, 3)),
        {"transposed_convolution": 1},
        NOT_TRANSPOSED,
    ),
    "long depthwise": (layer((2, 77, 4), (31, 1, 4), groups=4), {"concat": 1}, {"concat": 1}),
    "short causal": (layer((1, 64, 4), (5, 1, 4), padding=[(4, 0)], groups=4), {"concat": 1}, {"concat": 1}),
    "very long, dilated": (
        layer((1, 203, 4), (101, 1, 4), dilation=3, groups=4),
        {"convolution": 2},
        {"convolution": 2},
    ),
    "wide depthwise": (
        layer((1, 9, 20, 4), (13, 25, 1, 4), strides=2, groups=4),
        {"convolution": 6},
        {"convolution": 6},
    ),
    "strided depthwise": (layer((1, 130, 4), (9, 1, 4), strides=6, groups=4), {"concat": 1}, {"concat": 1}),
    "blur": (layer((2, 7, 70, 2), (3, 19, 2, 3)), {"pad": 1, "slice": 1}, {"pad": 1, "slice": 1}),
    "stem": (layer((1, 129, 128, 3), (7, 7, 3, 64), strides=2), {"convolution": 2}, {"convolution": 2}),
    "narrow groups": (layer((1, 6, 6, 24), (3, 3, 4, 48), groups=6), {"transpose": 2}, {"transpose": 3}),
    "dilated": (layer((1, 9, 9, 4), (3, 2, 4, 8), dilation=2), {"transpose": 2}, {"transpose": 3}),
    "volume": (layer((2, 7, 5, 5, 3), (3, 2, 3, 3, 4), strides=2), {"concat": 0}, {"concat": 1}),
    "bias": (dense((2, 300, 8), 32), {"matmul": 2}, {"matmul": 3}),
    "gain of rows": (normed(jnp.matmul, (8, 32)), {"convolution": 0}, {"convolution": 1, "matmul": 3}),
    "gain of pixels": (normed(conv, (3, 3, 8, 32)), {"convolution": 1}, {"convolution": 3}),
    "mean of tokens": (pooled(jnp.mean, (2, 288, 4), 1), {"average_pool": 1}, {"average_pool": 1}),
    "maximum of pixels": (pooled(jnp.max, (2, 16, 17, 4), (1, 2)), {"max_pool": 1}, {"max_pool": 1}),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_takes_its_form_and_keeps_its_values(name):
    (run, shapes, x), *expected = LAYERS[name]
    function, x = jax.jit(lambda p, x: into_a_dot(run(p, x))), normal(*x)
    for seed, counts in enumerate(expected):
        params = {part: normal(*shape, seed=seed, scale=0.2) for part, shape in shapes.items()}
        frozen = jax_npu.freeze(params)
        with counting() as grown:
            actual = function(frozen, on_npu(x))
        (region,) = jax_npu.explain(function, frozen, x).to_dict()["regions"]
        assert {op: region["ops"].get(op, 0) for op in counts} == counts
        assert (grown["region_calls"], grown["host_fallbacks"]) == (1, 0)
        assert_close(actual, on_cpu(lambda p, x: run(p, x), params, x))


@pytest.mark.parametrize("name", ["inverse stft", "bias"])
def test_weights_that_change_in_every_call_keep_their_layout(name):
    (run, shapes, x), *_ = LAYERS[name]
    function, x = jax.jit(lambda p, x: into_a_dot(run(p, x))), normal(*x)
    for seed in range(8):
        params = {part: normal(*shape, seed=seed, scale=0.2) for part, shape in shapes.items()}
        with counting() as grown:
            actual = function(jax_npu.freeze(params), on_npu(x))
        assert (grown["region_calls"], grown["host_fallbacks"]) == (1, 0)
        assert_close(actual, on_cpu(run, params, x))


@pytest.mark.parametrize(("rows", "bytes_a_weight"), [(200, 1), (300, 2)])
def test_compression_takes_a_resident_matrix_if_it_pays_and_leaves_its_bias(rows, bytes_a_weight):
    run, shapes, x = dense((rows, 64), 128)
    function, x = jax.jit(lambda p, x: run(p, x) @ p["last"]), normal(*x)
    for seed in range(2):
        params = {part: normal(*shape, seed=seed, scale=0.2) for part, shape in (shapes | {"last": (128, 4)}).items()}
        actual = function(frozen := jax_npu.freeze(params, "int8"), on_npu(x))
    (region,) = jax_npu.explain(function, frozen, x).to_dict()["regions"]
    floats = 16 * 128 + 128 * 4  # The bias, repeated, and the last layer.
    assert 0 <= region["weight_bytes"] - bytes_a_weight * 64 * 128 - 2 * floats < 400
    assert_close(actual, on_cpu(function, params, x), 2e-2)


def test_the_cost_model_knows_a_thin_layer_that_has_no_quicker_form(cost_model):
    def reasons(dilation):
        blur = jax.jit(lambda kernel, x: conv(jnp.tanh(x), kernel, dilation=dilation))
        report = jax_npu.explain(blur, jax_npu.freeze(normal(15, 15, 1, 1)), normal(1, 512, 512, 1)).to_dict()
        return [op["reason"] for op in report["host_ops"] if op["op"] == "convolution"]

    assert not reasons(dilation=1)
    assert reasons(dilation=2) == ["not worth a call: its convolutions have too few channels to fill the NPU"]


@pytest.mark.parametrize(("platform", "transposes"), [("4000", 0), ("5010", 2)])
def test_an_instance_norm_is_transposed_where_that_pays(platform, transposes, monkeypatch):
    monkeypatch.setenv("JAX_NPU_PLATFORM", platform)

    def function(w, x):
        y = (y := x @ w) - y.mean((1, 2), keepdims=True)
        return into_a_dot(y * lax.rsqrt((y * y).mean((1, 2), keepdims=True) + 1e-5))

    counts = check(function, normal(4, 8), normal(2, 3, 5, 4))
    assert (counts["layer_norm"], counts["transpose"]) == (1, transposes)
