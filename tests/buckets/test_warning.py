"""The warning about many shapes shows the call of `bucket` to write."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

import jax_npu
from support import assert_close, counting, normal, on_cpu, on_npu

WEIGHTS = {"w": normal(16, 16), "b": normal(16)}


def test_the_call_in_the_warning_runs(caplog):
    def model(params, unused, batch, mask):
        return (jnp.tanh(batch["x"] @ params["w"] + params["b"]) * mask[..., None]).mean(1) * batch["scale"]

    def arguments(rows, length):
        return 0.5, {"x": normal(rows, length, 16), "scale": normal(16)}, normal(rows, length)

    function, params = jax.jit(model), on_npu(WEIGHTS)
    for length in range(3, 13):
        *others, mask = arguments(1 + length % 2, length)
        function(params, *others, mask=mask)
    (warning,) = caplog.messages
    call = warning[warning.index("jax_npu.bucket") :]
    shapes, sizes = (None, None, {"scale": None, "x": "n, m, ..."}, "n, m"), {"n": (1, 2), "m": (4, 16)}
    assert "jit_model" in warning and call == f"jax_npu.bucket(model, {shapes}, {sizes})"
    *others, mask = arguments(2, 13)
    result = eval(call, {"jax_npu": jax_npu, "model": model})(params, *others, mask=mask)
    assert_close(result, on_cpu(model, WEIGHTS, *others, mask))


def test_a_pytree_of_the_users_own_gets_a_placeholder(caplog):
    class Batch(NamedTuple):
        x: jax.Array
        scale: float

    function, params = jax.jit(lambda params, batch: batch.x @ params["w"] * batch.scale), on_npu(WEIGHTS)
    for rows in range(2, 11):
        function(params, Batch(normal(rows, 16), 2.0))
    (warning,) = caplog.messages
    assert "(None, <a pytree like this argument, with the leaves ['n, ...', None]>)" in warning


def test_many_buckets_get_no_warning(caplog):
    function = jax_npu.bucket(lambda params, x: x @ params["w"], (None, "t, _"), {"t": range(2, 12)})
    with counting() as grown:
        function.warm(on_npu(WEIGHTS), normal(3, 16))
    assert (grown["region_calls"], caplog.messages) == (10, [])
