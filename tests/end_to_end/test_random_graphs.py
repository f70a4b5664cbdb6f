import os

import jax
import jax.numpy as jnp
from hypothesis import example, given, settings
from hypothesis import strategies as st
from jax import lax

import jax_npu
from jax_npu.compiler.plan.region import Region
from support import assert_close, counting, into_a_dot, normal, on_cpu, on_npu

SHAPE = (2, 4, 4, 4)
NHWC = ("NHWC", "HWIO", "NHWC")
# Each takes the weights and two earlier values. All are continuous, so that rounding cannot tip a result.
OPS = {
    "dense": lambda p, a, b: a @ p["w"] + p["b"],
    "left": lambda p, a, b: jnp.einsum("ij,bjkl->bikl", p["w"], a),
    "pair": lambda p, a, b: jnp.einsum("bikl,bjkl->bijk", a, b) / 4,
    "conv": lambda p, a, b: lax.conv_general_dilated(a, p["k"], (1, 1), "SAME", dimension_numbers=NHWC),
    "pool": lambda p, a, b: lax.reduce_window(a, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 1, 1, 1), "SAME"),
    "add": lambda p, a, b: a + b,
    "gate": lambda p, a, b: a * jnp.tanh(b),
    "scale": lambda p, a, b: (a - 0.25) * p["b"][:, None],
    "relu": lambda p, a, b: jax.nn.relu(a),
    "gelu": lambda p, a, b: jax.nn.gelu(a),
    "where": lambda p, a, b: jnp.where(a > b, a, b),
    "softmax": lambda p, a, b: jax.nn.softmax(a, 1),
    "norm": lambda p, a, b: (a - a.mean(-1, keepdims=True)) / jnp.sqrt(a.var(-1, keepdims=True) + 0.1),
    "spread": lambda p, a, b: jnp.broadcast_to(a.mean(2)[:, None], SHAPE),
    "turn": lambda p, a, b: a.transpose(0, 3, 1, 2),
    "shuffle": lambda p, a, b: a.reshape(2, 2, 2, 16).swapaxes(1, 2).reshape(SHAPE),
    "splice": lambda p, a, b: jnp.concatenate([a[:, :, :1], b[:, ::-1, 1:]], 2),
    "shift": lambda p, a, b: jnp.pad(a, [(0, 0), (1, 0), (0, 0), (0, 0)])[:, :4],
    "update": lambda p, a, b: lax.dynamic_update_slice(a, b[:, :1], (0, jnp.int32(p["b"][0] > 0) + 1, 0, 0)),
    "sort": lambda p, a, b: jnp.sort(a, 1),
    "cumsum": lambda p, a, b: lax.cummax(a, 2),
    "exact": lambda p, a, b: jnp.dot(a, p["w"], precision="highest"),
    "loop": lambda p, a, b: lax.fori_loop(0, 2, lambda _, h: jnp.tanh(h @ p["w"] + b), a),
}
PARAMS = {"w": normal(4, 4, scale=0.5), "b": normal(4), "k": normal(3, 3, 4, 4, scale=0.2)}
back = st.integers(1, 4)


def assert_each_step_follows_its_inputs(plan):
    ready = set(plan.program.main.arguments)
    for step in plan.schedules[plan.program.main]:
        is_region = isinstance(step, Region)
        assert ready.issuperset(step.operands if is_region else step.inputs)
        ready.update(step.results if is_region else [step])
    assert ready.issuperset(plan.program.main.results)


@settings(max_examples=int(os.environ.get("JAX_NPU_TEST_GRAPHS", 16)), deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.sampled_from(sorted(OPS)), back, back), min_size=3, max_size=12), st.booleans())
@example([(name, 1, 2) for name in list(OPS)[::2]], True)  # So that a short run has every op.
@example([(name, 1, 2) for name in list(OPS)[1::2]], False)
def test_partitions_have_no_cycle_and_give_the_cpus_values(steps, frozen):
    def function(params, x):
        values = [x, x @ params["w"]]
        for name, a, b in steps:
            values.append(OPS[name](params, values[-min(a, len(values))], values[-min(b, len(values))]))
        return values[1], values[len(values) // 2], values[-2], into_a_dot(values[-1])

    args = (jax_npu.freeze if frozen else on_npu)(PARAMS), on_npu(normal(*SHAPE))
    flat = (lambda *args: function(*args)) if frozen else (lambda b, k, w, x: function({"w": w, "b": b, "k": k}, x))
    args = args if frozen else jax.tree.leaves(args)
    assert_each_step_follows_its_inputs(jax_npu.explain(flat, *args)._plan)
    with counting() as grown:
        actual = jax.jit(flat)(*args)
    assert grown["device_flops"] and not grown["host_fallbacks"]
    assert_close(actual, on_cpu(flat, *args))
