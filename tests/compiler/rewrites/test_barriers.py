"""Reading through `optimization_barrier`, and so through `jax.checkpoint`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_npu
from jax_npu.compiler.hlo.read import read_program
from jax_npu.compiler.rewrites import barriers
from jax_npu.compiler.rewrites.pipeline import prepare
from jax_npu.jax_bridge import tracing
from rewriting import cases, compared, count
from support import assert_close, counting, normal, on_cpu

ARGUMENTS = normal(64, 2, scale=0.1), normal(2, 64, 64, scale=0.1), normal(4, 64)
barrier = lax.optimization_barrier


def step(wrap, scans=False):
    layer = wrap(lambda a, x, w: (x + jnp.tanh(x @ w + x @ a @ a.T), None))

    def loss(a, w, x):
        x = lax.scan(partial(layer, a), x, w)[0] if scans else layer(a, layer(a, x, w[0])[0], w[1])[0]
        return jnp.mean(x**2)

    return jax.value_and_grad(loss)


def prepared(function):
    return prepare(tracing.lower(function, ARGUMENTS, {})[0])


SAVING_DOTS = partial(jax.checkpoint, policy=jax.checkpoint_policies.dots_saveable)
STEPS = {"plain": step(jax.checkpoint), "scanned, with a policy": step(SAVING_DOTS, scans=True)}


@cases(STEPS)
def test_a_step_under_a_checkpoint_is_one_launch_and_copies_no_frozen_weight(case):
    (a, w, x), function = ARGUMENTS, jax.jit(case)
    frozen = jax_npu.freeze(w)
    with counting() as grown:
        results = jax.block_until_ready(function(a, frozen, x))
    assert (grown["region_calls"], grown["host_fallbacks"]) == (1, 0) and grown["bytes_copied"] < w[0].nbytes / 2
    assert_close(results, on_cpu(case, *ARGUMENTS))


def test_a_checkpoint_adds_no_dot():
    assert count(prepared(step(jax.checkpoint)))["dot_general"] == count(prepared(step(lambda f: f)))["dot_general"]


def test_activations_that_are_too_large_to_hold_keep_their_barriers(monkeypatch):
    monkeypatch.setattr(barriers, "_MOST_HELD_BYTES", 1000)
    kept = [op for op in prepared(step(jax.checkpoint)).main.ops if op.name == "optimization_barrier"]
    assert [[x.shape for x in op.inputs] for op in kept] == [[(4, 64), (4, 64)], [(4, 64)]]
    compared("free-weights-of-barriers", step(jax.checkpoint), ARGUMENTS, tolerance=1e-6)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: barrier(x + 2.0**23) - 2.0**23,
        lambda x: barrier((x.astype(jnp.bfloat16), x))[0].astype(np.float32),
        lambda x: lax.reduce_precision(x.astype(jnp.bfloat16), 8, 7).astype(np.float32),
        lambda x: lax.reduce_precision(barrier(x), 8, 7),
        lambda x: barrier((x + 2.0**23).reshape(2, 4)) - 2.0**23,
        lambda x: x + barrier(jnp.full(8, 2.0**23)) - barrier(jnp.full(8, 2.0**23)),
        lambda x: barrier(jnp.exp(x.astype(jnp.bfloat16) / 8)).astype(np.float32),
    ],
)
def test_the_host_still_rounds_where_a_barrier_made_it(function):
    assert not count(compared("free-activations-of-barriers", function, (normal(8, scale=9),)))["optimization_barrier"]


def test_a_loop_does_not_carry_what_only_passes_through_a_barrier():
    def function(a, w, x):
        return lax.fori_loop(0, 3, lambda _, state: barrier((state[0], state[1] @ state[0][0])), (w, x))

    program = read_program(tracing.lower(function, ARGUMENTS, {})[0])
    assert {x.shape for x in program.carries()} == {(), (4, 64)}
