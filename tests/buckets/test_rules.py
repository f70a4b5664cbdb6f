"""Each rule gives the unpadded result, although all the padding holds NaN."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_npu
from jax_npu.buckets import arguments, sizes
from support import normal

W, KERNEL, TABLE = normal(4, 4), normal(3, 4, 4), normal(16, 4)
SIZES = {"b": (3,), "t": (12,)}


@pytest.fixture(autouse=True)
def poisoned(monkeypatch):
    def padded(x, shape):
        return np.pad(x, [(0, new - old) for new, old in zip(shape, x.shape, strict=True)], constant_values=np.nan)

    monkeypatch.setattr(arguments, "padded", padded)


def convolved(x, stride=1, padding="SAME", kernel=KERNEL):
    return lax.conv_general_dilated(x, kernel, [stride], padding, dimension_numbers=("NWC", "WIO", "NWC"))


def pooled(x):
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 1), (1, 2, 1), "SAME")


def scanned(x, reverse=False):
    return lax.scan(lambda h, row: (jnp.tanh(h @ W + row),) * 2, x[:, 0], x.swapaxes(0, 1), reverse=reverse)


def halved_until_small(x):
    return lax.while_loop(lambda x: ~(jnp.abs(x).max() < 0.1), lambda x: x / 2, x)


def attended(x):
    return jax.nn.dot_product_attention(*[x.reshape(*x.shape[:2], 2, 2)] * 3)


def windowed(x):
    distance = jnp.arange(x.shape[1])[:, None] - jnp.arange(x.shape[1])
    return jax.nn.softmax(jnp.where(abs(distance) < 2, x @ x.mT, -jnp.inf)) @ x


def gradient(function):
    return jax.grad(lambda x: jnp.sin(jax.tree.leaves(function(x))[-1]).mean())


PROGRAMS = {
    "reductions": lambda x: (x.mean(1), x.var((0, 1)), x.max(0), x.argmin(1), (x > -9).all(), x.prod(1)),
    "attention": attended,
    "sliding window": lambda x: (windowed(x), gradient(windowed)(x)),
    "local attention": lambda x: jax.nn.dot_product_attention(*[x[:, :, None]] * 3, local_window_size=(2, 1)),
    "log-softmax": lambda x: jax.nn.log_softmax(x, 1),
    "strided convolution": lambda x: convolved(convolved(x, 2), 2).mean(1),
    "two spellings of a half": lambda x: convolved(x, 2) + convolved(x, 2, [(1, 1)]) + x[:, ::2],
    "two spellings of a quarter": lambda x: convolved(convolved(x, 2), 2, [(1, 1)]) + convolved(x, 4),
    "valid convolution": lambda x: convolved(x, 2, "VALID"),
    "transposed convolution": lambda x: lax.conv_transpose(x, KERNEL, [2], "SAME"),
    "pool": pooled,
    "pools with other ends": lambda x: [
        lax.reduce_window(x, jnp.inf, lax.min, (1, 3, 1), (1, 2, 1), [(0, 0), ends, (0, 0)], None, (1, spacing, 1))
        for ends, spacing in [((1, 1), 1), ((0, 2), 1), ((3, 4), 1), ((-1, 2), 1), ((1, 2), 2)]
    ],
    "positions": lambda x: x + jnp.asarray(TABLE)[: x.shape[1]] + jnp.take(TABLE, jnp.arange(x.shape[1]), 0),
    "ends": lambda x: (x[:, -1], x[-1], x[:, ::-1], x[:, 1:] - x[:, :-1], x[:, ::2], x[:, -2:]),
    "joins": lambda x: (jnp.concatenate([x, x[:, :1], x], 1), jnp.tile(x, (2, 2, 1)), jnp.roll(x, 1, 1)),
    "pads": lambda x: (jnp.pad(x, ((1, 0), (1, 2), (0, 0))), jnp.pad(x, ((0, 0), (0, -x.shape[1] % 4), (0, 0)))),
    "merged axes": lambda x: (y := x.reshape(-1, 4) @ W, y.mean(0), y.reshape(x.shape), jnp.arange(y.shape[0])),
    "counted merged axes": lambda x: (x.reshape(-1, 4).cumsum(0), x.swapaxes(0, 1).ravel().argmax()),
    "order": lambda x: (jnp.sort(x, 1), lax.top_k(x.swapaxes(1, 2), 2), lax.cumsum(x, 1, reverse=True)),
    "indices": lambda x: (x[:, np.array([1, 9])], jnp.take(x, np.array([9]), 1, fill_value=7), x.at[:, 9].add(1)),
    "writes": lambda x: (jnp.ones((3, 16, 4)).at[: x.shape[0], : x.shape[1]].set(x), x.at[:, -1].set(0)),
    "updates": lambda x: lax.dynamic_update_slice(jnp.ones((3, 14, 4)), x, (0, 5, 0)),
    "scans": lambda x: (scanned(x), scanned(x, reverse=True)),
    "loops": lambda x: (halved_until_small(x), jax.vmap(halved_until_small)(x)),
    "branch": lambda x: lax.cond(x.sum() > 0, lambda: x.mean(1), lambda: x[:, -1]),
    "dropout": lambda x: x * jax.random.bernoulli(jax.random.key(0), 0.5, x.shape),
    "gradient of attention": gradient(jax.checkpoint(attended)),
    "gradient of a pool": gradient(lambda x: pooled(convolved(x))),
    "gradient of a scan": gradient(scanned),
    "gradient of a kernel": lambda x: gradient(lambda kernel: convolved(x, kernel=kernel))(KERNEL),
    "gradient of a table": lambda x: gradient(lambda table: table[(x[..., 0] > 0) * 3] * x)(jnp.asarray(TABLE)),
    "gradient of a strided kernel": lambda x: gradient(lambda k: convolved(convolved(x, 2, kernel=k), 2))(KERNEL),
    "tangent of a pool": lambda x: jax.jvp(pooled, [x], [x * x]),
    "global pool": lambda x: lax.reduce_window(x, 0.0, lax.add, *[(1, x.shape[1], 1)] * 2, "VALID"),
    "solve": lambda x: jnp.linalg.solve(x.mT @ x + jnp.eye(4), x.mT),
    "search": lambda x: jnp.searchsorted(jnp.arange(-2.0, 2.0), x),
    "a size as a number": lambda x: (x[:, x.shape[1] // 2] * x.shape[1] ** -0.5, x.shape[1] != np.arange(9)),
    "equality inside JAX": lambda x: jnp.array_equal(x[0, :, 0] * 0, jnp.zeros(7)),
    "a divisor of 0": lambda x: (jnp.exp(x - x.max(1, keepdims=True)) / (x[:, :1] - x[:, :1]) ** 2).sum(1),
    "an empty softmax": lambda x: jax.nn.softmax(x[:, 7:], 1).sum(1),
    "a branch on equality": lambda x: x + 1 if x.shape[1] % 2 or x.shape[0] == 1 else x,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_result_is_the_unpadded_one(name):
    bucketed = jax_npu.bucket(PROGRAMS[name], ("b, t, _",), SIZES)
    for shape in (2, 7, 4), (1, 10, 4):
        x = normal(*shape)
        results, expected = bucketed(x), jax.jit(PROGRAMS[name])(x)
        assert jax.tree.map(jax.typeof, results) == jax.tree.map(jax.typeof, expected)
        for result, right in zip(*map(jax.tree.leaves, (results, expected)), strict=True):
            np.testing.assert_allclose(result, right, rtol=1e-4, atol=1e-5, equal_nan=False)


def test_the_length_after_seven_strides():
    def encoded(x):
        for _ in range(7):
            x = convolved(x, 2, "VALID") / 3
        return x

    x = normal(1, 700, 4)
    np.testing.assert_allclose(jax_npu.bucket(encoded, ("_, t, _",))(x), jax.jit(encoded)(x), rtol=1e-4, atol=1e-5)


def test_quotients_of_sizes_keep_their_values():
    def quotients(x):
        t, terms = x.shape[0], [(a, c, d) for a in (-4, -1, 1, 6) for c in (-5, 0, 3) for d in (2, 4, -3)]
        return [jnp.asarray(((a * t + c) // d + c) // 2) for a, c, d in terms]

    bucketed = jax_npu.bucket(quotients, ("t",), {"t": (12,)})
    for x in map(normal, range(1, 13)):
        np.testing.assert_array_equal(bucketed(x), quotients(x))


def test_a_scan_has_no_effect_for_the_padding():
    seen = []

    def logged(x):
        return lax.map(lambda row: jax.debug.callback(lambda row: seen.append(float(row)), row), x)

    jax_npu.bucket(logged, ("t",), {"t": (8,)})(np.arange(3, dtype=np.float32))
    jax.effects_barrier()
    assert sorted(seen) == [0, 1, 2]


def test_a_size_has_64_bits_where_integers_do():
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        assert jax_npu.bucket(lambda x: jnp.asarray(x.shape[0] ** 4), ("t",))(np.ones(1000)) == 10**12


@pytest.mark.parametrize(
    "formula", ["floordiv(a*b, -2)", "mod(a + b, -7)", "floordiv(a - 9, b - 5)", "max(a - b, 3)^2 - a", "mod(- a, b)"]
)
def test_the_bounds_of_a_huge_range_hold_its_values(formula, monkeypatch):
    limits = {"a": 20, "b": 11}
    values = sizes.all_values_of(formula, limits)
    monkeypatch.setattr(sizes, "_MOST_COMBINATIONS", 0)
    low, high = sizes._bounds.__wrapped__(formula, tuple(limits.items()))
    assert low <= values.min() and values.max() <= high


def test_the_gradient_of_a_convolution_without_results():
    def function(x):
        return jax.grad(lambda kernel: convolved(x, 1, "VALID", kernel).sum())(KERNEL)

    bucketed = jax_npu.bucket(function, ("_, t, _",), {"t": (2, 8)})
    np.testing.assert_array_equal(bucketed(normal(1, 1, 4)), np.zeros_like(KERNEL))


def test_a_negative_padding_at_a_bucket_that_xla_gets_wrong():
    bucketed = jax_npu.bucket(lambda x: convolved(x, 3, [(-1, 2)], KERNEL[:2]), ("_, t, _",), {"t": (8,)})
    x = normal(2, 7, 4)
    expected = convolved(x[:, 1:], 3, [(0, 2)], KERNEL[:2])
    np.testing.assert_allclose(bucketed(x), expected, rtol=1e-4, atol=1e-5)
