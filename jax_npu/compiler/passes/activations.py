"""Recognises activations by what they compute, so that no spelling has to be foreseen.

A few elementwise ops on one value are a function of one number. Samples of it rule out most of the functions that the
NPU has. They say nothing of the values between them, so `formulas` must then prove that it is the one that is left.
"""

import math
import operator
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np

from jax_npu.compiler.graph import Node
from jax_npu.compiler.nodes import elementwise
from jax_npu.compiler.passes.formulas import Function, are_equal, erf, exp, log
from jax_npu.compiler.program import walk
from jax_npu.compiler.types import BF16, F16, F32

_MAX_OPS = 12
# The large ones rule out a spelling that overflows, such as log(1 + exp(x)), where the activation does not.
_SAMPLES = np.array([-1, 2, -1e9, 1e9])
# Constants such as sqrt(2 / pi) are rounded to the program's type, and a coefficient may be the product of two.
_TOLERANCE = {F32: 1e-6, F16: 2.0**-10, BF16: 2.0**-8}


def _abs(x: Any) -> Any:
    return max(x, x * -1)


def _clamp(x: Any, low: float, high: float) -> Any:
    return min(max(x, low), high)


def _tanh(x: Any) -> Any:
    return 1 - 2 / (exp(2 * x) + 1)


def _softplus(x: Any) -> Any:
    return max(x, 0) + log(1 + exp(_abs(x) * -1))


def _gelu(x: Any, mode: str) -> Any:
    inner = erf(x / math.sqrt(2)) if mode == "erf" else _tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))
    return x * (1 + inner) / 2


_MEANING: dict[str, Callable[..., Any]] = {
    "abs": _abs,
    "add": operator.add,
    "clamp": _clamp,
    "divide": operator.truediv,
    "elu": lambda x: x if x > 0 else exp(x) - 1,
    "erf": erf,
    "erfc": lambda x: 1 - erf(x),
    "exp": exp,
    "expm1": lambda x: exp(x) - 1,
    "gelu": _gelu,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "hsigmoid": lambda x: _clamp(x + 3, 0, 6) / 6,
    "hswish": lambda x: x * _clamp(x + 3, 0, 6) / 6,
    "leaky_relu": lambda x, slope: x if x > 0 else slope * x,
    "less": operator.lt,
    "less_equal": operator.le,
    "log": log,
    "log1p": lambda x: log(1 + x),
    "maximum": max,
    "minimum": min,
    "mish": lambda x: x * _tanh(_softplus(x)),
    "multiply": operator.mul,
    "relu": lambda x: max(x, 0),
    "select": lambda condition, x, y: x if condition else y,
    "sigmoid": lambda x: 1 / (1 + exp(x * -1)),
    "softplus": _softplus,
    "subtract": operator.sub,
    "swish": lambda x, beta: x / (1 + exp(x * -beta)),
    "tanh": _tanh,
    "to_float": np.float64,
}

_KNOWN: list[tuple[str, dict[str, Any]]] = [
    *((op, {}) for op in ("relu", "hsigmoid", "hswish", "elu", "sigmoid", "softplus", "mish")),
    ("clamp", {"low": 0.0, "high": 6.0}),
    ("gelu", {"mode": "erf"}),
    ("gelu", {"mode": "tanh"}),
    ("swish", {"beta": 1.0}),
    ("swish", {"beta": 1.702}),  # "Quick GELU".
]


@np.errstate(all="ignore")
def recognise(node: Node) -> Node | None:
    may_end_one = len(node.inputs) > 1 or node.op in ("log", "log1p")
    if node.op not in _MEANING or node.dtype.kind != "f" or not may_end_one:
        return None
    tolerance = _TOLERANCE.get(node.origin and node.origin.dtype, _TOLERANCE[F32])
    for x, ops in reversed(list(_functions_ending_at(node))):
        function = partial(_evaluate, x, ops)
        samples = _sample(function)
        leaky = [("leaky_relu", {"slope": -samples[0]})] if 0 < -samples[0] < 1 else []
        for op, attrs in _KNOWN + leaky:
            is_near = all(map(partial(math.isclose, rel_tol=0.05), samples, _samples_of(op, **attrs)))
            if is_near and are_equal(function, partial(_MEANING[op], **attrs), tolerance):
                return elementwise(op, x, **attrs)
    return None


def _sample(function: Function) -> list[float]:
    return [float(function(x)) for x in _SAMPLES]


@cache
def _samples_of(op: str, **attrs: Any) -> list[float]:
    return _sample(partial(_MEANING[op], **attrs))


def _evaluate(x: Node, ops: list[Node], value: Any) -> Any:
    values = {x: value}
    for node in ops:
        operands = (values[y] if y in values else np.float64(y.scalar) for y in node.inputs)
        result = _MEANING[node.op](*operands, **(node.attrs if len(node.inputs) == 1 else {}))
        # NumPy's floats are used, because Python's raise an error on a division by zero.
        values[node] = np.float64(result) if isinstance(result, int | float) else result
    return values[ops[-1]]


def _functions_ending_at(node: Node) -> Iterator[tuple[Node, list[Node]]]:
    """Each value that `node` is an elementwise function of, with the ops between them, inputs first."""
    nearby, layer = {node}, [node]
    while layer and len(nearby) < 2 * _MAX_OPS:
        layer = [x for y in layer if y.op in _MEANING for x in y.inputs if x.scalar is None and x not in nearby]
        nearby.update(layer)
    ops: list[Node] = []
    frontier = {node}
    for y in reversed(walk([node], lambda y: [x for x in y.inputs if x in nearby] if y.op in _MEANING else ())):
        if ops and frontier == {y} and (y.shape, y.dtype) == (node.shape, node.dtype):
            yield y, ops[::-1]
        if y.op not in _MEANING or len(ops) == _MAX_OPS:
            return
        ops.append(y)
        frontier = (frontier - {y}) | {x for x in y.inputs if x.scalar is None}
