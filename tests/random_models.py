"""Composes realistic layers into a model, the same one for the same seed."""

import random
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

BATCH, TOKENS, WIDTH, HEADS = 3, 6, 16, 2


def rms(x, epsilon=1e-6):
    wide = x.astype(jnp.float32)
    return (wide * lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + epsilon)).astype(x.dtype)


def centred(x, axes=-1):
    return (x - x.mean(axes, keepdims=True)) / jnp.sqrt(x.var(axes, keepdims=True) + 1e-5)


def rotate(x, first):
    angles = jnp.outer(first + jnp.arange(TOKENS, dtype=jnp.float32), 1e4 ** -(jnp.arange(4) / 4))[:, None]
    cos, sin, (a, b) = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype), jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def attention(p, x, masking, position=None):
    q, k, v = ((rms(x) @ w).reshape(-1, TOKENS, HEADS, WIDTH // HEADS) for w in (p["u"], p["v"], p["u"].T))
    q, k = (q, k) if position is None else (rotate(q, position), rotate(k, position))
    if masking is None:
        mixed = jax.nn.dot_product_attention(q, k[:, :, :1], v[:, :, :1], is_causal=True)
    else:
        weights = jax.nn.softmax(masking(jnp.einsum("bqhd,bkhd->bhqk", q, k) / 3, np.tri(TOKENS, dtype=bool)))
        mixed = jnp.einsum("bhqk,bkhd->bqhd", weights, v)
    return x + mixed.reshape(x.shape)


def convolve(p, x):
    kernel = jnp.stack([p["u"], p["v"], p["u"].T]) / 2
    return lax.conv_general_dilated(x, kernel, (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC")) + p["b"]


def recur(p, x):
    def step(h, row):
        gate = jax.nn.sigmoid(row @ p["u"] + p["b"])
        return (gate * h + (1 - gate) * jnp.tanh(h @ p["v"] + row),) * 2

    return lax.scan(step, jnp.zeros_like(x[:, 0]), rms(x).swapaxes(0, 1))[1].swapaxes(0, 1)


def forecast(p, x):
    mean, deviation = x.mean(1, keepdims=True), jnp.sqrt(x.var(1, keepdims=True) + 1e-5)
    return (x - mean) / deviation @ p["u"] * deviation + mean


def dense(activation):
    return lambda p, x: activation(x @ p["u"] + p["b"])


# Each takes its own weights and an array of (batch, TOKENS, WIDTH), and gives another such array.
SMOOTH = {
    "dense": dense(lambda y: y),
    "gelu": dense(jax.nn.gelu),
    "exact-gelu": dense(lambda y: jax.nn.gelu(y, approximate=False)),
    "silu": dense(jax.nn.silu),
    "softplus": dense(jax.nn.softplus),
    "tanh": lambda p, x: jnp.tanh(rms(x) @ p["u"]),
    "log1p": dense(lambda y: jnp.log1p(y * y)),
    "log-softmax": lambda p, x: jax.nn.log_softmax(rms(x) @ p["u"]),
    "swiglu": lambda p, x: x + (jax.nn.silu(rms(x) @ p["u"]) * (rms(x) @ p["v"])) @ p["u"].T,
    "sandwich": lambda p, x: x + rms(jax.nn.gelu(rms(x) @ p["u"]) @ p["v"]) * (1 + 30 * p["g"]),
    "post-norm": lambda p, x: centred(x + jax.nn.gelu(x @ p["u"]) @ p["v"]) * p["g"] + p["b"],
    "layer-norm": lambda p, x: (centred(x) * p["g"] + p["b"]) @ p["u"],
    "standardize": lambda p, x: jax.nn.standardize(x, algorithm="stable") @ p["u"],
    "group-norm": lambda p, x: centred((x @ p["u"]).reshape(-1, TOKENS, 4, 4), (1, 3)).reshape(x.shape),
    "batch-norm": lambda p, x: (convolve(p, x) - p["b"]) * lax.rsqrt(p["g"] + 1e-3),
    "unit-length": lambda p, x: (y := x @ p["u"]) / jnp.maximum(jnp.linalg.norm(y, axis=-1, keepdims=True), 1e-12),
    "euler": lambda p, x: x + 1e-3 * jnp.tanh(rms(x) @ p["u"]),
    "excite": lambda p, x: x * jax.nn.sigmoid(rms(x).mean(1, keepdims=True) @ p["u"]),
    "cumsum": lambda p, x: jnp.cumsum(x @ p["u"], 1) / 2,
    "convolve": convolve,
    "recur": recur,
    "forecast": forecast,
    "grouped-attention": lambda p, x: attention(p, x, None),
    "rotary-attention": lambda p, x: attention(p, x, None, position=5000),
    "attention-where": lambda p, x: attention(p, x, lambda s, keep: jnp.where(keep, s, jnp.finfo(s.dtype).min)),
    "attention-added": lambda p, x: attention(p, x, lambda s, keep: s + jnp.where(keep, 0, -1e9).astype(s.dtype)),
    "attention-capped": lambda p, x: attention(p, x, lambda s, keep: jnp.where(keep, 5 * jnp.tanh(s / 5), -jnp.inf)),
}
# The gradients of these jump, and rounding may tip them.
KINKED = {
    "relu": dense(jax.nn.relu),
    "leaky-relu": dense(jax.nn.leaky_relu),
    "selu": dense(jax.nn.selu),
    "hard-swish": dense(jax.nn.hard_swish),
    "max-pool": lambda p, x: lax.reduce_window(x @ p["u"], -jnp.inf, lax.max, (1, 2, 1), (1, 1, 1), "SAME"),
    "sort": lambda p, x: jnp.sort(x @ p["u"], 1),
}
LAYERS = SMOOTH | KINKED

TARGET = np.cos(np.arange(BATCH * TOKENS * WIDTH, dtype=np.float32)).reshape(BATCH, TOKENS, WIDTH)
LABELS = np.arange(BATCH * TOKENS).reshape(BATCH, TOKENS) % WIDTH
IDS = 30001 + LABELS[..., None].astype(np.float32)


def masked_mean(y, mask):
    return (y * mask[..., None]).sum(1) / mask.sum(1, keepdims=True)


def gram(y):
    rows = rms(y).reshape(-1, WIDTH)
    return rows @ rows.T + 0.01 * np.eye(len(rows), dtype=np.float32)


def update_rows(y, batch):
    table = batch["x"].astype(jnp.float32).reshape(-1, WIDTH).at[LABELS[0]].add(-1e-4 * y[0])
    return table / jnp.maximum(1, jnp.linalg.norm(table, axis=1, keepdims=True))


# Each takes the last layer's result in f32, and the batch.
ENDINGS = {
    "none": lambda y, batch: y,
    "offset": lambda y, batch: y * 0.02 + 48.85,
    "input-added": lambda y, batch: batch["x"] + 1e-3 * y,
    "sigmoid": lambda y, batch: jax.nn.sigmoid(y + 8),
    "softmax": lambda y, batch: jax.nn.softmax(y),
    "last-token": lambda y, batch: jnp.tanh(y + 3)[:, -1],
    "sum-of-squares": lambda y, batch: ((y - TARGET) ** 2).sum((1, 2)) + 1e3,
    "log-likelihood": lambda y, batch: (TARGET * y - jax.nn.softplus(y)).sum(),
    "masked-mean": lambda y, batch: masked_mean(y, batch["mask"]),
    "pooled-head": lambda y, batch: masked_mean(y, batch["mask"]) @ TARGET[0].T,
    "log-of-softmax": lambda y, batch: jnp.log(jax.nn.softmax(4 * y) + 1e-12),
    "log-of-power": lambda y, batch: jnp.log(jnp.maximum((1e-4 * y) ** 2 @ TARGET[0].T ** 2, 1e-20)),
    "ids": lambda y, batch: jnp.concatenate([IDS, y], -1),
    "rows": update_rows,
    "cholesky": lambda y, batch: jnp.linalg.cholesky(gram(y)),
    "solve": lambda y, batch: jnp.linalg.solve(gram(y), TARGET.reshape(-1, WIDTH)),
}
FACTORISATIONS = ("cholesky", "solve")  # They magnify the rounding of activations, and no check follows them.
BEYOND_HALF = ("log-of-power",)  # The operands of its dot underflow, so even an ordinary batch may fall back.


def cross_entropy(y, batch):
    logits = rms(y) @ TARGET.reshape(-1, WIDTH)[:WIDTH] / 4 + batch["margin"] * jax.nn.one_hot(LABELS, WIDTH)
    losses = -jnp.take_along_axis(jax.nn.log_softmax(logits), LABELS[..., None], -1)
    return masked_mean(losses, batch["mask"]).mean()


# The gradients of these shrink from call to call.
LOSSES = {
    "linear": lambda y, batch: batch["weight"] * (y * TARGET).sum(),
    "squares": lambda y, batch: batch["weight"] * masked_mean((y - TARGET) ** 2, batch["mask"]).mean(),
    "cross-entropy": cross_entropy,
}


@dataclass(frozen=True)
class Model:
    seed: int
    layers: tuple[str, ...]
    transforms: tuple[str, ...]
    dtype: str
    ending: str

    @staticmethod
    def of(seed):
        choose = random.Random(seed)
        layers = tuple(choose.choices(sorted(LAYERS), k=choose.randint(1, 3)))
        transforms = tuple(name for name in ("scan", "vmap", "grad") if choose.random() < 0.3)
        dtype = choose.choice(["float32", "float32", "bfloat16"])
        return Model(
            seed, layers, transforms, dtype, choose.choice(sorted(LOSSES if "grad" in transforms else ENDINGS))
        )

    @property
    def jumps(self):
        return "grad" in self.transforms and not KINKED.keys().isdisjoint(self.layers)

    def params(self):
        numbers, stack = np.random.default_rng(self.seed), (2,) * ("scan" in self.transforms)

        def layer():
            u, v = numbers.standard_normal((2, *stack, WIDTH, WIDTH)) / WIDTH**0.5
            b, g = numbers.standard_normal((*stack, WIDTH)) / 4, numbers.uniform(0.5, 1.5, (*stack, WIDTH))
            return {"u": u, "v": v, "b": b, "g": g}

        return jax.tree.map(lambda x: x.astype(jnp.dtype(self.dtype)), [layer() for _ in self.layers])

    def batches(self):
        """An ordinary batch, and then others of another scale and offset, with more tokens and smaller gradients."""
        numbers = np.random.default_rng([self.seed, 1])
        for call in range(4):
            scale = 10 ** numbers.uniform(-3, 3) if call else 1
            offset = scale * numbers.choice([0, 0, 3, 300]) if call else 0
            x = offset + scale * numbers.standard_normal((BATCH, TOKENS, WIDTH))
            mask = np.arange(TOKENS) <= numbers.integers(1, call + 3, (BATCH, 1))
            weight, margin = np.float32(1e-3**call), np.float32(3 * call)
            yield {"x": x.astype(jnp.dtype(self.dtype)), "mask": mask, "weight": weight, "margin": margin}

    def __call__(self, params, batch):
        def ended(params):
            return (ENDINGS | LOSSES)[self.ending](self._batched(params, batch["x"]).astype(jnp.float32), batch)

        if "grad" not in self.transforms:
            return jnp.atleast_1d(ended(params))
        return jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(jax.grad(ended)(params))])[None]

    def _batched(self, params, x):
        if "vmap" in self.transforms:
            return jax.vmap(lambda sample: self._stacked(params, sample[None])[0])(x)
        return self._stacked(params, x)

    def _stacked(self, params, x):
        if "scan" in self.transforms:
            return lax.scan(lambda h, block: (self._block(block, h), None), x, params)[0]
        return self._block(params, x)

    def _block(self, params, x):
        for name, weights in zip(self.layers, params, strict=True):
            x = LAYERS[name](weights, x)
        return x
