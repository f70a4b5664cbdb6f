import jax
import numpy as np
import pytest

from jax_npu.compiler.hlo.write import part_module
from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import constant, for_host, subtract
from jax_npu.compiler.ir.node import Node, Trait
from jax_npu.compiler.rewrites.pipeline import prepare
from jax_npu.jax_bridge import tracing
from jax_npu.runtime.evaluation import evaluate
from small_graphs import after, assert_prints, assert_unchanged

X = np.array([[-1, 0, 2], [3, 0.5, -4]], np.float32)
HALF = constant([[0.5]])
# For each op: its graph from x, and its value from X.
ON_HOST = {
    ops.Abs: (ops.Abs, abs(X)),
    ops.Add: (lambda x: ops.Add(x, HALF), X + 0.5),
    ops.Broadcast: (lambda x: ops.Broadcast(ops.ReduceMax(x, (0,)), (2, 3)), np.tile(X.max(0), (2, 1))),
    ops.Concat: (lambda x: ops.Concat((x, x), 1), np.hstack([X, X])),
    ops.Divide: (lambda x: ops.Divide(x, HALF), X * 2),
    ops.Equal: (lambda x: ops.Equal(x, HALF), X == 0.5),
    ops.Greater: (lambda x: ops.Greater(x, HALF), X > 0.5),
    ops.Log: (lambda x: ops.Log(ops.ToFloat(ops.Greater(x, HALF))), np.where(X > 0.5, 0, -np.inf)),
    ops.LogicalAnd: (lambda x: ops.LogicalAnd(ops.Greater(x, HALF), ops.Equal(x, x)), X > 0.5),
    ops.LogicalNot: (lambda x: ops.LogicalNot(ops.Greater(x, HALF)), X <= 0.5),
    ops.LogicalOr: (lambda x: ops.LogicalOr(ops.Greater(x, HALF), ops.Equal(x, HALF)), X >= 0.5),
    ops.Maximum: (lambda x: ops.Maximum(x, HALF), np.maximum(X, 0.5)),
    ops.Minimum: (lambda x: ops.Minimum(x, HALF), np.minimum(X, 0.5)),
    ops.Multiply: (lambda x: ops.Multiply(x, HALF), X / 2),
    ops.ReduceMax: (lambda x: ops.ReduceMax(x, (1,)), X.max(1, keepdims=True)),
    ops.Reshape: (lambda x: ops.Reshape(x, (6,)), X.ravel()),
    ops.Select: (lambda x: ops.Select(ops.Greater(x, HALF), x, HALF), np.maximum(X, 0.5)),
    ops.Slice: (lambda x: ops.Slice(x, (range(1, 2), range(0, 3, 2))), X[1:, ::2]),
    ops.Subtract: (lambda x: ops.Subtract(x, HALF), X - 0.5),
    ops.Take: (lambda x: ops.Take(x, ops.Constant(np.int32([2, 0])), 1), X[:, [2, 0]]),
    ops.ToFloat: (lambda x: ops.ToFloat(ops.Greater(x, HALF)), X > 0.5),
    ops.Transpose: (lambda x: ops.Transpose(x, (1, 0)), X.T),
    ops.Upsample: (lambda x: ops.Upsample(x, (2, 6)), X.repeat(2, 1)),
}


@pytest.fixture
def program():
    return prepare(tracing.lower(jax.numpy.negative, (X,), {})[0])


@pytest.fixture
def x(program):
    return ops.Input(X.shape, program.main.arguments[0])


@pytest.mark.parametrize("name", ["move-masks-to-host", "move-row-masks-to-host"])
def test_a_value_for_the_host_becomes_an_input(name, x):
    assert_prints(after(name, ops.Tanh(for_host(subtract(1, x)))), "%0 = input : f32[2,3]\n%1 = tanh %0 : f32[2,3]")
    assert_unchanged(name, ops.Tanh(subtract(1, x)))


@pytest.mark.parametrize("op", ON_HOST, ids=lambda op: op.name)
def test_the_host_computes(op, program, x):
    build, expected = ON_HOST[op]
    (moved,) = after("move-masks-to-host", for_host(build(x)))
    (actual,) = evaluate(part_module(program, [x.source], [moved.source]), [X])
    np.testing.assert_array_equal(actual, expected)


def test_each_op_with_the_trait_is_listed_here():
    classes = [each for each in vars(ops).values() if isinstance(each, type) and issubclass(each, Node)]
    with_trait = {op for op in classes if op.has(Trait.ON_HOST) and not op.__subclasses__()}
    assert with_trait - {ops.Input, ops.Constant} == set(ON_HOST)
