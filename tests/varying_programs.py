"""Random functions of arrays whose shapes vary.

Each step takes a float array of rank 3, whose axes have been shuffled, and gives another. Its choices come from the
seed and never from a shape, so a symbolic trace and a concrete one are of the same program.
"""

import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

NWC = "NWC", "WIO", "NWC"


def whole(x):
    """Small integers with many ties, which no rounding error is likely to move."""
    return jnp.floor(3 * jnp.sin(x) + 0.377).astype(jnp.int32)


def weights(*shape):
    return jnp.sin(sum((i + 1.3) * lax.broadcasted_iota(jnp.float32, shape, i) for i in range(len(shape))) + 1)


def some_slice(r):
    ends = [None, None, None, 1, 2, -1, -2, 5]
    return slice(r.choice(ends), r.choice(ends), r.choice([1, 1, 1, 2, 3, -1, -2]))


def some_padding(r):
    return r.choice(["SAME", "VALID", "SAME_LOWER", [(r.randint(0, 2), r.randint(0, 2))]])


def typed(x, r):
    dtype = r.choice([jnp.int32, jnp.int8, jnp.uint8, jnp.uint32, bool, jnp.bfloat16, jnp.float16, jnp.complex64])
    return (whole(x) + 3 if dtype in (jnp.uint8, jnp.uint32) else whole(x)).astype(dtype)


def reduced(x, r):
    function = r.choice([jnp.sum, jnp.mean, jnp.max, jnp.min, jnp.prod, jnp.var, jax.nn.logsumexp, jnp.nanmean])
    return function(jnp.tanh(x), axis=r.choice([1, (0, 1), (0, 1, 2)]), keepdims=True) + r.choice([0, x])


def reduced_in_a_type(x, r):
    x = typed(x, r)
    functions = [jnp.any, jnp.all, jnp.count_nonzero]
    if x.dtype != jnp.complex64:
        functions += [jnp.max, jnp.min, jnp.argmax, jnp.argmin]
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        functions += [jnp.sum, jnp.bitwise_and.reduce, jnp.bitwise_or.reduce, jnp.bitwise_xor.reduce]
    return r.choice(functions)(x, axis=1, keepdims=True)


def attended(x, r):
    return jax.nn.dot_product_attention(*[x[:, :, None]] * 3, scale=0.7, is_causal=r.random() < 0.5)[:, :, 0]


def convolved(x, r):
    kernel, stride = weights(r.randint(1, 3), x.shape[2], 2), [r.randint(1, 3)]
    if r.random() < 0.25:
        return lax.conv_transpose(x, kernel, stride, r.choice(["SAME", "VALID"]))
    padding = r.choice([some_padding(r), some_padding(r), [(-1, 2)]])
    stride = [1] if padding == [(-1, 2)] else stride  # With both, XLA:CPU of JAX 0.10 may give garbage.
    return lax.conv_general_dilated(x, kernel, stride, padding, None, [r.randint(1, 2)], NWC)


def kernel_gradient(x, r):
    stride, padding = [r.randint(1, 2)], some_padding(r)
    loss = lambda kernel: jnp.sin(lax.conv_general_dilated(x, kernel, stride, padding, None, None, NWC)).sum()  # noqa: E731
    return jax.grad(loss)(weights(2, x.shape[2], 2))


def pooled(x, r):
    first, function = r.choice([(0.0, lax.add), (-np.inf, lax.max), (np.inf, lax.min)])
    padding = r.choice(["SAME", "VALID", [(0, 0), (1, 1), (0, 0)]])
    return lax.reduce_window(x, first, function, (1, r.randint(2, 3), 1), (1, r.randint(1, 3), 1), padding)


def gathered(x, r):
    indices, mode = 2 * whole(x), r.choice(["clip", "fill"])
    if r.random() < 0.5:
        return jnp.take_along_axis(x, indices, 1, mode=mode, fill_value=2)
    return x.at[:, indices.sum((0, 1)).astype(r.choice([jnp.int8, jnp.int32]))].get(mode=mode, fill_value=2)


def scattered(x, r):
    """Equal indices get equal updates, since the order of writes is not defined."""
    name, mode = r.choice(["set", "add", "max", "min", "subtract"]), r.choice(["clip", "drop"])
    target, indices = r.choice([x, weights(x.shape[0], 4, x.shape[2])]), 2 * whole(x.sum((0, 2)))
    updates = jnp.broadcast_to(x.mean(1, keepdims=True), x.shape) if name == "set" else x
    if r.random() < 0.5:
        return getattr(target.at[:, indices], name)(updates, mode=mode)
    return jax.vmap(lambda row, i, new: getattr(row.at[i], name)(new, mode=mode))(target, whole(x[..., 0]), updates)


