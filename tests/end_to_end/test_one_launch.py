"""Ops that lie between the layers of many models do not split a region."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_npu
from support import assert_close, check, counting, into_a_dot, normal, on_cpu, on_npu, places

W, IMAGES = normal(8, 8, scale=0.3), normal(2, 6, 6, 8)


def plan_of(function, *args):
    return jax_npu.explain(function, *on_npu(args)).to_dict()


def reasons_for_dots(function, *args):
    return [op["reason"] for op in plan_of(function, *args)["host_ops"] if op["op"] == "dot_general"]


def resized(x, method="bilinear", size=12):
    return jax.image.resize(x, (2, size, size, 8), method)


@pytest.mark.parametrize(("method", "size"), [("bilinear", 12), ("bicubic", 11), ("lanczos3", 4)])
def test_a_resize_between_layers(method, size):
    check(lambda w, x: (resized(x @ w, method, size) + resized(x, method, size)) @ w, W, IMAGES)


def test_logits_are_resized_before_their_bias_is_added():
    check(lambda p, x: resized(x @ p[0] + p[1]), (W, 2500 + normal(8)), IMAGES)


def test_a_resize_of_one_pixel():
    check(lambda w, x: resized(x[:, :1, :1] @ w, size=2) @ w, W, IMAGES)


@pytest.mark.parametrize("method", ["bilinear", "nearest"])
def test_the_gradient_of_a_resize(method):
    check(jax.grad(lambda w, x: jnp.tanh(resized(x @ w, method) @ w).sum()), W, IMAGES)


@pytest.mark.parametrize(
    "function",
    [
        lambda w, x: (resized(x), x @ w),
        lambda w, x: jnp.dot(resized(x), w, precision="highest") @ w,
        lambda w, x: jnp.dot(x @ w, jnp.where(abs(w) > 1e-4, w / w.sum(0), 0), precision="highest") @ w,
    ],
    ids=["apart from the layers", "before an exact layer", "the user's own dot"],
)
def test_exact_work_stays_on_the_host(function):
    assert set(reasons_for_dots(function, W, IMAGES)) == {"it asks for the highest precision"}
    assert_close(jax.jit(function)(*on_npu((W, IMAGES))), on_cpu(function, W, IMAGES))


INDICES = np.random.default_rng(0).integers(-6, 6, (2, 6, 6, 8), np.int32)
GATHERS = {
    "along the rows": lambda y, i: jnp.take_along_axis(y, i, 1),
    "with whole features": lambda y, i: jnp.take_along_axis(y, i[..., :1], 2),
    "shared by the batch": lambda y, i: jnp.take_along_axis(y, jnp.broadcast_to(i[:1], y.shape), 3),
    "pixels, some out of range": lambda y, i: y[:, 2 * i[0, ..., 0], i[1, ..., 0]],
    "axes apart": lambda y, i: y[i[0, 0, :, 0], 1:4, i[1, 0, :, 0]],
    "for each member": jax.vmap(lambda y, i: y[i[0, 0], i[0, 1]]),
}


@pytest.mark.parametrize("name", GATHERS)
def test_a_gather_of_points(name):
    check(lambda w, x, i: GATHERS[name](x @ w, i) @ w, W, IMAGES, INDICES)
    check(lambda w, x: GATHERS[name](x @ w, jnp.asarray(INDICES)) @ w, W, IMAGES)


@pytest.mark.parametrize("segments", [1, 7, 9])
def test_a_sum_by_segment_drops_what_is_out_of_range(segments):
    def function(w, x, ids):
        return jax.ops.segment_sum(x @ w, ids, segments) @ w

    x, ids = normal(40, 2, 8), np.arange(-20, 20, dtype=np.int32) * 5 % 23 - 10
    check(function, W, x, ids)
    check(partial(function, ids=ids), W, x)


def test_a_large_graph_is_summed_on_the_host():
    arguments = W, normal(8192, 8), np.arange(8192, dtype=np.int32) // 2
    check(lambda w, x, ids: jax.ops.segment_sum(x @ w, ids, 4096) @ w, *arguments, regions=2)


def test_ignored_labels_cost_no_fallback():
    def loss(w, x, labels):
        return jnp.where(labels < 0, 0, jnp.take_along_axis(x @ w, labels, 1))

    check(loss, W, normal(4, 8), np.array([[1], [-100], [7], [0]], np.int32))


@pytest.mark.parametrize(
    ("window", "strides", "padding"),
    [
        ((2, 2), (2, 2), "VALID"),
        ((2, 2), (2, 2), "SAME"),
        ((3, 3), (2, 2), "SAME"),
        ((3, 2), (1, 3), ((1, 1), (0, 0))),
        ((2, 1), (2, 1), "VALID"),
    ],
)
def test_the_gradient_of_a_max_pool_goes_to_the_first_of_equals(window, strides, padding):
    padding = padding if isinstance(padding, str) else ((0, 0), *padding, (0, 0))

    def loss(w, x):
        return jnp.tanh(
            lax.reduce_window(x @ w, -np.inf, lax.max, (1, *window, 1), (1, *strides, 1), padding) @ w
        ).sum()

    # Sums of so few values are exact, and often equal or negative.
    check(jax.grad(loss, (0, 1)), np.round(W * 2) / 2, np.round(normal(2, 7, 9, 8) / 2))


def quantised(x, spelling):
    largest = abs(x).max(-1, keepdims=True)
    if spelling == "divides":
        step = jnp.maximum(largest / 127, 1e-8)
        return jnp.round(x / step).astype(jnp.int8), step
    scale = 127 / (largest + 1e-7)
    return jnp.clip(jnp.round(x * scale), -127, 127).astype(jnp.int8), 1 / scale


def int8_mlp(spelling, params, x):
    for weights, scales in params:
        integers, step = quantised(x, spelling)
        x = jax.nn.relu(jnp.matmul(integers, weights, preferred_element_type=jnp.int32) * step / scales)
    return x


def int8_layers(seed):
    weights = np.random.default_rng(seed).integers(-127, 128, (2, 64, 64), np.int8)
    return [(each, 500 + 100 * abs(normal(64, seed=seed))) for each in weights]


@pytest.mark.parametrize("spelling", ["multiplies", "divides"])
def test_int8_dots_that_are_scaled_back(spelling):
    x = normal(2, 4, 64) * np.float32([[1], [0], [0.01], [1]])
    function = partial(int8_mlp, spelling)
    check(function, int8_layers(0), x, tolerance=5e-3)  # The order of a sum may tip a rounding to int8.
    assert plan_of(function, int8_layers(0), x)["regions"][0]["weight_bytes"] < 1.2 * 2 * 64 * 64


GAINS = {  # Each gives x in steps of one level, and a function that scales a product of theirs back.
    "a step": lambda x, top: (x / (top / 127), lambda y: y * (top / 127)),
    "a gain": lambda x, top: (jnp.clip(x * (127 / top), -127, 127), lambda y: y / (127 / top)),
    "in two steps": lambda x, top: (x / top * 127, lambda y: y * top / 127),
    "a guarded step": lambda x, top: (x / (step := jnp.where(top == 0, 1, top / 127)), lambda y: y * step),
    "a guarded gain": lambda x, top: (x * (gain := jnp.where(top > 0, 127 / top, 1)), lambda y: y / gain),
    "a tiny floor": lambda x, top: (x / (step := jnp.maximum(top, 1e-30) / 127), lambda y: y * step),
}


@pytest.mark.parametrize("name", GAINS)
def test_rows_of_zeros_in_an_int8_model_cost_no_fallback(name, monkeypatch):
    monkeypatch.setenv("JAX_NPU_DEVICE", "emulator-fp16")

    def function(params, x):
        for weights, scales in params:
            levels, restore = GAINS[name](x, abs(x).max(-1, keepdims=True))
            integers = jnp.round(levels).astype(jnp.int8)
            x = jax.nn.relu(restore(jnp.matmul(integers, weights, preferred_element_type=jnp.int32)) / scales)
        return x

    check(function, int8_layers(0), normal(4, 64) * np.float32([[1], [0], [0.1], [0]]), tolerance=2e-2)


def test_int8_dots_with_replaced_weights():
    function, x = jax.jit(partial(int8_mlp, "multiplies")), normal(8, 64)
    for seed in range(3):
        with counting() as grown:
            actual = function(params := on_npu(int8_layers(seed)), x)
        assert grown["region_calls"] == 1 and not grown["host_fallbacks"]
        assert_close(actual, on_cpu(function, int8_layers(seed), x), 5e-3)
    assert "resident" in places(function, params, x).values()


@pytest.mark.parametrize("gate_first", [False, True])
def test_a_gate_on_one_token_is_no_scale_of_int8_weights(gate_first):
    def function(layers, x, mask):
        integers, step = quantised(x, "divides")
        up, gate = (jnp.matmul(integers, w, preferred_element_type=jnp.int32) * step / s for w, s in layers)
        return into_a_dot(jax.nn.silu(gate) * up * mask if gate_first else up * mask * gate)

    arguments = int8_layers(0), normal(1, 64), normal(1, 64, seed=1)
    check(function, *arguments, tolerance=5e-3)
    assert plan_of(function, *arguments)["regions"][0]["weight_bytes"] >= 2 * 64 * 64


def test_int8_convolutions_and_einsums():
    kernel, x = (np.random.default_rng(0).integers(-127, 128, shape, np.int8) for shape in [(8, 8, 3, 3), (2, 8, 6, 6)])
    wide, scales = {"preferred_element_type": jnp.int32}, 1e-3 + 1e-3 * abs(normal(8))
    check(lambda k, s, x: lax.conv(x, k, (1, 1), "SAME", **wide) * (0.02 * s[:, None, None]), kernel, scales, x)
    check(
        lambda k, s, x: jnp.einsum("bchw,oc->ohbw", x, k[..., 0, 0], **wide) * s[:, None, None, None], kernel, scales, x
    )


@pytest.mark.parametrize(
    "after",
    [
        pytest.param(lambda y: y, id="returned"),
        pytest.param(lambda y: (y, y * 0.5), id="returned too"),
        pytest.param(lambda y: (y + 1) * 0.5, id="integer arithmetic"),
        pytest.param(lambda y: y * normal(64, 64), id="a scale for each element"),
        pytest.param(jnp.float32, id="not scaled"),
        pytest.param(lambda y: jnp.round(y * 0.003).astype(jnp.int8), id="integers again"),
    ],
)
def test_other_integer_dots_stay_exact(after):
    (w, _), (x, _) = int8_layers(0)
    check(lambda w, x: after(jnp.matmul(x, w, preferred_element_type=jnp.int32)), w, x, regions=0, tolerance=0)


CELLS = {
    "apart": lambda p, h, x: x @ p[:8] + h @ p[8:],
    "joined": lambda p, h, x: jnp.concatenate([x, h], -1) @ p,
    "weights first": jax.vmap(lambda p, h, x: p[:8].T @ x + p[8:].T @ h, (None, 0, 0)),
}


def recurrent(cell, p, xs, reverse=False):
    return lax.scan(lambda h, x: (h := jnp.tanh(cell(p, h, x)), h), jnp.zeros((3, 4)), xs, reverse=reverse)[1]


@pytest.mark.thinned
@pytest.mark.parametrize("name", CELLS)
@pytest.mark.parametrize("reverse", [False, True])
def test_inputs_of_a_recurrent_layer_are_projected_at_once(name, reverse):
    function, arguments = partial(recurrent, CELLS[name], reverse=reverse), (normal(12, 4, scale=0.3), normal(5, 3, 8))
    regions = plan_of(function, *arguments)["regions"]
    assert [(region["calls"], region["flops"]) for region in regions] == [
        (1, 2 * 5 * 3 * 8 * 4),
        (5, 5 * 2 * 3 * 4 * 4),
    ]
    check(function, *arguments, regions=2)


def test_the_gradient_of_a_recurrent_layer():
    gradient = jax.grad(lambda p, xs: recurrent(CELLS["apart"], p, xs).sum(), (0, 1))
    check(gradient, normal(12, 4, scale=0.3), normal(5, 3, 8), regions=3)


def test_a_joined_input_in_half_precision_is_still_summed_at_once():
    def function(w, xs):
        return lax.scan(lambda h, x: (h / 2, jnp.concatenate([x, h]) @ w), jnp.ones(1, w.dtype), xs)[1]

    w, xs = np.float16([[300], [-44992]]), np.float16([[300], [250]])  # The input's product alone overflows.
    expected = on_cpu(function, w, xs)
    assert np.isfinite(expected).all()
    assert_close(jax.jit(function)(*on_npu((w, xs))), expected, 1e-3)


def test_a_map_over_data_is_left_in_its_loop():
    assert [
        region["calls"] for region in plan_of(lambda w, xs: lax.map(lambda x: x @ w, xs), W, IMAGES)["regions"]
    ] == [2]


@pytest.mark.parametrize("choose", [lambda p: lax.top_k(p, 2)[1], partial(jnp.argmax, axis=-1), jnp.argsort])
def test_a_router_chooses_from_scores_in_f32(choose):
    def function(w, x):
        return w[choose(jax.nn.softmax(x @ w))] @ w

    assert set(check(function, W, normal(4, 8), regions=2)) <= {"input", "matmul", "reshape", "resident", "take"}


@pytest.mark.parametrize("choose", [lambda scores: lax.top_k(scores, 1)[1][:, 0], partial(jnp.argmax, axis=-1)])
def test_a_small_router_tells_near_ties_apart_and_costs_no_launch(choose, monkeypatch):
    monkeypatch.setenv("JAX_NPU_DEVICE", "emulator-fp16")

    def function(router, experts, x):
        return jnp.einsum("te,teo->to", jax.nn.one_hot(choose(x @ router), 2), jnp.einsum("ti,eio->teo", x, experts))

    arguments = normal(64, 1) + 1e-4 * normal(64, 2), normal(2, 64, 64), normal(32, 64)
    assert reasons_for_dots(function, *arguments) == [
        "it gives the scores for a choice, which half precision could tip"
    ]
    with counting() as grown:
        actual = jax.block_until_ready(jax.jit(function)(*on_npu(arguments)))
    assert (grown["region_calls"], grown["host_fallbacks"]) == (1, 0)
    assert_close(actual, on_cpu(function, *arguments), 5e-3)


def test_the_argmax_of_an_accuracy_does_not_split_a_training_step():
    def loss(weights, x):
        logits = jnp.tanh(x @ weights[0]) @ weights[1]
        return jnp.square(logits).mean(), (logits.argmax(-1) == 0).mean()

    check(jax.grad(loss, has_aux=True), (normal(64, 64, scale=0.1), normal(64, 2)), normal(8, 64))


def test_batch_norms_do_not_split_a_training_step():
    def loss(params, x):
        for w, gain in params:
            x = x @ w
            x = jax.nn.relu((x - x.mean(0)) * (lax.rsqrt(x.var(0) + 1e-5) * gain))
        return jnp.square(x - 1).mean()

    def step(params, x):
        return jax.tree.map(lambda p, g: p - 0.1 * g, params, jax.grad(loss)(params, x))

    check(step, [(normal(8, 8, seed=seed), 1 + normal(8, seed=seed, scale=0.1)) for seed in range(3)], normal(32, 8))


@pytest.mark.parametrize(("zero", "low", "high"), [(0, -128, 127), (37, 0, 255)])
def test_a_row_of_zeros_stays_zero_through_a_rounding_to_int8(zero, low, high, monkeypatch):
    monkeypatch.setenv("JAX_NPU_DEVICE", "emulator-fp16")

    def function(w, x):
        y = ((jnp.clip(jnp.round(x @ w / 0.03) + zero, low, high) - zero) * 0.03) @ w
        return into_a_dot(y * lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + 1e-6))

    x = normal(4, 8) * np.float32([[1], [0], [1], [0]])
    assert check(function, W, x, tolerance=2e-2)["fake_quantize"] == 1
    assert not np.asarray(jax.jit(function)(on_npu(W), x))[1::2].any()
