import jax
import jax.numpy as jnp
import pytest

import jax_npu
from support import assert_close, counting, normal, on_cpu, on_npu

X = normal(4, 64)


def model(params, x):
    return jnp.tanh(x @ params["w"] + params["b"])


def weights(seed=0):
    return {"w": normal(64, 64, seed=seed, scale=0.1), "b": normal(64, seed=seed)}


def input_bytes(function, *args):
    (region,) = jax_npu.explain(function, *args).to_dict()["regions"]
    return region["input_bytes"]


def test_the_largest_tree_is_bound_and_compiled_once():
    params, function = on_npu(weights()), jax.jit(model)
    assert input_bytes(model, params, X) == X.nbytes
    with counting() as grown:
        for seed in range(8):
            x = normal(4, 64, seed=seed)
            assert_close(function(params, x), on_cpu(model, weights(), x))
    assert (grown["device_compiles"], grown["region_calls"]) == (1, 8)


def test_a_wrapper_does_not_hide_the_weights():
    assert input_bytes(lambda *a: model(*a), on_npu(weights()), X) == X.nbytes


def test_closed_over_weights_are_bound():
    params = on_npu(weights())
    assert input_bytes(lambda x: model(params, x), X) == X.nbytes
    assert_close(jax.jit(lambda x: model(params, x))(on_npu(X)), on_cpu(model, weights(), X))


def test_two_sets_of_weights_share_a_function_in_any_order():
    sets, function = [on_npu(weights(seed)) for seed in range(2)], jax.jit(model)
    with counting() as grown:
        for seed in (0, 1, 1, 0, 1, 0, 0, 1):
            assert_close(function(sets[seed], X), on_cpu(model, weights(seed), X))
    assert grown["device_compiles"] == 2


@pytest.mark.parametrize("place", [on_npu, jax_npu.freeze])
def test_new_weights_always_give_new_results(place):
    function = jax.jit(model)
    with counting() as grown:
        for seed in range(8):  # Each is freed before the next is made, which may so get its address.
            assert_close(function(place(weights(seed)), X), on_cpu(model, weights(seed), X))
    assert grown["region_calls"] == 8
    assert grown["device_compiles"] == (4 if place is on_npu else 8)


def test_freezing_the_same_weights_again_gets_no_warning(caplog):
    function = jax.jit(model)
    for _ in range(4):
        function(jax_npu.freeze(weights()), X)
    assert not caplog.messages


def test_a_lone_array_is_bound_once_it_has_stayed_while_another_changed():
    def layer(w, x):
        return jnp.tanh(x @ w)

    w, x, function = on_npu(weights()["w"]), on_npu(X), jax.jit(layer)
    function(w, x), function(w, x)
    assert input_bytes(layer, w, x) == X.nbytes + w.nbytes
    assert_close(function(w, on_npu(2 * X)), on_cpu(layer, w, 2 * X))
    assert input_bytes(layer, w, x) == X.nbytes
    assert_close(function(2 * w, x), on_cpu(layer, 2 * w, X))


def test_binding_never_folds_the_whole_model_away():
    def loss(w, batch, scale):
        return (batch["x"] @ batch["y"].T).sum() * scale + w

    with counting() as grown:
        jax.jit(loss)(*on_npu((1.0, {"x": X, "y": X}, 2.0)))
    assert grown["region_calls"] == 1


def test_bind_frozen_binds_only_what_freeze_marked(monkeypatch):
    monkeypatch.setenv("JAX_NPU_BIND", " Frozen ")
    assert input_bytes(model, on_npu(weights()), X) > X.nbytes
    assert input_bytes(model, jax_npu.freeze(weights()), X) == X.nbytes


def test_freeze_returns_ordinary_arrays_and_leaves_the_rest(npu):
    original = on_npu(X)
    frozen = jax_npu.freeze({"x": original, "name": "layer", "size": 3, "key": jax.random.key(0)})
    assert (frozen["name"], frozen["size"], frozen["x"].devices()) == ("layer", 3, {npu})
    assert_close(frozen["x"] + 1, X + 1)
    assert input_bytes(lambda a, b: a @ b.T, original, X) == 2 * X.nbytes
    with pytest.raises(TypeError, match="outside jax"):
        jax.jit(jax_npu.freeze)(X)


def test_numpy_weights_get_one_warning_and_stop_compiling(npu, caplog):
    params, function = weights(), jax.jit(model)
    with counting() as grown:
        for _ in range(6):
            assert_close(function(params, on_npu(X)), on_cpu(model, params, X))
    assert grown["device_compiles"] == 3
    (warning,) = caplog.messages
    assert "`params`" in warning and "jax.device_put" in warning and "freeze" in warning
    params["w"][:] = 0
    assert_close(function(params, on_npu(X)), on_cpu(model, params, X))
