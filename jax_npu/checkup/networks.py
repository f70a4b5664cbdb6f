"""Small networks, as cases. They have the patterns that no single op's case shows."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_npu.checkup.cases import Case


def _perceptron(w: Any, x: Any) -> Any:
    for layer in w[:-1]:
        x = jax.nn.silu(x @ layer + layer[0])
    return x @ w[-1]


def _residual_convolutions(w: Any, x: Any) -> Any:
    for kernel in w:
        x = jax.nn.relu(x + lax.conv(x, kernel / 4, (1, 1), "SAME"))
    pooled = lax.reduce_window(x, -jnp.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID").mean((2, 3))
    return pooled @ w[0, :, :, 0, 0]


def _transformer_block(w: Any, x: Any) -> Any:
    w = w / 2
    q, k, v = ((jax.nn.standardize(x) @ w[i]).reshape(1, -1, 4, 16) for i in range(3))
    x = x + jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ w[3]
    return x + jax.nn.gelu(jax.nn.standardize(x) @ w[4]) @ w[5]


def _recurrent(w: Any, x: Any) -> Any:
    return lax.scan(lambda state, row: (jnp.tanh(state @ w / 2 + row) @ w / 2, None), x[0], x)[0]


NETWORKS = [
    Case("network", "perceptron", _perceptron, (3, 64, 64), (8, 64)),
    Case("network", "convolutions", _residual_convolutions, (3, 16, 16, 3, 3), (1, 16, 32, 32)),
    Case("network", "transformer", _transformer_block, (6, 64, 64), (1, 32, 64)),
    Case("network", "recurrent", _recurrent, (64, 64), (6, 4, 64)),
]
