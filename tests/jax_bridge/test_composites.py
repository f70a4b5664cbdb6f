from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from support import assert_close, check, normal, on_cpu, on_npu

FUNCTIONS = {
    "erfc": jax.lax.erfc,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "slope of erf": jax.grad(lambda x: jax.lax.erf(x).sum()),
    "relu": jax.nn.relu,  # Another function with a custom derivative.
}
every_function = pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)


@every_function
@pytest.mark.parametrize("shape", ["3, 2", "b, 2"])
@pytest.mark.parametrize("platforms", [["npu"], ["cpu", "npu"]], ids="+".join)
def test_it_can_be_exported(function, shape, platforms):
    argument, x = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), np.float32), normal(3, 2)
    exported = jax.export.export(jax.jit(function), platforms=platforms)(argument)
    assert_close(exported.call(on_npu(x)), on_cpu(function, x))


@every_function
def test_the_host_keeps_every_digit(function):
    x = np.linspace(-9, 9, 1001, dtype=np.float32)
    np.testing.assert_array_equal(jax.jit(function)(on_npu(x)), on_cpu(function, x))


def test_a_namesake_of_jaxs_function_is_computed_as_written():
    @jax.custom_jvp
    def exp_neg_sq(x):
        return jnp.exp(-x) ** 2

    exp_neg_sq.defjvps(lambda tangent, y, _: -2 * y * tangent)
    check(lambda w, x: exp_neg_sq(x @ w) @ w, normal(16, 16, scale=0.1), normal(8, 16))
