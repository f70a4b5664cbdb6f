"""`bucket` wraps parts of JAX. Code that it is not tracing must see no change."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.errors import InconclusiveDimensionOperation

import jax_npu


def check_that_symbolic_sizes_are_as_in_jax():
    (t,) = jax.export.symbolic_shape("t")
    x = jax.ShapeDtypeStruct((t,), np.float32)
    assert (t == 1, t != 1, t in {1, 2}, bool(t - 1), t**2) == (False, True, False, True, t * t)
    assert -(-t // 2) != (t - 1) // 2 + 1
    with pytest.raises(InconclusiveDimensionOperation):
        t >= 2  # noqa: B015
    with pytest.raises(InconclusiveDimensionOperation):  # While `bucket` traces, this check assumes t >= 2.
        jax.eval_shape(lambda x: jax.lax.slice(x, [0], [2]), x)
    with pytest.raises(ValueError, match="negative powers"):
        t**-1


def test_another_thread_and_later_code_get_the_answers_of_jax():
    def function(x):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(check_that_symbolic_sizes_are_as_in_jax).result()
        return x.sum()

    assert jax_npu.bucket(function, "t")(np.ones(3, np.float32)) == 3
    check_that_symbolic_sizes_are_as_in_jax()


def test_indices_of_numpy_need_no_filter_of_warnings():
    function = jax_npu.bucket(lambda x: x[np.array([0, -1])] + x[np.int64(1)] + x[[0, 1],], "t")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        np.testing.assert_array_equal(function(jnp.arange(3.0)), [1, 4])
