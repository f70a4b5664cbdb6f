"""Small programs that have each kind of work which `to_openvino` adds to a region."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_npu

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32) / 2


W, TABLE, KERNEL = normal(32, 32) / 3, normal(40, 32), normal(3, 3, 3, 16)
IDS = np.arange(16, dtype=np.int32)


def look_up_and_pool(ids, mask):
    mean = (jnp.take(TABLE, ids, axis=0) @ W * mask[:, None]).sum(0) / jnp.maximum(mask.sum(), 1e-9)
    return mean / jnp.maximum(jnp.linalg.norm(mean), 1e-12)


def padding_mask(x, mask):
    return jax.nn.softmax(x @ W @ x.T + (1.0 - mask) * jnp.finfo(np.float32).min) @ x


def cache(keys, x, position):
    keys = lax.dynamic_update_slice(keys, x @ W, (position, 0))
    return jax.nn.softmax(jnp.where(position >= IDS, x @ keys.T, -1e9)) @ keys, keys


def angles(x, position):
    return x * jnp.sin((position + 1000) * 0.9 ** np.arange(32, dtype=np.float32)) @ W


def frame(pixels):
    layout = "NHWC", "HWIO", "NHWC"
    features = lax.conv_general_dilated(pixels / 255 - 0.5, KERNEL, (1, 1), "SAME", dimension_numbers=layout)
    return jax.nn.relu(features).mean((1, 2))


PROGRAMS = {
    "look-up-and-pool": (look_up_and_pool, IDS, np.ones(16, np.float32)),
    "padding-mask": (padding_mask, normal(16, 32), np.ones(16, np.int32)),
    "cache": (cache, normal(16, 32), normal(1, 32), 3),
    "angles": (angles, normal(4, 32), 3),
    "frame": (frame, RANDOM.integers(0, 256, (1, 8, 8, 3), np.uint8)),
    "argmax": (lambda x: (x @ W).argmax(-1), normal(4, 32)),
    "top-k": (lambda x: lax.top_k(x @ W, 3), normal(4, 32)),
    "large-integers": (lambda n: (jnp.maximum(n * 100_003, 70_001) + 2**24 + 1) & 7, IDS),
    "quotients": (lambda n: lax.div(n * 9 - 7, 3), IDS),
    "counts": (lambda n: jnp.cumsum(n * 4099) * (n > 0), IDS),
}


def exported_programs():
    for name, (function, *examples) in PROGRAMS.items():
        yield f"exported-{name}", partial(jax_npu.to_openvino, function, None, *examples)
