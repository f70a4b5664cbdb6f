"""A rewrite is exact, up to rounding, or it does not fire."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_npu
from support import check, into_a_dot, normal

EYE = np.eye(16, dtype=np.float32)
LOWEST = np.finfo(np.float32).min


def each(table):
    return pytest.mark.parametrize("function", table.values(), ids=table)


def around(*points):
    return np.float32([point + np.linspace(-0.02, 0.02, 17)[:16] for point in points])


def between_dots(function, x, **options):
    return check(lambda w, x: into_a_dot(function(x @ w)), jax_npu.freeze(EYE), x, **options)


ALMOST_ACTIVATIONS = {
    "far-bump": (lambda y: jax.nn.softplus(y) + 500 * jnp.exp(-((y - 656.3) ** 2)), 656.3),
    "narrow-bump": (lambda y: jax.nn.relu(y) + jnp.exp(-((300 * (y - 1.03)) ** 2)), 1.03),
    "tent": (lambda y: jax.nn.relu(y) + jax.nn.relu(1 - 100 * jnp.abs(y - 2.03)), 2.03),
    "two-steps": (lambda y: jax.nn.sigmoid(y) + jnp.tanh(3e3 * (y - 1.02)) - jnp.tanh(3e3 * (y - 1.04)), 1.03),
    "gain": (lambda y: jax.nn.silu(y) * (1 + jnp.exp(-((y - 40.5) ** 2) * 100)), 40.5),
    "window": (lambda y: jnp.where(jnp.abs(y - 0.53) < 0.011, 0, jax.nn.relu(y)), 0.53),
    "one-point": (lambda y: jnp.where(y > 0, y, jnp.where(y < 0, 0.0, 5.0)), 0),
    "threshold": (lambda y: jnp.where(y > 0.011, y, 0), 0),
    "far-cap": (lambda y: jnp.minimum(jax.nn.gelu(y), 3e4), 4e4),
    "steep-leak": (lambda y: jnp.maximum(y, 2 * y), 0),
    "negative-leak": (lambda y: jnp.maximum(y, -2 * y), 0),
    "crossed-clip": (lambda y: jnp.minimum(jnp.maximum(y, 2), 1), 0),
    "crossed-clip-reversed": (lambda y: jnp.maximum(jnp.minimum(y, 1), 2), 0),
}


@pytest.mark.parametrize(("function", "where"), ALMOST_ACTIVATIONS.values(), ids=ALMOST_ACTIVATIONS)
def test_what_differs_from_an_activation_in_one_place_is_kept(function, where):
    between_dots(function, around(where, where), host_ops=[], tolerance=1e-3)


def test_openvino_takes_no_near_miss_for_a_gelu():
    between_dots(lambda y: 0.5 * y * (1 + jnp.tanh(0.805 * (y + 0.044715 * y**3))), around(-1.5, 1.5), host_ops=[])


ACTIVATIONS = {
    "gelu-tanh": jax.nn.gelu,
    "gelu-erfc": lambda y: jax.nn.gelu(y, approximate=False),
    "gelu-erf": lambda y: y * (lax.erf(y / 2**0.5) + 1) / 2,
    "gelu-fast": lambda y: 0.5 * y * (1 + jnp.tanh(y * 0.7978845608 * (1 + 0.044715 * y * y))),
    "gelu-sigmoid": lambda y: y * jax.nn.sigmoid(1.5957691216 * (y + 0.044715 * y**3)),
    "swish-jax": jax.nn.silu,
    "swish-quick": lambda y: y * jax.nn.sigmoid(1.702 * y),
    "mish-jax": jax.nn.mish,
    "hsigmoid-scaled-first": lambda y: jnp.clip(y * (1 / 6) + 0.5, 0, 1),
    "relu-abs": lambda y: (y + jnp.abs(y)) / 2,
    "elu-celu": jax.nn.celu,
}


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_is_recognised_with_its_constants_rounded(name, dtype):
    arguments = jax_npu.freeze(EYE.astype(dtype)), normal(4, 16).astype(dtype)
    (region,) = jax_npu.explain(lambda w, x: ACTIVATIONS[name](x @ w) @ w, *arguments).to_dict()["regions"]
    assert set(region["ops"]) - {"reduce_mean", "reshape"} == {"matmul", name.partition("-")[0]}  # But for a NaN check.


TIES = {
    "even-low": lambda y: jnp.clip(jnp.round(y / 2), -128, 127) * 2,
    "odd-low": lambda y: jnp.clip(jnp.round(y / 2), -127, 127) * 2,
    "odd-zero-after": lambda y: (jnp.clip(jnp.round(y / 2) + 7, 0, 255) - 7) * 2,
    "odd-zero-before": lambda y: (jnp.clip(jnp.round(y / 2 + 7), 0, 255) - 7) * 2,
    "clipped-first": lambda y: jnp.round(jnp.clip(y * 0.5, -7, 7)) * 2,
    "tens": lambda y: jnp.clip(jnp.round(y / 10), -12, 12) * 10,
    "other-step": lambda y: jnp.clip(jnp.round(y / 2), -8, 7) * 0.3,
    "negative-step": lambda y: jnp.clip(jnp.round(y / 2), -8, 7) * -2,
    "zero-for-each-column": lambda y: (jnp.clip(jnp.round(y / 2) + np.arange(16.0), 0, 15) - np.arange(16.0)) * 2,
}


@each(TIES)
def test_fake_quantisation_keeps_its_ties(function):
    x = np.arange(-128, 128, dtype=np.float32).reshape(16, 16)
    # Halves, since the host keeps a dot whose operands are all whole numbers.
    check(lambda w, x: function(x @ w) @ (EYE / 2), jax_npu.freeze(EYE), x, host_ops=[])


@pytest.mark.thinned
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("shape", "axes"),
    [((16, 16), [0]), ((16, 16), [1]), ((16, 16, 16), [1]), ((16, 16, 16), [2]), ((2, 3, 16, 16), [0, 2])]
    + [((2, 16, 16, 16), [axis]) for axis in range(4)],
)
def test_fake_quantisation_keeps_the_axis_of_its_scales(shape, axes, transposed):
    lengths = [n if axis in axes else 1 for axis, n in enumerate(shape)]
    scale = np.linspace(0.1013, 0.8017, np.prod(lengths), dtype=np.float32).reshape(lengths)

    def quantise(y):
        return jnp.clip(jnp.round((y.swapaxes(-1, -2) if transposed else y) / scale), -8, 7) * (scale / 2)

    assert between_dots(quantise, normal(*shape), host_ops=[])["fake_quantize"]


def test_fake_quantisation_of_a_broadcast():
    scale = np.float32([0.1013, 0.3017, 0.7019])[:, None, None]
    between_dots(lambda y: jnp.clip(jnp.round(y / scale), -8, 7) * scale, normal(4, 16))


CAUSAL = np.tri(8, dtype=bool)
PADDING = np.float32([1, 1, 1, 0, 0, 0, 0, 0])  # On the left, so that the first rows are masked throughout.
RELATIVE = np.abs(np.arange(8)[:, None] - np.arange(8))
W, X = normal(16, 16, scale=0.25), normal(8, 16)


@pytest.fixture
def half(monkeypatch):
    monkeypatch.setenv("JAX_NPU_DEVICE", "emulator-fp16")


def check_masked(function, *, gradient=False, **options):
    """`function` takes the scores and the padding, and gives the weights of an attention."""

    def attend(w, x, pad):
        return function(x @ w @ x.T / 4, pad) @ x

    model = jax.grad(lambda *args: (attend(*args) ** 2).sum(), 1) if gradient else attend
    return check(model, jax_npu.freeze(W), X, PADDING, tolerance=2e-2, **options)


MASKS = {
    "fill-then-lower-bias": lambda s, pad: jnp.where(CAUSAL, s, -1e5) + pad * -1e6,
    "fill-then-equal-bias": lambda s, pad: jnp.where(CAUSAL, s, -1e4) + pad * -1e4,
    "bias-then-equal-fill": lambda s, pad: jnp.where(CAUSAL, s + pad * -1e5, -1e5),
    "two-fills": lambda s, pad: jnp.where(pad > 0, -1e9, jnp.where(CAUSAL, s, -1e5)),
    "fill-then-infinity": lambda s, pad: jnp.where(CAUSAL, s, -1e6) + jnp.where(pad > 0, -np.inf, 0),
    "half-min": lambda s, pad: jnp.where(CAUSAL, s, -65504.0) + pad * -65504.0,
    "bfloat-min": lambda s, pad: jnp.where(CAUSAL & (pad == 0), s, float(jnp.finfo(jnp.bfloat16).min)),
    "subtracted": lambda s, pad: s - 1e9 * jnp.maximum(pad, ~CAUSAL),
    "blended": lambda s, pad: s * (1 - pad) + pad * LOWEST,
    "soft-capped": lambda s, pad: jnp.where(CAUSAL & (pad == 0), 5 * jnp.tanh(s / 5), -1e9),
    "fill-then-more-scores": lambda s, pad: jnp.where(CAUSAL & (pad == 0), s, -1e5) + jnp.tanh(s.T),
    "bias-then-more-scores": lambda s, pad: (s + pad * -1e9) + jnp.tanh(s.T),
    "temperature-at-run-time": lambda s, pad: jnp.where(CAUSAL & (pad == 0), s, -1e9) / (1 + pad[0]),
    "fill-then-sharpened": lambda s, pad: (jnp.where(CAUSAL & (pad == 0), s / 64, -(2.0**20)) + 0 * s.T) * 64,
    "fill-at-run-time": lambda s, pad: jnp.where(CAUSAL & (pad == 0), s, -1e9 * pad[0]),
}


@pytest.mark.thinned
@each(MASKS)
@pytest.mark.parametrize("gradient", [False, True], ids=["forward", "gradient"])
def test_masks_combine_as_written(function, gradient, half):
    check_masked(lambda s, pad: jax.nn.softmax(function(s, pad)), gradient=gradient)


WITH_A_GATHER = {
    "gather": lambda s, pad, gathered: jnp.where(pad == 0, s + gathered, -1e9),
    "mask-before-gather": lambda s, pad, gathered: (s + pad * -1e9) + gathered,
    "mild-mask-before-gather": lambda s, pad, gathered: (s + jnp.maximum(pad, ~CAUSAL) * -1e4) + gathered,
    "fill-before-gather": lambda s, pad, gathered: jnp.where(CAUSAL & (pad == 0), s, LOWEST) + gathered,
}


@pytest.mark.thinned
@each(WITH_A_GATHER)
@pytest.mark.parametrize(("before", "regions"), [(jnp.asarray, 1), (jnp.sort, 2)], ids=["on the device", "on the host"])
def test_a_mask_beside_relative_positions(function, before, regions, half):
    def weights(s, pad):
        return jax.nn.softmax(function(s, pad, jnp.take_along_axis(before(s), RELATIVE, -1)))

    check_masked(weights, regions=regions)


AFTER_THE_HOST = {
    "sort": lambda s, pad: jnp.sort(s) + jnp.where(CAUSAL & (pad == 0), 0, -1e4),
    "mask-before-sort": lambda s, pad: jnp.sort(s + pad * -1e9),
    "cumsum": lambda s, pad: jnp.where(CAUSAL, jnp.cumsum(jnp.sort(s), -1), -np.inf),
    "top-k": lambda s, pad: jnp.where(jnp.argsort(jnp.argsort(pad + RELATIVE)) < 3, jnp.sort(s), -np.inf),
}


@each(AFTER_THE_HOST)
def test_a_mask_beside_a_host_op(function, half):
    check_masked(lambda s, pad: jax.nn.softmax(function(s, pad)), regions=2)


@pytest.mark.parametrize("constant", [False, True])
def test_softmax_where_gives_zeros_for_an_empty_row(constant, half):
    nodes = check_masked(lambda s, pad: jax.nn.softmax(s, where=CAUSAL & ((PADDING if constant else pad) == 0)))
    assert nodes["softmax"] + nodes["attention"] == 1


def test_the_gradient_of_softmax_where(half):
    check_masked(lambda s, pad: jax.nn.softmax(s, where=CAUSAL & (pad == 0)), gradient=True)


def test_an_empty_row_that_is_not_discarded_stays_nan():
    def weights(s, pad):
        x = jnp.where(keep := CAUSAL & (pad == 0), s, -np.inf)
        return (e := jnp.exp(x - x.max(-1, keepdims=True))) / e.sum(-1, keepdims=True, where=keep)

    check_masked(weights, fallbacks=1)


READERS = {
    "log_softmax": jax.nn.log_softmax,
    "logsumexp": lambda x: jax.nn.logsumexp(x, -1),
    "softmax-and-peak": lambda x: (jax.nn.softmax(x), x.max(-1)),
}


@pytest.mark.thinned
@each(READERS)
@pytest.mark.parametrize("fill", [-1e4, -1e9])
@pytest.mark.parametrize("is_added", [False, True])
def test_a_row_is_not_shifted_under_another_reader(function, fill, is_added, half):
    def model(w, x, pad):
        s, keep = x @ w @ x.T / 4, CAUSAL & (pad == 0)
        results = function(s + (1.0 - keep) * fill if is_added else jnp.where(keep, s, fill))
        return results, [into_a_dot(jnp.sign(y) / 2) for y in jax.tree.leaves(results)]  # A sign fits in f16.

    check(model, jax_npu.freeze(W), X, PADDING, regions=2, tolerance=2e-2)  # The host holds the large values.


@pytest.mark.parametrize("fill", [-1e4, -1e9])
def test_the_gradient_of_a_masked_cross_entropy(fill, half):
    def loss(w, x, pad):
        return jax.nn.log_softmax(x @ w @ x.T / 4 + pad * fill)[:, -1].sum()

    check(jax.grad(loss, 1), jax_npu.freeze(W), X, PADDING, tolerance=2e-2)


@pytest.mark.parametrize(
    "view", [lambda m: m[:8, 8:], lambda m: m[:4, :8].repeat(2, 0), lambda m: jnp.minimum(m, 0)[::2, ::2]]
)
def test_a_mask_that_is_an_argument_may_be_rearranged(view, half):
    mask = np.where(normal(16, 16) > 0.5, LOWEST, 0).astype(np.float32)
    check(lambda w, x, m: jax.nn.softmax(x @ w @ x.T / 4 + view(m)) @ x, jax_npu.freeze(W), X, mask, tolerance=2e-2)