def written(x, r):
    part = some_slice(r)
    return getattr(x.at[:, part], r.choice(["set", "add"]))(jnp.cos(x[:, part]))


def scanned(x, r):
    step = lambda h, row: (jnp.tanh(h + row), h * row)  # noqa: E731
    last, rows = lax.scan(step, x.sum(0), x, reverse=r.random() < 0.5, unroll=r.randint(1, 2))
    return rows + last


def halved(x, r):
    loop = lambda x: lax.while_loop(lambda x: ~(jnp.abs(x).sum() < 0.77), lambda x: x / 2, x)  # noqa: E731
    return r.choice([loop, jax.vmap(loop)])(jnp.nan_to_num(jnp.tanh(lax.stop_gradient(x)))) + x


def drawn(x, r):
    key = jax.random.key(r.randrange(9))
    keys = jax.random.split(key, x.shape[0])
    return r.choice(
        [
            lambda: x + jax.random.normal(key, x.shape),
            lambda: x * jax.random.bernoulli(key, 0.5, x.shape[1:]),
            lambda: x + jax.vmap(lambda key: jax.random.uniform(key, x.shape[1:]))(keys[::-1]),
            lambda: x + jax.random.categorical(key, x, 1)[:, None],
            lambda: x + jax.vmap(jax.random.uniform)(jnp.concatenate([keys[1:], keys[:1]]))[:, None, None],
        ]
    )()


def solved(x, r):
    matrices = jnp.tanh(x.mean((1, 2)))[:, None, None] * weights(2, 2) + 3 * jnp.eye(2)
    return jnp.linalg.solve(matrices, jnp.stack([x.sum(2), x.mean(2)], 1))


def with_a_custom_gradient(x, r):
    function = jax.custom_vjp(lambda x: x - x.mean(1, keepdims=True))
    function.defvjp(lambda x: (function(x), x), lambda x, cotangent: (cotangent[:, ::-1] / x.shape[1],))
    return function(x)


def merged_and_back(x, r):
    inner = r.choice([reduced, STEPS["softmax"], STEPS["cumulative"], STEPS["reverse"], STEPS["positions"]])
    flat = x.reshape(1, x.shape[0] * x.shape[1], x.shape[2])
    return (flat + inner(flat, r)).reshape(x.shape)


def framed(x, r):
    count = x.shape[1] // 2
    if r.random() < 0.5:
        return x[:, : 2 * count].reshape(x.shape[0], count, 2 * x.shape[2])
    return x[:, 2 * jnp.arange(count)[:, None] + jnp.arange(2)].sum(2)


