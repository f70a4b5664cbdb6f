"""The check of an exported model refuses what half precision spoils, at the right line, and nothing else."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_npu
from jax_npu.compiler.ir import ops
from jax_npu.compiler.lowering import elementwise
from jax_npu.compiler.lowering.hostless import sorts
from jax_npu.log import warn_once
from support import normal

W, X = normal(16, 16, scale=0.25), normal(32, 16, seed=1)


def overflow(x):
    y = x @ W
    y = jnp.exp(20 * y)  # At fault.
    return jnp.log1p(y) @ W


def underflow(x):
    y = 1e-4 * x @ W
    y = y * jnp.roll(y, 1, 0)  # At fault.
    return y / abs(y).max()


def cancellation(x):
    y = x @ W + 3000
    mean = y.mean(0)
    y = y - mean  # At fault.
    return jnp.tanh(y) @ W


def magnified(x):
    y = jnp.tanh(x @ W)
    y = jnp.sin(300 * y)  # At fault.
    return y @ W


def lost_epsilon(x):
    y = jax.nn.relu(x @ W)
    y = jnp.log(y + 1e-10)  # At fault.
    return y @ W


def huge_constant(x):
    y = jnp.tanh(x @ W)
    y = jnp.minimum(y, 0) * 1e7  # At fault.
    return jnp.tanh(y)


def blurred_choice(x):
    y = jnp.tanh(x @ W)
    y = y + 2000  # At fault.
    return y.argmax(-1)


def overflow_beside_a_mask(x):
    weights = jax.nn.softmax(jnp.where(x[:, :1].T > 0, x @ x.T, -jnp.inf))
    y = jnp.exp(20 * weights @ x)  # At fault.
    return jnp.log1p(y), jnp.where(x > 0, x, -1e9).argmax(-1)


FAULTS = {
    overflow: "beyond half",
    underflow: "too small",
    cancellation: "magnifies",
    magnified: "magnifies",
    lost_epsilon: "epsilon",
    huge_constant: "beyond half",
    blurred_choice: "magnify",
    overflow_beside_a_mask: "beyond half",
}


def experts(x, w=W):
    gates, chosen = lax.top_k(x @ w[:, :4], 2)
    outputs = jnp.einsum("td,tkde->tke", x, jnp.stack([w, w.T, -w, w[::-1]])[chosen])
    return (jax.nn.softmax(gates)[..., None] * outputs).sum(1)


def near_ties(x):
    y = jnp.concatenate([y := x @ W, y * (1 + 1e-5), y * (1 - 1e-5)], -1)
    is_above = y[:, :16] < y[:, 16:32]
    return y.argmax(-1), lax.top_k(y, 4), y.argsort(), is_above, is_above.sum(), (1000 * y).astype(np.int32)


SOUND = {
    "near ties": near_ties,
    "thresholds": lambda x: ((y := x @ W) > 0.3, jnp.where(y > 0.3, y, 0) @ W, jnp.round(4 * y), x * 0 + 0.3 > 0.3),
    "experts": experts,
    "NaN": lambda x: (jnp.log(x), jax.nn.relu(jnp.sqrt(x + 2.5)) @ W, jnp.log(x).argmax(-1)),
    "infinities": lambda x: (jnp.log(1.0 * (x > 0)), jnp.where(x > 0, x @ W, -jnp.inf).argmax(-1)),
    "passed on": lambda x: (x, x, W, jnp.arange(5000), True),
    "bf16": lambda x: ((y := jnp.tanh(x.astype(jnp.bfloat16) @ W.astype(jnp.bfloat16))), y.argmax(-1), y > 0.5),
}


@pytest.mark.parametrize("function", FAULTS)
def test_a_fault_is_refused_at_its_line(function):
    lines, first = inspect.getsourcelines(function)
    (line,) = (number for number, text in enumerate(lines, first) if "# At fault." in text)
    with pytest.raises(ValueError, match=rf"{function.__name__}: \w+ at test_check.py:{line}: .*{FAULTS[function]}"):
        jax_npu.to_openvino(function, None, X)


def test_sound_results_are_not_refused():
    jax_npu.to_openvino(lambda x: [each(x) for each in SOUND.values()], None, X)


def test_examples_that_show_nothing(caplog):
    with pytest.raises(ValueError, match="nothing but NaN"):
        jax_npu.to_openvino(lambda x: x / x, None, 0 * X)
    warn_once.cache_clear()
    jax_npu.to_openvino(lambda x: (x @ W).argmax(-1), None, 0 * X)
    assert "all zeros" in caplog.text


def test_a_choice_must_follow_from_its_floats(monkeypatch):
    monkeypatch.setattr(sorts, "sort_keys", lambda x, is_rising, nan_is_first: x)
    with pytest.raises(ValueError, match="differs from JAX's"):
        jax_npu.to_openvino(lambda x: (x @ W).argmin(-1), None, X)


def compressed(kind):
    def layers(w, x):
        return (y := jnp.tanh(x @ w) @ w), y.argmax(-1)

    return jax_npu.to_openvino(layers, jax_npu.freeze(normal(128, 128, scale=0.1), kind), normal(32, 128, seed=1))


def test_the_error_of_compression_is_no_fault():
    assert "int4" in compressed("int4").get_rt_info(["jax_npu", "weights"]).astype(str)


def test_a_compressed_model_is_not_only_compared_with_itself(monkeypatch):
    monkeypatch.setitem(elementwise._ONE_TO_ONE, "tanh", ops.Erf)
    with pytest.raises(ValueError, match="differs from JAX's"):
        compressed("int8")
