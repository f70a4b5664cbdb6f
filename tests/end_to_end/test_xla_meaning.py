"""Where OpenVINO's obvious op is not XLA's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from support import check, check_each, counting, into_a_dot, normal

W, X = normal(16, 16, scale=0.25), normal(8, 16)
LOSES_NAN = {
    "max": lambda y: jnp.maximum(y, 0.5),
    "min": lambda y: jnp.minimum(y, y[:1]),
    "relu": jax.nn.relu,
    "clamp": lambda y: jnp.clip(y, 0, 6),
    "reduce": lambda y: y.max(1),
    "pool": lambda y: lax.reduce_window(y, -np.inf, lax.max, (2, 2), (2, 2), "VALID"),
    "exp": jnp.exp,
    "argmax": lambda y: into_a_dot(y).argmax(1),
    "isnan": lambda y: jnp.where(jnp.isnan(y), 7.0, y),
}


def with_value(array, value):
    array = array.copy()
    array[1, 2] = value
    return array


@pytest.mark.parametrize("name", LOSES_NAN)
def test_nan_from_an_input_or_from_the_region_itself(name):
    def op(y):
        y = LOSES_NAN[name](y)
        return y if name == "argmax" else into_a_dot(y)

    check(lambda w, x: op(x @ w), W, with_value(X, np.nan), fallbacks=1)
    check(lambda w, x: op(jnp.log(x @ w)), W, X, fallbacks=1)
    check(lambda w, x: op(jnp.log(x @ w + 100)), W, X)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_weights_that_are_not_finite(value):
    params = {"w": with_value(W, value), "b": X[0]}
    check(lambda p, x: jax.nn.relu(x @ p["w"] + p["b"]), params, X, regions=0)
    check(lambda p, x: jax.nn.standardize(x @ p["w"] + p["b"]), params, X, regions=0)


def test_a_maximum_over_nothing_but_minus_infinity():
    mask = np.arange(8)[:, None] > 2
    check(lambda w, x: jnp.where(mask, x @ w, -np.inf).max(1), W, X)


def test_integers_stay_exact():
    def function(w, x, n):
        return (
            x @ w,
            n.sum(),
            -7 // n,
            lax.div(-7, n),
            lax.rem(n, 0),
            n.astype(jnp.int8) + 127,
            (1e12 * (x @ w)).astype(jnp.int32),
        )

    check(function, W, X, np.array([[2**24 + 1, 2, 0], [1, -3, 127]], np.int32))
    check(lambda n: n @ n.T, np.array([[2**12 + 1, 2**12]], np.int32), regions=0)


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int8])
def test_indices_out_of_range_clamp_or_drop(dtype):
    def function(w, x, i):
        y = x @ w
        updated = lax.dynamic_update_slice_in_dim(y, 2 * y[:2], i, 0)
        writes = updated, y.at[i].set(2 * y[0]), y.at[1, i].set(3.0), y.at[:, i].set(y[:, 0], mode="clip")
        return [z @ w for z in (lax.dynamic_slice_in_dim(y, i, 2), y[jnp.stack([i, i])], *writes)], y.at[i].set(1.0)

    check_each(function, (W, X), np.array([-100, -1, 3, 7, 100]).astype(dtype))


@pytest.mark.parametrize(("row", "fallbacks"), [(2, 0), (100, 1)])
def test_a_write_at_two_indices_is_guarded(row, fallbacks):
    check(lambda w, x, i: (x @ w).at[i[0], i[1]].set(3.0) @ w, W, X, np.array([row, 1]), fallbacks=fallbacks)


def test_take_fills_with_nan():
    def embed(p, x, ids):
        return jax.nn.relu(jnp.take(x @ p["w"] + p["b"], ids, axis=0) @ p["w"])

    params = {"b": X[0], "w": W}
    assert check(embed, params, X, np.array([0, -1, 7]))["take"] == 1
    check(embed, params, X, np.array([0, 8, -9]), fallbacks=1)


def test_an_embedding_is_looked_up_on_the_host():
    nodes = check(lambda p, ids: p["table"][ids] @ p["w"], {"table": X, "w": W}, np.array([0, -1, 70]))
    assert nodes == {"matmul": 1}


def test_padding():
    check(lambda w, x, value: lax.pad(x @ w, value, [(1, 1, 0), (0, 0, 0)]) @ w, W, X, 3.0, regions=2)
    check(lambda w, x: into_a_dot(lax.pad(x[:4] @ w, 2.0, [(-5, 3, 0), (0, 0, 0)]) + (x @ w)[:2]), W, X)


def test_argmax_of_ties_is_the_first():
    check(lambda w, x: (x @ w).argmax(1), np.ones_like(W), np.ones_like(X))


@pytest.mark.parametrize("function", [jnp.expm1, jnp.log1p])
def test_small_arguments_keep_their_digits(function):
    check(lambda w, x: into_a_dot(function(x @ w)), W, X * 1e-8, host_ops=[])


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_narrow_floats(dtype):
    params, x = jax.tree.map(lambda a: jnp.asarray(a, dtype), ({"w": W, "b": X[0]}, X))
    check(lambda p, x: jax.nn.gelu(x @ p["w"] + p["b"]) @ p["w"], params, x, tolerance=4 * float(jnp.finfo(dtype).eps))


def test_eager_init_compiles_nothing(cost_model, npu):
    import flax.linen as nn

    model = nn.Sequential([nn.Conv(32, (3, 3)), nn.relu, nn.Conv(64, (3, 3)), nn.Dense(256)])
    with counting() as grown, jax.default_device(npu):
        variables = model.init(jax.random.key(0), jnp.ones((1, 64, 64, 3)))
    assert {leaf.device for leaf in jax.tree.leaves(variables)} == {npu}
    assert grown["device_compiles"] == 0


@pytest.mark.parametrize("guarded", [lambda y: jnp.maximum(y, 1e-7), lambda y: jax.nn.sigmoid(y) + 1e-7])
def test_an_epsilon_that_guards_a_logarithm_is_no_part_of_an_activation(guarded):
    assert not {"relu", "sigmoid"} & set(check(lambda w, x: into_a_dot(jnp.log(guarded(x @ w))), W, 30 * X, regions=2))


def test_a_rounding_error_that_the_program_asks_for():
    def error(w, x):
        return into_a_dot((y := x @ w) - y.astype(jnp.bfloat16).astype(jnp.float32))

    check(error, np.eye(16, dtype=np.float32), X, regions=2)


@pytest.mark.skipif(not hasattr(lax, "fma"), reason="this JAX has no lax.fma")
@pytest.mark.parametrize(
    "remainder",
    [lambda y: lax.fma(y, y, -(y * y)), lambda y: lax.fma(-(y / X), X, y)],
    ids=["product", "quotient"],
)
def test_a_rounding_error_that_fma_measures(remainder):
    identity = np.eye(16, dtype=np.float32)
    check(lambda w, x: remainder(x @ w) @ w, identity, normal(*X.shape, scale=3), regions=2)


def test_one_index_inside_a_branch_and_outside_it():
    def function(w, x, i):
        def rows(y):
            return lax.dynamic_slice_in_dim(y @ w, i, 2, allow_negative_indices=False) @ w

        return lax.cond(i > 0, lambda: rows(x + 1), lambda: x[:2]), jnp.sort(rows(x)) @ w, rows(jnp.sort(x @ w))

    check(function, W, X, 3, regions=3)


def test_the_tail_of_erfc_keeps_its_digits():
    def scaled_tail(w, x):
        return into_a_dot(lax.erfc(y := x @ w) * jnp.exp(jnp.maximum(y, 0) ** 2))

    x = np.linspace(-8, 8, 128, dtype=np.float32).reshape(8, 16)
    check(scaled_tail, np.eye(16, dtype=np.float32), x, host_ops=[])
