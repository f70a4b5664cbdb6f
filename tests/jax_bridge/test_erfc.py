from functools import partial

import jax
import numpy as np
import pytest

from support import assert_close, normal, on_cpu, on_npu


@pytest.mark.parametrize("function", [jax.lax.erfc, partial(jax.nn.gelu, approximate=False)], ids=["erfc", "gelu"])
@pytest.mark.parametrize("shape", ["3, 2", "b, 2"])
def test_it_can_be_exported(function, shape):
    argument, x = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), np.float32), normal(3, 2)
    exported = jax.export.export(jax.jit(function), platforms=["npu"])(argument)
    assert_close(exported.call(on_npu(x)), on_cpu(function, x))
