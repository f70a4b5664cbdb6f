"""A bucketed function takes what `jax.jit` takes, and a new length costs it nothing."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_npu
from jax_npu.runtime import background
from support import assert_close, counting, normal, on_cpu, on_npu

WEIGHTS = {"w": normal(32, 32, scale=0.2), "b": normal(32)}
SHAPES, SIZES = (None, "t, _"), {"t": (4, 8)}


class Settings:
    def __init__(self):
        self.scale = 2


def centred(params, x):
    y = jnp.tanh(x @ params["w"] + params["b"])
    return y - y.mean(0)


def expected(x):
    y = np.tanh(x @ WEIGHTS["w"] + WEIGHTS["b"])
    return y - y.mean(0)


@contextmanager
def costing_nothing():
    """No trace, no lowering, and no compile for XLA or the device."""
    events = []

    def listener(event, *_, **__):
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        with counting() as grown:
            yield grown
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
    assert (events, grown["device_compiles"]) == ([], 0)


@pytest.mark.parametrize("place", [np.asarray, jax.device_put, on_npu], ids=["numpy", "cpu", "npu"])
@pytest.mark.parametrize("first", [5, 8])
def test_a_new_length_costs_nothing(place, first, npu):
    function, params = jax_npu.bucket(centred, SHAPES, SIZES), on_npu(WEIGHTS)
    function(params, place(normal(first, 32)))
    with costing_nothing() as grown:
        results = {length: function(params, place(normal(length, 32))) for length in (5, 6, 7, 8)}
    assert grown["region_calls"] == 4
    for length, result in results.items():
        assert result.device == npu
        assert_close(result, expected(normal(length, 32)))


@pytest.mark.parametrize("is_closed_over", [False, True])
def test_warm_compiles_every_bucket_and_they_share_their_weights(is_closed_over):
    params = on_npu({"w": normal(512, 512, scale=0.05), "b": normal(512)})
    weights = None if is_closed_over else params
    function = jax_npu.bucket(lambda given, x: centred(given or params, x), SHAPES, {"t": (2, 4, 6, 8)})
    with counting() as grown:
        function.warm(weights, normal(3, 512))
    assert grown["device_compiles"] == 4
    assert grown["device_bytes"] < 2.5 * params["w"].nbytes  # The first one's constants, and one shared copy.
    with costing_nothing():
        assert [len(function(weights, normal(length, 512))) for length in range(1, 9)] == [*range(1, 9)]


def test_the_cache_serves_buckets_in_any_order(cache_folder):
    for lengths, compiles in [((3, 7), 2), ((6, 2), 0)]:
        jax.clear_caches()
        function, params = jax_npu.bucket(centred, SHAPES, SIZES), on_npu(WEIGHTS)
        with counting() as grown:
            for length in lengths:
                assert_close(function(params, normal(length, 32)), expected(normal(length, 32)))
        assert (grown["device_compiles"], grown["region_calls"]) == (compiles, 2)


@pytest.mark.parametrize(
    "shapes",
    ["t, ...", ["t, ...", "t, _"], ({"a": "t, 2", "b": ("t", "t, _, _")}, "(t, 2)")],
    ids=["one string", "a list", "a tree"],
)
def test_shapes_are_prefixes_of_the_arguments(shapes):
    def means(tree, x):
        return jax.tree.map(lambda leaf: leaf.mean(0), (tree, x))

    args = {"a": normal(3, 2), "b": (normal(3), normal(3, 1, 2))}, normal(3, 2, seed=1)
    assert_close(jax_npu.bucket(means, shapes)(*args), means(*args))


def test_a_size_may_be_a_formula():
    function = jax_npu.bucket(lambda x, y: x.reshape(-1, 2).sum(1) * y[1:].mean(), ("2*t", "t + 1"))
    assert_close(function(normal(6), normal(4)), normal(6).reshape(3, 2).sum(1) * normal(4)[1:].mean())


def test_keywords_and_numbers_are_traced_and_other_leaves_are_static():
    def function(x, scale, *, shift, how, negated):
        return getattr(jnp, how)(-x if negated else x) * scale + shift

    bucketed, x = jax_npu.bucket(function, ("t", None)), normal(3)
    assert_close(bucketed(x, 2.0, shift=1, how="max", negated=True), (-x).max() * 2 + 1)
    assert_close(bucketed(x, 2.0, shift=1, how="mean", negated=False), x.mean() * 2 + 1)
    with costing_nothing():
        result = bucketed(scale=3.0, x=x, shift=2, how="mean", negated=False)
    assert_close(result, x.mean() * 3 + 2)


def test_the_static_arguments_of_a_jit_stay_static():
    function = jax.jit(lambda x, count, axes: jnp.stack([x.mean(axes)] * count), static_argnames=("count", "axes"))
    bucketed, x = jax_npu.bucket(function, ("t, _", None)), normal(3, 2)
    for count, axes in [(2, (0,)), (3, (0, 1))]:
        assert_close(bucketed(x, count, axes=axes), function(x, count, axes))


def test_random_keys_may_be_arguments_and_results():
    def function(key, keys):
        return jax.random.normal(key, (2,)), jax.vmap(jax.random.normal)(keys), keys

    keys = jax.random.split(key := jax.random.key(0), 3)
    *drawn, same = jax_npu.bucket(function, (None, "b"))(key, keys)
    assert_close(drawn, function(key, keys)[:2])
    assert (same == keys).all()


def test_a_trace_follows_the_settings_of_jax():
    function, arguments = jax_npu.bucket(centred, SHAPES), (on_npu(WEIGHTS), normal(3, 32))
    assert jax_npu.explain(function, *arguments).to_dict()["regions"]
    with jax.default_matmul_precision("highest"):
        assert not jax_npu.explain(function, *arguments).to_dict()["regions"]


def test_an_equinox_module_keeps_its_settings():
    import equinox as eqx

    def function(model, x):
        return jax.vmap(model)(x).mean(0), model

    layers = eqx.nn.Linear(32, 8, key=jax.random.key(0)), eqx.nn.Lambda(jax.nn.relu), eqx.nn.Dropout(0.0)
    model, x = eqx.nn.Sequential(layers), normal(3, 32)
    result, returned = jax_npu.bucket(function, SHAPES)(model, x)
    assert_close(result, function(model, x)[0])
    assert returned.layers[1].fn is jax.nn.relu and returned.layers[2].p == 0


@pytest.mark.parametrize("kind", ["frozen", "compressed", "quantized"])
def test_weights_keep_their_format(kind):
    def layer(params, x):
        return jnp.tanh(x @ params["w"] + params["b"])

    if kind == "quantized":
        function, weights = jax_npu.bucket(jax_npu.quantize(layer, WEIGHTS, [normal(6, 32)]), "t, _"), ()
    else:
        function = jax_npu.bucket(layer, SHAPES)
        weights = [jax_npu.freeze(WEIGHTS, "int8" if kind == "compressed" else None)]
    for length in (3, 6):
        with counting() as grown:
            result = function(*weights, x := normal(6, 32)[:length])
        assert (grown["region_calls"], grown["host_fallbacks"]) == (1, 0)
        assert_close(result, layer(WEIGHTS, x), 0.1)
        assert ("int8" in str(jax_npu.explain(function, *weights, x))) == (kind != "frozen")


def windowed(params, x):
    distance = jnp.arange(x.shape[0])[:, None] - jnp.arange(x.shape[0])
    return jax.nn.softmax(jnp.where(abs(distance) < 2, x @ params["w"] @ x.T, -jnp.inf)) @ x


def standardised(params, x):
    y = jnp.abs(x @ params["w"])
    return ((y - y.mean(0)) / y.std(0)) @ params["w"]


@pytest.mark.parametrize(("function", "length"), [(windowed, 9), (standardised, 70_000)])
def test_padding_causes_no_fallback(function, length, monkeypatch):
    monkeypatch.setenv("JAX_NPU_VERIFY", "on")
    monkeypatch.setenv("JAX_NPU_DEVICE", "emulator-fp16")
    with counting() as grown:
        result = jax_npu.bucket(function, SHAPES)(on_npu(WEIGHTS), x := normal(length, 32))
    assert (grown["region_calls"], grown["host_fallbacks"]) == (1, 0)
    assert_close(result, on_cpu(function, WEIGHTS, x), 2e-2)


def test_threads_share_one_trace_and_each_compile():
    traces = []
    function = jax_npu.bucket(lambda params, x: traces.append(0) or centred(params, x), SHAPES, SIZES)
    params, inputs = on_npu(WEIGHTS), [normal(length, 32) for length in range(2, 9)]
    with counting() as grown, ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda x: function(params, x), inputs))
    assert (len(traces), grown["device_compiles"]) == (1, 2)
    assert_close(results, [*map(expected, inputs)])


def test_no_array_outlives_its_use():
    params, x = on_npu(WEIGHTS), normal(3, 32).copy()
    function = jax_npu.bucket(lambda x, params=params: centred(params, x), "t, _", SIZES)
    arrays = [weakref.ref(each) for each in (x, function(x), params["w"])]
    del params, x
    jax.effects_barrier()
    gc.collect()
    assert [each() is None for each in arrays] == [True, True, False]
    del function
    gc.collect()
    assert arrays[2]() is None


def test_an_outer_transformation_calls_the_function_itself():
    x, cubes = normal(3), jax_npu.bucket(lambda x: (x**3).mean(), "t")
    assert_close(jax.jit(jax.grad(cubes))(x), x**2)
    assert_close(jax.jit(lambda: cubes(x))(), (x**3).mean())
    assert_close(jax.grad(lambda scale: jax_npu.bucket(lambda x: scale * x, "t")(x).sum())(2.0), x.sum())


def test_a_size_that_the_function_compares_is_compiled_exactly():
    function = jax_npu.bucket(lambda x: -x if x.shape[0] == 1 else x, "t", {"t": (4,)})
    assert [function(np.ones(length, np.float32)).sum() for length in (2, 1, 0, 3)] == [2, -1, 0, 3]


@pytest.mark.parametrize(
    ("function", "shapes", "args", "message"),
    [
        (jnp.sum, "t", [normal(9)], "sum got t = 9, and its largest bucket is 8"),
        (jnp.add, "t", [normal(3), normal(4)], "argument 1 has length 4, .*t is 3 in axis 0 of argument 0"),
        (jnp.sum, "2*t", [normal(3)], r"has length 3, which does not fit 2\*t"),
        (jnp.sum, "t", [normal(3, 2)], r"argument 0 of sum has shape \(3, 2\), which does not fit 't'"),
        (jnp.sum, "t, _", [normal(3)], r"has shape \(3,\), which does not fit 't, _'"),
        (jnp.sum, "t, 3", [normal(3, 2)], r"has shape \(3, 2\), which does not fit 't, 3'"),
        (jnp.sum, "n", [normal(3)], "`sizes` has t, which no shape"),
        (jnp.add, ("t",), [normal(3), normal(3)], "It has 1, and add got 2"),
        (jnp.sum, ({"a": "t"},), [{"a": normal(3), "b": 1}], "argument 0 of sum lacks the structure"),
        (jnp.add, ("t", None), [normal(3), {1}], "got a set, which is static but has no hash"),
        (lambda x, s: x * s.scale, ("t", None), [normal(3), Settings()], "got a Settings, and would not notice"),
        (lambda x: x / len(x), "t", [normal(3)], r"at test_calls.py:\d+.*x.shape\[0\] for len\(x\)"),
        (jnp.sum, (3,), [], "`shapes` must hold strings and None"),
    ],
)
def test_bad_input_gets_an_error_that_names_the_cause(function, shapes, args, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax_npu.bucket(function, shapes, SIZES)(*args)


@pytest.mark.parametrize("has_effects", [False, True])
def test_a_larger_bucket_answers_while_the_right_one_compiles(has_effects, monkeypatch):
    def noisy(params, x):
        if has_effects:
            jax.debug.callback(lambda: effects.append(0))
        return centred(params, x)

    def flops_on_the_device(length):
        with counting() as grown:
            assert_close(function(params, normal(length, 32)), expected(normal(length, 32)))
        return grown["device_flops"] // (2 * 32 * 32)

    monkeypatch.setenv("JAX_NPU_BACKGROUND", "on")
    function, params, effects = jax_npu.bucket(noisy, SHAPES), on_npu(WEIGHTS), []
    function(params, normal(7, 32))
    jax_npu.wait_for_compiles()
    background.submit((may_compile := threading.Event()).wait)
    try:
        assert [flops_on_the_device(3), flops_on_the_device(4)] == [0 if has_effects else 8, 8]
    finally:
        may_compile.set()
    jax_npu.wait_for_compiles()
    with costing_nothing():
        assert flops_on_the_device(3) == 4
    assert len(effects) == 4 * has_effects
