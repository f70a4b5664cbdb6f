"""Arithmetic, functions of one value, comparisons and selection."""

import math
from collections.abc import Callable

import numpy as np
from jax.extend.mlir.dialects import stablehlo as hlo

from jax_npu.compiler import nodes
from jax_npu.compiler.graph import Node, Unsupported
from jax_npu.compiler.lowering.quantised import fake_quantize
from jax_npu.compiler.lowering.rules import Operands, assuming, lowers, require_floats
from jax_npu.compiler.nodes import add, divide, elementwise, multiply, subtract
from jax_npu.compiler.program import Op
from jax_npu.compiler.types import BOOL, F16, without_repeats

_RENAMED = {
    "ceil": "ceiling",
    "cosine": "cos",
    "exponential": "exp",
    "sine": "sin",
    "round_nearest_even": "round",
    "exponential_minus_one": "expm1",
    "log_plus_one": "log1p",
}
_SAME = ("abs", "add", "divide", "erf", "floor", "log", "maximum", "minimum", "sign", "sqrt", "erfc")
_MEASURES_A_ROUNDING = "it measures a rounding that the device skips"


@lowers(*_SAME, "tanh", *_RENAMED)
def _one_to_one(op: Op, node: Operands) -> Node:
    require_floats(op, *op.inputs)
    return elementwise(_RENAMED.get(op.name, op.name), *map(node, op.inputs))


def _conversions(op: Op) -> list[Op]:
    """The op and what it is converted from, in turn."""
    return [op, *_conversions(op.inputs[0])] if op.name == "convert" else [op]


def _require_no_rounding_test(x: Op, y: Op) -> None:
    (*left, source), (*right, other) = _conversions(x), _conversions(y)
    if x is not y and source is other:
        raise Unsupported(_MEASURES_A_ROUNDING, dict.fromkeys(left + right, _MEASURES_A_ROUNDING))


@lowers("multiply")
def _multiply(op: Op, node: Operands) -> Node:
    require_floats(op)
    return fake_quantize(op, node) or multiply(*map(node, op.inputs))


@lowers("subtract")
def _subtract(op: Op, node: Operands) -> Node:
    require_floats(op)
    _require_no_rounding_test(*op.inputs)
    return subtract(*map(node, op.inputs))


def _without_sign(op: Op) -> Op:
    return op.inputs[0] if op.name == "negate" else op


@lowers("fma")
def _fma(op: Op, node: Operands) -> Node:
    require_floats(op)
    *factors, term = map(_without_sign, op.inputs)
    undoes_a_product = term.name == "multiply" and set(map(_without_sign, term.inputs)) == set(factors)
    if undoes_a_product or any(x.name in ("divide", "sqrt") and x.inputs[0] is term for x in factors):
        raise Unsupported(_MEASURES_A_ROUNDING)
    a, b, c = map(node, op.inputs)
    return add(multiply(a, b), c)


_SPELLED_OUT: dict[str, Callable[..., Node]] = {
    "clamp": lambda low, x, high: elementwise("minimum", elementwise("maximum", x, low), high),
    "exp2": lambda x: elementwise("exp", multiply(x, math.log(2))),
    "exp_neg_sq": lambda x: elementwise("exp", multiply(multiply(x, x), -1)),
    "log2": lambda x: multiply(elementwise("log", x), 1 / math.log(2)),
    "negate": lambda x: multiply(x, -1),
    "rsqrt": lambda x: divide(1, elementwise("sqrt", x)),
    "square": lambda x: multiply(x, x),
}


@lowers(*_SPELLED_OUT)
def _spelled_out(op: Op, node: Operands) -> Node:
    require_floats(op)
    return _SPELLED_OUT[op.name](*(_at_rank(node(x), op) for x in op.inputs))


def _at_rank(x: Node, op: Op) -> Node:
    return x if x.rank else nodes.reshape(x, (1,) * len(op.shape))


@lowers("power")
def _power(op: Op, node: Operands) -> Node:
    base, exponent = map(node, op.inputs)
    match nodes.unbroadcast(exponent).scalar:
        case None:
            raise Unsupported("its exponent is not one constant")
        case 2:
            return multiply(base, base)
        case 3:
            return multiply(multiply(base, base), base)
        case 0.5:
            return elementwise("sqrt", base)
        case -0.5:
            return _SPELLED_OUT["rsqrt"](base)
    return elementwise("power", base, exponent)


@lowers("convert")
def _convert(op: Op, node: Operands) -> Node:
    """Between floats it does nothing. XLA, too, may keep more precision than a program asks for."""
    (x,) = op.inputs
    require_floats(op)
    require_floats(x, or_bool=True)
    return elementwise("to_float", node(x)) if x.dtype == BOOL else node(x)


_COMPARISONS = dict(zip(("EQ", "NE", "LT", "LE", "GT", "GE"), nodes.COMPARISONS, strict=True))


@lowers("compare")
def _compare(op: Op, node: Operands) -> Node:
    require_floats(*op.inputs)
    if "TOTALORDER" in str(op.attribute("compare_type")):
        raise Unsupported("it orders NaN and signed zeros")
    direction = hlo.ComparisonDirectionAttr(op.attribute("comparison_direction")).value
    x, y = op.inputs
    _require_no_rounding_test(x, y)
    if x is y and direction in ("EQ", "NE"):  # A test for NaN.
        return _known_if_finite(node(x), direction == "EQ")
    return elementwise(_COMPARISONS[direction], node(x), node(y))


@lowers("is_finite")
def _is_finite(op: Op, node: Operands) -> Node:
    require_floats(*op.inputs)
    if op.inputs[0].name == "convert" and op.inputs[0].dtype == F16:
        raise Unsupported("it tests for an overflow that the device skips")
    return _known_if_finite(node(op.inputs[0]), True)


def _known_if_finite(x: Node, answer: bool) -> Node:
    return Node("if_finite", (x,), x.shape, {"answer": answer}, BOOL)


@lowers("and", "or", "xor", "not")
def _logic(op: Op, node: Operands) -> Node:
    return elementwise(f"logical_{op.name}", *map(node, op.inputs))


@lowers("select")
def _select(op: Op, node: Operands) -> Node:
    require_floats(op)
    condition, on_true, on_false = op.inputs
    if condition in node.known and (always := without_repeats(node.known[condition])).size == 1:
        return node(on_true if always.item() else on_false)
    if on_true.name == "gather" and on_false in node.known and np.isnan(without_repeats(node.known[on_false])).all():
        # This is how jnp.take answers an index out of range.
        while condition.name == "broadcast_in_dim":
            condition = condition.inputs[0]
        return assuming(node(on_true), condition)
    for arm in (on_true, on_false):  # As in erf_inv. The host computes that arm, and its result could never cross.
        factors = (node.known[x] for x in arm.inputs if arm.name == "multiply" and x in node.known)
        if any(np.isinf(without_repeats(factor)).any() for factor in factors):
            raise Unsupported("one of its choices is infinite")
    return elementwise("select", _at_rank(node(condition), op), node(on_true), node(on_false))
