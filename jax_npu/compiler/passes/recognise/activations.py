"""Recognises activations by what they compute, so that no spelling has to be foreseen.

A few elementwise ops on one value are a function of one number. Samples of it rule out most of the functions that the
NPU has. They say nothing of the values between them, so `formulas` must then prove the match that remains.
"""

import math
import operator
from collections.abc import Callable, Iterator
from functools import lru_cache, partial

import numpy as np

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.graph import walk
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import BF16, F16, F32
from jax_npu.compiler.passes.recognise.formulas import Function, Value, are_equal, erf, exp, log

_MAX_OPS = 12
# The large samples rule out a spelling that overflows, such as log(1 + exp(x)), where the activation does not.
_SAMPLES = np.array([-1, 2, -1e9, 1e9])
# Constants such as sqrt(2 / pi) are rounded to the program's type, and a coefficient may be the product of two.
_TOLERANCE = {F32: 1e-6, F16: 2.0**-10, BF16: 2.0**-8}


def _abs(x: Value) -> Value:
    return max(x, x * -1)


def _clamp(x: Value, low: float, high: float, **_: bool) -> Value:
    return min(max(x, low), high)


def _tanh(x: Value) -> Value:
    return 1 - 2 / (exp(2 * x) + 1)


def _softplus(x: Value) -> Value:
    return max(x, 0) + log(1 + exp(_abs(x) * -1))


def _gelu(x: Value, mode: str) -> Value:
    inner = erf(x / math.sqrt(2)) if mode == "erf" else _tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))
    return x * (1 + inner) / 2


# Each op is defined here as a function of its operands and, if it is unary, of its attributes.
_MEANING: dict[type[Node], Callable[..., Value]] = {
    ops.Abs: _abs,
    ops.Add: operator.add,
    ops.Clamp: _clamp,
    ops.Divide: operator.truediv,
    ops.Elu: lambda x: x if x > 0 else exp(x) - 1,
    ops.Erf: erf,
    ops.Erfc: lambda x: 1 - erf(x),
    ops.Exp: exp,
    ops.Expm1: lambda x: exp(x) - 1,
    ops.Gelu: _gelu,
    ops.Greater: operator.gt,
    ops.GreaterEqual: operator.ge,
    ops.Hsigmoid: lambda x: _clamp(x + 3, 0, 6) / 6,
    ops.Hswish: lambda x: x * _clamp(x + 3, 0, 6) / 6,
    ops.LeakyRelu: lambda x, slope: x if x > 0 else slope * x,
    ops.Less: operator.lt,
    ops.LessEqual: operator.le,
    ops.Log: log,
    ops.Log1p: lambda x: log(1 + x),
    ops.Maximum: max,
    ops.Minimum: min,
    ops.Mish: lambda x: x * _tanh(_softplus(x)),
    ops.Multiply: operator.mul,
    ops.Relu: lambda x: max(x, 0),
    ops.Select: lambda condition, x, y: x if condition else y,
    ops.Sigmoid: lambda x: 1 / (1 + exp(x * -1)),
    ops.Softplus: _softplus,
    ops.Subtract: operator.sub,
    ops.Swish: lambda x, beta: x / (1 + exp(x * -beta)),
    ops.Tanh: _tanh,
    ops.ToFloat: np.float64,
}

_X = ops.Input(())  # This stands for the operand of an activation until one is found.
_ACTIVATIONS = [
    *(op(_X) for op in (ops.Relu, ops.Hsigmoid, ops.Hswish, ops.Elu, ops.Sigmoid, ops.Softplus, ops.Mish)),
    ops.Clamp(_X, 0.0, 6.0),
    ops.Gelu(_X, "erf"),
    ops.Gelu(_X, "tanh"),
    ops.Swish(_X, 1.0),
    ops.Swish(_X, 1.702),  # This is known as quick GELU.
]


@np.errstate(all="ignore")
def recognise(node: Node) -> Node | None:
    """Replaces the longest run of elementwise ops that ends at this node and equals an activation."""
    may_end_one = len(node.inputs) > 1 or isinstance(node, ops.Log | ops.Log1p)
    if type(node) not in _MEANING or node.dtype.kind != "f" or not may_end_one:
        return None
    tolerance = _TOLERANCE.get(node.origin and node.origin.dtype, _TOLERANCE[F32])
    for x, steps in reversed(list(_functions_ending_at(node))):
        function = partial(_evaluate, x, steps)
        samples = _sample(function)
        leaky = [ops.LeakyRelu(_X, slope)] if 0 < (slope := -samples[0]) < 1 else []
        for activation in (*_ACTIVATIONS, *leaky):
            is_near = all(map(partial(math.isclose, rel_tol=0.05), samples, _samples_of(activation)))
            if is_near and are_equal(function, _meaning(activation), tolerance):
                return activation.on(x)
    return None


def _meaning(node: Node) -> Callable[..., Value]:
    names = node.attribute_fields if isinstance(node, ops.Unary) else ()
    return partial(_MEANING[type(node)], **{name: getattr(node, name) for name in names})


def _sample(function: Function) -> list[float]:
    return [float(function(x)) for x in _SAMPLES]


@lru_cache
def _samples_of(activation: Node) -> list[float]:
    return _sample(_meaning(activation))


def _evaluate(x: Node, steps: list[Node], value: Value) -> Value:
    values = {x: value}
    for node in steps:
        result = _meaning(node)(*(values[y] if y in values else np.float64(y.scalar) for y in node.inputs))
        # NumPy's floats are used, because Python's raise an error on a division by zero.
        values[node] = np.float64(result) if isinstance(result, int | float) else result
    return values[steps[-1]]


def _functions_ending_at(node: Node) -> Iterator[tuple[Node, list[Node]]]:
    """Each value that `node` is an elementwise function of, nearest first, with the ops between them, inputs first."""
    nearby, layer = {node}, [node]
    while layer and len(nearby) < 2 * _MAX_OPS:
        layer = [x for y in layer if type(y) in _MEANING for x in y.inputs if x.scalar is None and x not in nearby]
        nearby.update(layer)
    steps: list[Node] = []
    frontier = {node}
    for y in reversed(walk([node], lambda y: [x for x in y.inputs if x in nearby] if type(y) in _MEANING else ())):
        if steps and frontier == {y} and (y.shape, y.dtype) == (node.shape, node.dtype):
            yield y, steps[::-1]
        if type(y) not in _MEANING or len(steps) == _MAX_OPS:
            return
        steps.append(y)
        frontier = (frontier - {y}) | {x for x in y.inputs if x.scalar is None}
