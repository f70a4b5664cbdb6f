import jax
import pytest

import jax_npu
from jax_npu.jax_bridge import tracing
from support import assert_close, counting, normal, on_npu

W, X = normal(64, 64), normal(8, 64)
WRAPPERS = {
    "directly": lambda f: f,
    "in an inner jit": lambda f: lambda x: jax.jit(f)(-x) * -1,
    "in a branch": lambda f: lambda x: jax.lax.cond(x.sum() < 1e9, jax.jit(f), lambda x: x, x),
}


@pytest.mark.parametrize("place", [jax_npu.freeze, on_npu])
@pytest.mark.parametrize("how", WRAPPERS)
def test_weights_on_the_npu_place_a_call_with_numpy_data(how, place, npu):
    w = place(W)
    function = jax.jit(WRAPPERS[how](lambda x: x @ w))
    assert tracing.closes_over_npu(function, (X,), {})
    for x in X, 2 * X, jax.numpy.asarray(X), X[:4]:
        with counting() as grown:
            y = function(x)
        assert (y.device, grown["region_calls"]) == (npu, 1)
        assert_close(y, x @ W)


def test_other_functions_stay_on_the_cpu():
    w = jax.numpy.asarray(W)
    assert jax.jit(lambda x: x @ w)(X).device.platform == "cpu"
    assert not tracing.closes_over_npu(lambda x: x @ w, (X,), {})
