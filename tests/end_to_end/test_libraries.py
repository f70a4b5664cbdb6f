"""Libraries on top of JAX work as they come."""

import equinox as eqx
import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
from flax import linen, nnx

import jax_npu
from support import assert_close, check, counting, normal, on_npu

X = normal(8, 16)


def test_flax_linen():
    model = linen.Sequential([linen.Dense(32), linen.LayerNorm(), linen.gelu, linen.Dense(4)])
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
