"""What `bucket` cannot prove is an error, which names the user's line and says what to do."""

from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_npu

REFUSED = {
    "len": (lambda x: x / len(x), r"Write x.shape\[0\] for len\(x\)"),
    "a branch": (lambda x: x if x.shape[0] > 4 else -x, "jnp.where for a branch"),
    "a set": (lambda x: x * (x.shape[0] in {1, 5}), "cannot be searched for t, but a tuple can"),
    "a dict": (lambda x: x * {5: 2}.get(x.shape[0], 3), "cannot be searched for t"),
    "a dict with a default": (lambda x: x * Counter([5, 5])[x.shape[0]], "cannot be searched for t"),
    "squeeze": (lambda x: x.squeeze(), "axis=None"),
    "associative_scan": (lambda x: lax.associative_scan(jnp.add, x), "use another or keep that axis fixed"),
    "a search of the axis": (lambda x: jnp.searchsorted(x, 0.5), "use another or keep that axis fixed"),
    "fft": (lambda x: jnp.fft.rfft(x), r"cannot pad fft of \(t,\).* keep that axis fixed"),
    "a shuffle": (lambda x: jax.random.permutation(jax.random.key(0), x), "use another or keep that axis fixed"),
    "a print": (lambda x: jax.debug.print("{}", x), "cannot pad debug_print.* Move that line out"),
    "a varying stride": (lambda x: lax.slice(x, [0], x.shape, [x.shape[0] // 2 + 1]), "strides must be fixed"),
    "another generator": (lambda x: jax.random.bits(jax.random.key(0, impl="rbg"), x.shape), "default generator"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_the_error_has_the_line_and_advice(name):
    function, advice = REFUSED[name]
    with pytest.raises(ValueError, match=advice) as error:
        jax_npu.bucket(function, ("t",), {"t": (8,)})(np.ones(5, np.float32))
    assert f"at test_refusals.py:{function.__code__.co_firstlineno}:" in str(error.value)


def test_the_maximum_of_an_empty_slice_raises_as_without_buckets():
    bucketed = jax_npu.bucket(lambda x: x[1:].max(), ("t",), {"t": (8,)})
    with pytest.raises(ValueError, match="zero-size array"):
        bucketed(np.ones(1, np.float32))


def test_two_variables_for_one_length_are_named_as_the_cause():
    with pytest.raises(ValueError, match="need the same variable"):
        jax_npu.bucket(lambda x, y: x + y, ("s", "t"))(np.ones(3), np.ones(3))
