"""Libraries on top of JAX work as they come."""

import equinox as eqx
import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax import lax

import jax_npu
import manual
from support import PORT_BYTES, assert_close, check, counting, normal, on_npu, places

X = normal(8, 16)
# tests/recipes/ runs these, in environments of their own.
ELSEWHERE = ("KerasHub", "PyTorch, through torchax", "A PyTorch language model", "Qwix")


@pytest.mark.parametrize("title", [title for title in manual.RECIPES if title not in ELSEWHERE])
def test_a_recipe_of_the_manual(title, cost_model, caplog, monkeypatch, tmp_path):
    def recipe(device):
        keras.utils.set_random_seed(0)
        return manual.run(title, device)

    monkeypatch.chdir(tmp_path)
    actual = manual.in_one_launch(recipe("npu").predict, caplog)
    assert_close(np.asarray(actual), np.asarray(recipe("cpu").predict()))


def test_orbax_restores_what_it_saved(npu, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    recipe = manual.run("Orbax")
    assert [array.device for array in recipe.params.values()] == [npu, npu]
    jax.tree.map(np.testing.assert_array_equal, recipe.params, recipe.saved)


class Decoder(nnx.Module):
    def __init__(self):
        self.up, self.down = nnx.Linear(1024, 1024, rngs=nnx.Rngs(0)), nnx.Linear(1024, 64, rngs=nnx.Rngs(1))
        self.cache, self.position = nnx.Cache(jnp.zeros((4096, 64))), nnx.Cache(jnp.zeros((), int))

    def __call__(self, x):
        row = self.down(nnx.relu(self.up(x)))
        self.cache[...] = lax.dynamic_update_slice(self.cache[...], row, (self.position[...], 0))
        self.position[...] += 1
        return nnx.softmax(row @ self.cache[...].T) @ self.cache[...]


def test_a_decode_step_under_nnx_jit_copies_only_its_rows(npu, cost_model):
    step, on_the_cpu, model = nnx.jit(lambda model, x: model(x)), Decoder(), Decoder()
    nnx.update(model, on_npu(nnx.state(model)))
    for seed in range(4):
        with counting() as grown:
            actual = step(model, normal(1, 1024, seed=seed))
        assert_close(actual, step(on_the_cpu, normal(1, 1024, seed=seed)))
        assert grown["region_calls"] == 1
        assert not seed or (grown["device_compiles"] == 0 and grown["bytes_copied"] < 4096 * 64)


def test_explain_sees_what_a_librarys_jit_updates():
    assert (
        sorted(places(nnx.jit(lambda model, x: model(x)), Decoder(), normal(1, 1024)).values()).count("resident") == 1
    )

    @eqx.filter_jit
    def step(model, x):
        return eqx.apply_updates(model, eqx.filter_grad(lambda model: jax.vmap(model)(x).var())(model))

    assert set(places(step, eqx.nn.MLP(16, 4, 32, 1, key=jax.random.key(0)), X).values()) <= {"copied", "host"}


def test_keras_fit_leaves_a_frozen_base_on_the_device(npu, cost_model):
    def fit(epochs):
        model.fit(normal(64, 1024), normal(64, 4), epochs=epochs, shuffle=False, verbose=0)

    trained = []
    for device in (jax.devices("cpu")[0], npu):
        with jax.default_device(device):
            keras.utils.set_random_seed(0)
            base = keras.layers.Dense(1024, "relu", trainable=False)
            model = keras.Sequential([keras.Input((1024,)), base, keras.layers.Dense(4)])
            model.compile("sgd", "mse")
            fit(1)
            with counting() as grown:
                fit(2)
            trained.append(model.get_weights())
    assert (grown["region_calls"], grown["device_compiles"]) == (4, 0)
    assert grown["bytes_copied"] < PORT_BYTES * 1024 * 1024
    assert_close(*trained)


def test_explaining_keras_predict_shows_its_constants_and_leaves_no_tracer(npu):
    with jax.default_device(npu):
        layers = keras.layers.Conv1D(8, 3), keras.layers.BatchNormalization(), keras.layers.Dropout(0.5)
        model, x = keras.Sequential([keras.Input((8, 16)), *layers, keras.layers.Dense(4, use_bias=False)]), X[None]
        report = jax_npu.explain(model.predict, x, verbose=0).to_dict()
        assert not any(isinstance(variable.value, jax.core.Tracer) for variable in model.variables)
        with counting() as grown:
            model.predict(x, verbose=0)
    assert [array["place"] for array in report["arrays"]].count("constant") == 7
    assert grown["device_flops"] == report["total_flops"] > 0


def test_flax_linen():
    model = linen.Sequential([linen.Dense(32), linen.LayerNorm(), linen.gelu, linen.Dense(4, use_bias=False)])
    check(model.apply, model.init(jax.random.key(0), X), X, host_ops=[])


def test_flax_nnx(npu):
    def run():
        model = nnx.Sequential(nnx.Linear(16, 32, rngs=nnx.Rngs(0)), nnx.relu, nnx.Linear(32, 4, rngs=nnx.Rngs(1)))
        return nnx.jit(lambda model, x: model(x))(model, X)

    with counting() as grown, jax.default_device(npu):
        actual = run()
    assert grown["region_calls"] == 1
    assert_close(actual, run())


def test_equinox():
    def forward(model, x):
        return jax.vmap(model)(x)

    model = eqx.nn.MLP(16, 4, 32, 2, key=jax.random.key(0))
    frozen = jax_npu.freeze(model)
    (region,) = jax_npu.explain(eqx.filter_jit(forward), frozen, X).to_dict()["regions"]
    assert region["input_bytes"] == X.nbytes
    with counting() as grown:
        actual = eqx.filter_jit(forward)(frozen, X)
    assert grown["device_flops"] == region["flops"]
    assert_close(actual, forward(model, X))


def test_optax_training_offloads_both_passes_and_compiles_once():
    optimizer = optax.adam(1e-2)

    def loss(params, x):
        return jnp.mean((jnp.tanh(x @ params["w1"]) @ params["w2"] - x) ** 2)

    def step(params, state, x):
        updates, state = optimizer.update(jax.grad(loss)(params, x), state)
        return optax.apply_updates(params, updates), state

    def train(params):
        state, jitted = optimizer.init(params), jax.jit(step)
        for seed in range(6):
            params, state = jitted(params, state, normal(8, 16, seed=seed))
        return params

    params = {"w1": normal(16, 32, scale=0.2), "w2": normal(32, 16, scale=0.2)}
    with counting() as grown:
        actual = train(on_npu(params))
    assert grown["device_flops"] == 6 * 5 * 2 * 8 * 16 * 32
    assert grown["device_compiles"] <= 2  # JAX compiles again once the optimiser's counter is on the device.
    assert_close(actual, train(params))


def test_keras(npu):
    layers = keras.layers
    image = normal(2, 12, 12, 3)

    def predict():
        keras.utils.set_random_seed(0)
        stack = [layers.Conv2D(8, 3), layers.BatchNormalization(), layers.ReLU(), layers.GlobalAveragePooling2D()]
        return keras.Sequential([keras.Input((12, 12, 3)), *stack, layers.Dense(4, "softmax")]).predict(
            image, verbose=0
        )

    with counting() as grown, jax.default_device(npu):
        actual = predict()
    assert grown["region_calls"] == 1
    assert_close(np.asarray(actual), np.asarray(predict()))


def check_buckets(function, weights):
    """Two batches and lengths share one region, which has every dot, and give the unpadded results."""
    bucketed, placed = jax_npu.bucket(function, (None, "b, t, _"), {"b": (4,), "t": (16,)}), jax_npu.freeze(weights)
    plan = jax_npu.explain(bucketed, placed, normal(3, 11, 16)).to_dict()
    assert (len(plan["regions"]), plan["offloaded_flops_fraction"]) == (1, 1)
    for compiles, x in (1, normal(3, 11, 16)), (0, normal(2, 6, 16)):
        with counting() as grown, jax.default_device(jax.devices("npu")[0]):
            actual = bucketed(placed, x)
        assert (grown["region_calls"], grown["device_compiles"], grown["host_fallbacks"]) == (1, compiles, 0)
        assert_close(actual, eqx.filter_jit(function)(weights, x))


def test_a_flax_model_takes_any_batch_and_length():
    layers = [linen.Conv(16, (3,), 2), linen.GroupNorm(4), linen.MultiHeadAttention(2), linen.Dense(4)]
    model = linen.Sequential(layers)
    shapes = jax.eval_shape(model.init, jax.random.key(0), X[None])
    check_buckets(model.apply, jax.tree.map(lambda x: normal(*x.shape, scale=0.3), shapes))


def test_an_equinox_model_takes_any_batch_and_length():
    def forward(model, x):
        attention, mlp = model
        return jax.vmap(lambda x: mlp(attention(x, x, x).mean(0)))(x)

    key = jax.random.key(0)
    check_buckets(forward, (eqx.nn.MultiheadAttention(2, 16, key=key), eqx.nn.MLP(16, 4, 32, 1, key=key)))


def test_a_keras_model_takes_any_batch_and_length():
    keras.utils.set_random_seed(0)
    layers = keras.layers
    stack = [layers.Conv1D(8, 3, padding="same"), layers.MaxPool1D(3, 2, "same"), layers.Conv1D(8, 1)]
    model = keras.Sequential([keras.Input((None, 16)), *stack, layers.GlobalMaxPool1D(), layers.Dense(4)])
    check_buckets(lambda _, x: model(x), None)


def test_bucket_takes_an_nnx_module_as_an_argument():
    model, x = nnx.Linear(32, 8, rngs=nnx.Rngs(0)), normal(3, 32)
    with counting() as grown:
        result = jax_npu.bucket(lambda model, x: model(x).mean(0), (None, "t, _"))(on_npu(model), x)
    assert grown["region_calls"] == 1
    assert_close(result, model(x).mean(0))
