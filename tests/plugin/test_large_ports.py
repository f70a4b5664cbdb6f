"""The emulator reads large inputs and writes large results where XLA holds them, and that place changes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from support import assert_close, counting, normal, on_cpu, on_npu

W = normal(64, 64, scale=0.1)


def layer(x, skip):
    y = jnp.tanh(x @ W) + x * skip
    return y @ W, y


@pytest.mark.parametrize("device", ["emulator", "emulator-fp16"])
@pytest.mark.emulator
def test_later_calls_read_their_own_inputs_and_leave_earlier_results_alone(device, monkeypatch):
    monkeypatch.setenv("JAX_NPU_DEVICE", device)
    dtype = np.float32 if device == "emulator" else np.float16
    function = jax.jit(lambda x, skip: [y.astype(dtype) for y in layer(x, skip)])
    inputs = [normal(1024, 64, seed=seed).astype(dtype) for seed in range(4)]
    skip = on_npu(inputs.pop())
    with counting() as grown:
        results = jax.block_until_ready([function(on_npu(x), skip) for x in inputs])
    assert (grown["region_calls"], grown["host_fallbacks"]) == (3, 0)
    for x, actual in zip(inputs, results, strict=True):
        assert_close(actual, on_cpu(function, x, np.asarray(skip)), 5e-3)


@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_the_last_element_of_a_large_input_is_checked(value):
    function, x = jax.jit(lambda x: jax.nn.relu(x @ W)), normal(1025, 64)
    jax.block_until_ready(function(on_npu(x.copy())))
    x[-1, -1] = value
    with counting() as grown:
        actual = jax.block_until_ready(function(on_npu(x)))
    assert (grown["region_calls"], grown["host_fallbacks"]) == (0, 1)
    np.testing.assert_array_equal(np.isfinite(actual), np.isfinite(on_cpu(function, x)))
