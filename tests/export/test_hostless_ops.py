"""The ops that the plugin leaves to the host keep XLA's meaning in an exported model."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_npu
from exported import assert_equal, exported_like_jax, on_cpu, run
from hostless_programs import EDGES, PROGRAMS, floats
from jax_npu.runtime.quantise.exact import run_in_f32


def kinds(model):
    return [op.get_type_name() for op in model.get_ops()]


@pytest.mark.parametrize("name", PROGRAMS)
def test_like_jax(name):
    fn, examples, others = PROGRAMS[name]
    model, expected = jax_npu.to_openvino(fn, None, *examples), on_cpu(fn, *others)
    assert_equal(run(model, *others), expected)
    if name == "arithmetic":  # Without its snippets, the CPU device fuses other ops, and may compute those in f32.
        assert_equal(run_in_f32(model, others), expected)


def test_a_power_of_two_divides_by_a_shift():
    model = exported_like_jax(lambda a: jnp.divmod(a, 8), [EDGES], [EDGES])
    assert set(kinds(model)) == {"Parameter", "Constant", "BitwiseRightShift", "BitwiseAnd", "Convert", "Result"}


def test_a_long_sort_is_stable():
    x = np.round(floats(50257) * 999)
    exported_like_jax(jnp.argsort, [np.zeros_like(x)], [x])


def test_a_scan_joins_its_outputs_once():
    model = exported_like_jax(
        lambda x: lax.scan(lambda h, y: (jnp.sin(h + y), h), x[0], x)[1], [floats(12, 4)], [floats(12, 4, seed=1)]
    )
    assert kinds(model).count("Concat") <= 2


def test_infinities_are_replaced_after_a_layer():
    def fn(x):
        y = x @ np.float32([[1, 1], [-1, 2]]) / x
        return jnp.nan_to_num(y, posinf=2, neginf=3), jnp.where(jnp.isinf(y), 0, y)

    exported_like_jax(fn, [floats(3, 2)], [np.float32([[1, 0], [np.nan, 1], [0, 3]])])


def test_sound_becomes_floats_without_int32():
    """Intel's compiler cannot convert int16 to int32."""
    sound = np.int16([-32768, -1, 5, 32767])
    model = exported_like_jax(lambda x: x.reshape(2, 2).T / 32768, [sound], [sound])
    assert "i32" not in {op.get_output_element_type(0).get_type_name() for op in model.get_ops()}


def test_nan_is_tested_only_where_it_would_be_lost():
    model = jax_npu.to_openvino(lambda x, n: (jnp.tanh(x), jnp.exp(n.astype(jnp.float32)), jnp.exp(x)), None, 1.0, 1)
    assert kinds(model).count("IsNaN") == 1


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda a: (a & 7).astype(jnp.float32).astype(jnp.uint32), "no form of it for uint32"),
        (lambda a: lax.bitcast_convert_type(a, jnp.float32), "the bits of a float"),
        (lambda a: lax.while_loop(lambda n: n > 0, lambda n: n // 2, a[0]), "loop whose length is unknown"),
        (lambda a: lax.while_loop(lambda c: c[0] > 0, lambda c: (c[0] + 100, -c[1]), (jnp.int8(100), a)), "loop"),
        (lambda a: lax.cond(a[0] > 0, lambda: jax.debug.print("{}", a), lambda: None) or a, "side effect"),
    ],
)
def test_refusals(fn, reason):
    with pytest.raises(ValueError, match=rf"test_hostless_ops.py:\d+: .*{reason}"):
        jax_npu.to_openvino(fn, None, EDGES)
