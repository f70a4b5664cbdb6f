"""What an example at position 0 cannot show: sines and differences of large positions are right in half precision."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_npu
from exported import assert_equal, on_cpu, run
from support import normal

FREQUENCIES = np.float32(1e4 ** -np.linspace(0, 1, 8))
TABLE = np.arange(30_010, dtype=np.float32)[:, None] * FREQUENCIES


def floats(x):
    return x.astype(jnp.float32)


def as_transformers(at):
    frequencies = jnp.broadcast_to(FREQUENCIES[None, :, None], (2, 8, 1))
    half = jnp.matmul(frequencies, floats(at.reshape(2, 1, 2)), precision="highest").mT
    return jnp.concatenate([half, half], -1)


ANGLES = {
    "outer": lambda at: jnp.outer(at, FREQUENCIES),
    "einsum": lambda at: jnp.einsum("i,j->ij", at, FREQUENCIES),
    "highest": lambda at: jnp.einsum("i,j->ij", floats(at), FREQUENCIES, precision="highest"),
    "matmul": lambda at: floats(at)[:, None] @ FREQUENCIES[None],
    "transformers": as_transformers,
    "timescales": lambda at: at[:, None] / (1 / FREQUENCIES),
    "repeated": lambda at: jnp.repeat(at[:, None] * FREQUENCIES, 2, -1),
    "tiled": lambda at: jnp.tile(at[:, None] * FREQUENCIES, 2),
    "scaled": lambda at: (at / 3)[:, None] * FREQUENCIES,
    "scaled twice": lambda at: at[:, None] * FREQUENCIES / np.linspace(1, 8, 8) * 0.7,
    "offset": lambda at: (floats(at) + 0.5)[:, None] * FREQUENCIES + np.pi / 2,
    "from a start": lambda at: (floats(at[0]) + jnp.arange(4.0))[:, None] * FREQUENCIES,
    "relative": lambda at: (floats(at)[:, None] - floats(at))[..., None] * FREQUENCIES,
    "padded": lambda at: (jnp.maximum(floats(at), 1) * (at % 2 == 0))[:, None] * FREQUENCIES,
    "two coordinates": lambda at: floats(at.reshape(2, 2)) @ np.stack([FREQUENCIES, FREQUENCIES[::-1]]),
    "longer frequencies": lambda at: at[:, None] * jnp.where(at.max() > 4096, FREQUENCIES / 4, FREQUENCIES),
    "rows of a table": lambda at: jnp.take(TABLE, at, axis=0),
    "slice of a table": lambda at: lax.dynamic_slice_in_dim(TABLE, at[0], 4),
    "one frequency": lambda at: at * (2 * np.pi / 24),
    "float steps": lambda at: jnp.take(np.float32([0, 981, 37.25, 500]), at % 4)[:, None] * FREQUENCIES,
}
WHOLE = {
    "difference": lambda at: floats(at)[:, None] - floats(at),
    "from constants": lambda at: jnp.clip(floats(at)[:, None] - np.arange(29_990.0, 30_010), -99, 99),
    "comparison": lambda at: floats(at)[:, None] + 1 > floats(at),
    "threshold": lambda at: floats(at) >= 30_001,
    "and back": lambda at: jnp.where(at > 0, floats(3 * at), 0).astype(jnp.int32),
}
START, LATE = np.zeros(4, np.int32), np.int32([30_000, 29_997, 30_003, 30_002])


def test_sines_are_right_at_position_30000():
    def sines(at):
        angles = {name: angle(at) for name, angle in ANGLES.items()}
        return {name: jnp.stack([jnp.sin(x), jnp.cos(x)]) for name, x in angles.items()}

    model, expected = jax_npu.to_openvino(sines, None, START), on_cpu(sines, LATE)
    # JAX's own angle is off by up to 0.001 there.
    for rounded, tolerance in (False, 2e-3), (True, 4e-3):
        for name, mine, theirs in zip(sorted(ANGLES), run(model, LATE, rounded=rounded), expected, strict=True):
            np.testing.assert_allclose(mine, theirs, 0, tolerance, err_msg=name)


def test_a_layer_may_add_to_an_angle():
    def waves(at, x):
        return jnp.sin(at[:, None] * FREQUENCIES + x @ normal(8, 8, scale=0.1))

    model, x = jax_npu.to_openvino(waves, None, START, normal(4, 8)), normal(4, 8, seed=1)
    assert_equal(run(model, LATE, x, rounded=True), on_cpu(waves, LATE, x), 5e-3)


def test_differences_and_comparisons_of_large_integers_are_exact():
    def whole(at):
        return [each(at) for each in WHOLE.values()]

    model = jax_npu.to_openvino(whole, None, LATE - 7)
    assert_equal(run(model, LATE, rounded=True), on_cpu(whole, LATE), 0)
    extremes = np.int32([2**31 - 128, -(2**31), 2**30, 0])
    assert_equal(run(model, extremes)[:1], on_cpu(whole, extremes)[:1], 1e-6)


@pytest.mark.parametrize(
    "function",
    [
        lambda at, x: jnp.sin(at[:, None] * x),
        lambda at, x: jnp.cos(jnp.sqrt(floats(at))[:, None] * FREQUENCIES) + x,
        lambda at, x: jnp.floor(at / 7)[:, None] * x,
        lambda at, x: (at / 7).astype(np.int32),
    ],
)
def test_what_would_be_wrong_only_at_a_large_position_is_refused(function):
    with pytest.raises(ValueError, match=rf"test_angles.py:{function.__code__.co_firstlineno}\b"):
        jax_npu.to_openvino(function, None, START, normal(8))
