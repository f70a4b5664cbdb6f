"""Programs that Intel's compiler takes only once they are rewritten. `make conformance` compiles them at full size."""

import jax
import jax.numpy as jnp
import pytest

from jax_npu.compiler.passes.fit import long_attention
from support import check, into_a_dot, normal


def convolve(x, kernel, stride=1, padding="SAME"):
    groups, layout = x.shape[-1] // kernel.shape[2], ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(x, kernel, (stride, stride), padding, None, None, layout, groups)


def norm(batch, pixels, groups, is_centred=True, scale=1.0):
    def function(kernel, x):
        y = jax.nn.relu(convolve(x, kernel)).reshape(batch, pixels, pixels, groups, 8)
        y = y - y.mean((1, 2, 4), keepdims=True) if is_centred else y
        y = y * jax.lax.rsqrt((y * y).mean((1, 2, 4), keepdims=True) + 1e-5)
        return into_a_dot(y.reshape(*x.shape[:3], -1))

    return function, normal(3, 3, 3, 8 * groups, scale=0.2), normal(batch, pixels, pixels, 3, scale=scale)


def cnn_gradient(batch, pixels, channels, stride=1, padding="VALID", groups=1, width=3):
    def loss(kernels, x):
        for kernel in kernels:
            x = jnp.tanh(convolve(x, kernel, stride, padding))
        return jnp.sum(x * x) / 2

    layers = (2, channels), (channels // groups, 2 * channels)
    kernels = [normal(width, width, *layer, scale=0.5 / width) for layer in layers]
    return jax.grad(loss), kernels, normal(batch, pixels, pixels, 2)


def self_attention(batch, tokens, heads, shared_heads, is_causal=False):
    def function(weights, x):
        q, k, v = ((x @ w).reshape(batch, tokens, -1, 40) for w in weights)
        return jax.nn.dot_product_attention(q, k, v, is_causal=is_causal).reshape(batch, tokens, -1)

    weights = [normal(32, 40 * n, seed=seed, scale=0.2) for seed, n in enumerate((heads, shared_heads, shared_heads))]
    return function, weights, normal(batch, tokens, 32)


def volume_gradient(channels):
    def loss(kernel, x):
        return jnp.sum(jax.lax.conv(x, kernel, (1, 1, 1), "SAME") ** 2)

    return jax.grad(loss, (0, 1)), normal(2 * channels, channels, 3, 3, 3, scale=0.1), normal(1, channels, 4, 6, 7)


AT_FULL_SIZE = {
    "volume-gradient": (volume_gradient, 32),
    "narrow-heads": (self_attention, 1, 128, 8, 8),
    "group-norm": (norm, 1, 256, 4),
    "rms-norm": (norm, 2, 256, 2, False),
    "cnn-gradient": (cnn_gradient, 32, 28, 32),
    "strided-cnn-gradient": (cnn_gradient, 32, 28, 32, 2, "SAME"),
    "wide-strided-cnn-gradient": (cnn_gradient, 4, 64, 16, 2, "SAME", 1, 7),
    "small-strided-cnn-gradient": (cnn_gradient, 16, 16, 64, 2, "SAME", 1, 5),
    "depthwise-cnn-gradient": (cnn_gradient, 8, 28, 32, 1, "SAME", 32),
    "attention": (self_attention, 1, 9216, 2, 2),
}


@pytest.mark.parametrize(("groups", "is_centred"), [(2, True), (1, False)])
def test_a_norm_of_half_a_million_large_values_is_right_in_half_precision(groups, is_centred, monkeypatch):
    monkeypatch.setenv("JAX_NPU_DEVICE", "emulator-fp16")
    counts = check(*norm(1, 256, groups, is_centred, scale=300), tolerance=3e-3)
    assert (counts["layer_norm"], counts["rms_norm"]) == (1, 0)


@pytest.mark.parametrize(("stride", "padding", "groups"), [(1, "VALID", 1), (2, "SAME", 2)])
def test_the_gradients_of_kernels_are_matmuls(stride, padding, groups):
    assert check(*cnn_gradient(3, 17, 4, stride, padding, groups))["matmul"] == 2


def test_the_gradients_of_a_volume_need_no_computed_kernel_of_three_axes(monkeypatch):
    monkeypatch.setenv("JAX_NPU_BIND", "frozen")  # So the kernel is resident.
    counts = check(*volume_gradient(2))
    assert (counts["convolution"], counts["matmul"]) == (2, 1) and counts["concat"] > 3


def test_attention_without_a_mask_is_kept_whole():
    assert check(*self_attention(1, 16, 2, 2))["fence"] == 1
    assert check(*self_attention(1, 16, 2, 2, is_causal=True))["fence"] == 0


def test_masked_attention_with_grouped_heads_is_right_in_blocks(monkeypatch):
    monkeypatch.setattr(long_attention, "_MOST_SCORES", 0)
    monkeypatch.setattr(long_attention, "_SCORES_OF_A_BLOCK", 0)
    assert check(*self_attention(1, 70, 4, 2, is_causal=True))["attention"] == 4 * 2
