"""What `to_openvino` takes, and the ports and facts of the model that it returns."""

import inspect
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_npu
from exported import assert_equal, on_cpu, run
from jax_npu.compiler.emit.openvino_import import ov

RANDOM = np.random.default_rng(0)
W, X, OTHER = (RANDOM.standard_normal(shape, np.float32) for shape in ((16, 8), (4, 16), (4, 16)))


def ports_of(ports):
    assert all(len(port.names) == 1 for port in ports)
    return {port.any_name: (port.element_type.get_type_name(), tuple(port.shape)) for port in ports}


def test_a_saved_file_has_named_ports_in_the_programs_types_and_says_what_made_it(tmp_path, monkeypatch):
    def detect(params, frame, state, unused, position, *more):
        scores = frame.reshape(4, 16) / 255 @ params["w"] * position + more[0]
        new = {"seen": state["seen"], "sums": [state["sums"][0] + 1]}
        return {"scores": scores, "again": scores, "state": new, "bright": frame // 2, "fixed": params["w"][0]}

    def inputs(seed):
        frame = np.random.default_rng(seed).integers(0, 256, (1, 8, 8), np.uint8)
        state = {"seen": np.array([True, seed > 0]), "sums": [np.full(3, seed, np.float16)]}
        return frame, state, np.zeros(2, np.int16), seed + 1, np.float32(seed)

    monkeypatch.setenv("JAX_NPU_PLATFORM", "5010")
    ov.save_model(jax_npu.to_openvino(detect, {"w": W}, *inputs(0)), tmp_path / "model.xml", compress_to_fp16=False)
    model = ov.Core().read_model(tmp_path / "model.xml")

    assert list(ports_of(model.inputs).items()) == [
        ("frame", ("u8", (1, 8, 8))),
        ("state.seen", ("boolean", (2,))),
        ("state.sums.0", ("f16", (3,))),
        ("unused", ("i16", (2,))),
        ("position", ("i32", ())),
        ("input_4", ("f32", ())),
    ]
    assert list(ports_of(model.outputs).items()) == [
        ("again", ("f32", (4, 8))),
        ("bright", ("u8", (1, 8, 8))),
        ("fixed", ("f32", (8,))),
        ("scores", ("f32", (4, 8))),
        ("state_out.seen", ("boolean", (2,))),
        ("state_out.sums.0", ("f16", (3,))),
    ]
    assert_equal(run(model, *inputs(2)), on_cpu(detect, {"w": W}, *inputs(2)))
    facts = {key: model.get_rt_info(["jax_npu", key]).astype(str) for key in ("function", "platform", "jax")}
    assert facts == {"function": "detect", "platform": "5010", "jax": jax.__version__}


class Pair(NamedTuple):
    first: jax.Array
    rest: tuple


class Layer:
    def __call__(self, features):
        return Pair(features @ W, (features,))


@pytest.mark.parametrize(
    ("fn", "params", "names"),
    [
        (lambda x: x @ W, None, ["x", "output"]),
        (lambda x, scale=1.0: (x @ W * scale,), None, ["x", "output.0"]),
        (lambda params, x: x @ W, None, ["x", "output"]),
        (jax.jit(lambda w, pixels: pixels @ w), W, ["pixels", "output"]),
        (partial(lambda w, x, scale: x @ w * scale, scale=1), W, ["x", "output"]),
        (lambda model, x: model[1](x @ model[0]), (W, jnp.asarray), ["x", "output"]),
        (Layer(), None, ["features", "first", "rest.0"]),
    ],
    ids=["closure", "default", "unused-params", "jitted", "partial", "static-leaf", "object"],
)
def test_ways_to_give_a_function(fn, params, names):
    model = jax_npu.to_openvino(fn, params, X)
    assert [port.any_name for port in (*model.inputs, *model.outputs)] == names
    assert_equal(run(model, OTHER)[:1], [OTHER @ W])


def test_arrays_may_be_on_the_npu_and_no_region_is_compiled():
    before, npu = jax_npu.stats(), jax.devices("npu")[0]
    closed_over = jax.device_put(W, npu)
    model = jax_npu.to_openvino(lambda w, x: x @ w + x @ closed_over, jax_npu.freeze(W), jax.device_put(X, npu))
    assert_equal(run(model, OTHER), [2 * OTHER @ W])
    assert jax_npu.stats()["device_compiles"] == before["device_compiles"]


def test_a_known_loop_is_unrolled_and_a_resize_needs_no_host():
    def fn(x):
        last, every = lax.scan(lambda h, row: (jnp.tanh(W @ h + row)[:8], h), jnp.zeros(8), x)
        return last, jax.image.resize(every, (8, 16), "linear")

    assert_equal(run(jax_npu.to_openvino(fn, None, X), OTHER), on_cpu(fn, OTHER))


def test_as_many_heads_as_tokens_are_right_with_the_cpu_devices_own_fusions():
    w = RANDOM.standard_normal((3, 32, 32), np.float32) / 6

    def attend(x):
        return jax.nn.dot_product_attention(*((x @ each).reshape(1, 4, 4, 8) for each in w))

    example, other = RANDOM.standard_normal((2, 1, 4, 32), np.float32)
    assert_equal(run(jax_npu.to_openvino(attend, None, example), other), on_cpu(attend, other))


def with_a_callback(x):
    return jax.pure_callback(np.sin, x, x) @ W


def with_a_print(x):
    return jax.debug.print("{}", x) or x @ W


def with_an_open_loop(x):
    return lax.while_loop(lambda y: y.sum() < 100, lambda y: y + 1, x @ W)


def with_a_factorisation(x):
    return jnp.linalg.cholesky(x[:, :4])


def with_the_highest_precision(x):
    return jnp.matmul(x, W, precision="highest")


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (with_a_callback, "callback"),
        (with_a_print, "callback"),
        (with_an_open_loop, "loop whose length is unknown"),
        (with_a_factorisation, "no form"),
        (with_the_highest_precision, "highest precision"),
    ],
)
def test_an_op_without_a_form_is_named_with_its_line(fn, reason):
    line = inspect.getsourcelines(fn)[1] + 1
    with pytest.raises(ValueError, match=rf"cannot export {fn.__name__}: .*test_interface.py:{line}\b.*{reason}"):
        jax_npu.to_openvino(fn, None, X)


def test_a_port_that_intels_compiler_refuses_gets_a_warning(caplog):
    samples = np.arange(4, dtype=np.int16)
    jax_npu.to_openvino(lambda sound: sound / 32768, None, samples)
    assert not caplog.text
    jax_npu.to_openvino(lambda counts: counts.astype(np.int32) + 1, None, samples)
    assert "may refuse the type of counts" in caplog.text


def test_64_bits_are_refused_since_the_npu_would_cut_them():
    with jax.enable_x64(), pytest.raises(ValueError, match=r"ids.*int64"):
        jax_npu.to_openvino(lambda ids: ids + 1, None, np.arange(3))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((W, None, X), TypeError, "takes a function"),
        ((jnp.tanh, X), TypeError, "needs an example of each input"),
        ((lambda x: x, None, jax.ShapeDtypeStruct((2,), np.float32)), TypeError, "x is a ShapeDtypeStruct"),
        ((lambda x: x, None, X[:0]), ValueError, "x is empty"),
        ((lambda ids: ids, None, np.array([2**40])), ValueError, "ids has integers beyond int32"),
        ((lambda x, train: x if train else -x, None, X, False), TypeError, "Bind a setting with functools.partial"),
        ((lambda x: None, None, X), TypeError, "returns no array"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        jax_npu.to_openvino(*arguments)