STEPS = {
    "elementwise": lambda x, r: r.choice([jax.nn.gelu, jnp.cos, jax.nn.relu, jax.nn.softplus])(x + 0.1),
    "size": lambda x, r: x / (x.shape[1] + 1) + x.size % 3 + (x.shape[1] - 1 == jnp.arange(x.shape[2])),
    "softmax": lambda x, r: r.choice([jax.nn.softmax, jax.nn.log_softmax])(x, r.choice([1, 1, (0, 1)])),
    "attention": attended,
    "einsum": lambda x, r: jnp.einsum(r.choice(["abc,adc->abd", "abc,abd->acd", "abc,dbc->adc"]), x, jnp.cos(x)),
    "triangle": lambda x, r: r.choice([jnp.tril, jnp.triu])(x, r.randint(-1, 1)),
    "positions": lambda x, r: x + weights(*x.shape),
    "one-hot": lambda x, r: jax.nn.one_hot(whole(x.sum(2)), x.shape[1]),
    "slice": lambda x, r: x[:, some_slice(r)],
    "index": lambda x, r: x[:, r.choice([0, -1, -2, x.shape[1] // 2])][:, None],
    "reverse": lambda x, r: jnp.flip(x, r.choice([1, (0, 1)])),
    "roll": lambda x, r: jnp.roll(x, r.choice([1, -2, whole(x.sum())]), 1),
    "join": lambda x, r: jnp.concatenate(r.choices([x, jnp.cos(x), x[:, 1:], x[:, :1]], k=r.randint(2, 3)), 1),
    "split": lambda x, r: r.choice(lax.split(x, (x.shape[1] // 2, x.shape[1] - x.shape[1] // 2), 1)),
    "repeat": lambda x, r: r.choice([lambda: jnp.tile(x, (1, 2, 1)), lambda: jnp.repeat(x, 2, 1)])(),
    "pad": lambda x, r: lax.pad(x, 0.5, [(0, 0, 0), (r.randint(-1, 2), r.randint(-1, 2), r.randint(0, 1)), (0, 0, 0)]),
    "pad to a multiple": lambda x, r: jnp.pad(x, [(0, 0), (0, -x.shape[1] % 3)[:: r.choice([1, -1])], (0, 0)]),
    "pad by a mode": lambda x, r: jnp.pad(x, [(0, 0), (1, 2), (0, 0)], r.choice(["edge", "reflect", "wrap", "mean"])),
    "merge": lambda x, r: x.reshape(x.shape[0] * x.shape[1], 1, x.shape[2]),
    "swap by a reshape": lambda x, r: x.reshape(x.shape[1], x.shape[0], x.shape[2]),
    "cumulative": lambda x, r: r.choice([lax.cumsum, lax.cumsum, lax.cummax])(x, 1, r.random() < 0.5),
    "cumulative of integers": lambda x, r: r.choice([lax.cumsum, lax.cummin])(whole(x), 1, r.random() < 0.5),
    "sort": lambda x, r: r.choice([jnp.sort, jnp.argsort])(whole(x), axis=1, descending=r.random() < 0.5),
    "top": lambda x, r: r.choice(lax.top_k(whole(x), r.randint(1, 2))),
    "median": lambda x, r: jnp.median(whole(x), 1, keepdims=True),
    "moves in a type": lambda x, r: STEPS[r.choice(["join", "reverse", "slice", "roll"])](typed(x, r), r).real,
    "dynamic slice": lambda x, r: lax.dynamic_slice_in_dim(x, whole(x.sum()), r.choice([1, x.shape[1] // 2]), 1),
    "dynamic update": lambda x, r: lax.dynamic_update_slice_in_dim(x, -x[:, some_slice(r)], whole(x.sum()), 1),
    "resize": lambda x, r: jax.image.resize(
        x, (x.shape[0], r.choice([3, 2 * x.shape[1]]), x.shape[2]), r.choice(["linear", "nearest", "cubic"])
    ),
    "map": lambda x, r: lax.map(lambda row: row - row.mean(0), x),
    "count": lambda x, r: x + lax.fori_loop(0, x.shape[0], lambda i, y: y / 2 + whole(x)[i], jnp.zeros(x.shape[1:])),
    "branch": lambda x, r: lax.cond(whole(x.sum()) > 0, lambda: x[::-1], lambda: x - x.mean(0)),
    "call": lambda x, r: r.choice([jax.jit, jax.checkpoint])(lambda y: y.sum(1, keepdims=True) / (1 + x.shape[1]))(x),
    "vmap": lambda x, r: jax.vmap(lambda row: r.choice([convolved, pooled, gathered, scanned])(row[None], r)[0])(x),
} | {
    step.__name__: step
    for step in (
        *(reduced, reduced_in_a_type, convolved, kernel_gradient, pooled, gathered, scattered, written, scanned),
        *(halved, drawn, solved, with_a_custom_gradient, merged_and_back, framed),
    )
}


class Program:
    """A function of x, with shape (b, t, 2), and of integers, with shape (u, t)."""

    def __init__(self, seed):
        self.seed, r = seed, random.Random(seed)
        self.steps = r.choices(list(STEPS), k=r.randint(1, 4))
        self.derivative = r.choice([None, None, None, "grad", "grad", "jvp"])
        if self.derivative == "jvp" and "with_a_custom_gradient" in self.steps:
            self.derivative = "grad"

    def __str__(self):
        return f"seed {self.seed}: {', '.join(self.steps)}; derivative: {self.derivative}"

    def __call__(self, x, integers):
        def composed(x):
            r = random.Random(-self.seed)
            if r.random() < 0.3:
                x = jnp.einsum("btc,ut->btu", x, weights(5)[integers])
            for name in self.steps:
                x = STEPS[name](x.transpose(r.sample(range(3), 3)), r).astype(x.dtype)
            return x

        if self.derivative == "grad":
            return jax.value_and_grad(lambda x: jnp.sin(composed(x)).sum())(x)
        return jax.jvp(composed, [x], [jnp.cos(x)]) if self.derivative else composed(x)
