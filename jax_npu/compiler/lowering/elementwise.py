"""Arithmetic, functions of one value, comparisons and selection."""

import math
from collections.abc import Callable, Iterable

import numpy as np

from jax_npu.compiler.hlo.dots import picked_from
from jax_npu.compiler.hlo.groups import RECASTS, SCALINGS
from jax_npu.compiler.hlo.program import Op, combines_by, upstream, viewed
from jax_npu.compiler.ir import builders, ops
from jax_npu.compiler.ir.builders import add, divide, elementwise, multiply, subtract
from jax_npu.compiler.ir.graph import Unsupported
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import BOOL, F16, F32, without_repeats
from jax_npu.compiler.lowering.quantised import fake_quantize, int8_as_floats
from jax_npu.compiler.lowering.rules import Operands, lowers, require_floats

_ONE_TO_ONE: dict[str, type[ops.Elementwise]] = {
    "abs": ops.Abs,
    "add": ops.Add,
    "and": ops.LogicalAnd,
    "ceil": ops.Ceiling,
    "cosine": ops.Cos,
    "divide": ops.Divide,
    "erf": ops.Erf,
    "erfc": ops.Erfc,
    "exponential": ops.Exp,
    "exponential_minus_one": ops.Expm1,
    "floor": ops.Floor,
    "log": ops.Log,
    "log_plus_one": ops.Log1p,
    "maximum": ops.Maximum,
    "minimum": ops.Minimum,
    "not": ops.LogicalNot,
    "or": ops.LogicalOr,
    "round_nearest_even": ops.Round,
    "sign": ops.Sign,
    "sine": ops.Sin,
    "sqrt": ops.Sqrt,
    "tanh": ops.Tanh,
    "xor": ops.LogicalXor,
}
COMPARISONS = {
    "EQ": ops.Equal,
    "NE": ops.NotEqual,
    "LT": ops.Less,
    "LE": ops.LessEqual,
    "GT": ops.Greater,
    "GE": ops.GreaterEqual,
}
_MEASURES_A_ROUNDING = "it measures a rounding error, as `x - bf16(x)` does, which the NPU would get wrong"


@lowers(*_ONE_TO_ONE)
def _one_to_one(op: Op, node: Operands) -> Node:
    require_floats(*op.inputs, or_bool=True)
    return elementwise(_ONE_TO_ONE[op.name], *map(node, op.inputs))


def _conversions(op: Op) -> list[Op]:
    """The op, followed by each earlier value in the chain of conversions that made it."""
    return [op, *_conversions(op.inputs[0])] if op.name == "convert" else [op]


def _require_no_rounding_test(x: Op, y: Op) -> None:
    (*left, source), (*right, other) = _conversions(x), _conversions(y)
    if x is not y and source is other:
        raise Unsupported(_MEASURES_A_ROUNDING, dict.fromkeys(left + right, _MEASURES_A_ROUNDING))


@lowers("multiply")
def _multiply(op: Op, node: Operands) -> Node:
    return fake_quantize(op, node) or multiply(*map(node, op.inputs))


@lowers("subtract")
def _subtract(op: Op, node: Operands) -> Node:
    _require_no_rounding_test(*op.inputs)
    return subtract(*map(node, op.inputs))


def _without_sign(op: Op) -> Op:
    return op.inputs[0] if op.name == "negate" else op


@lowers("fma")
def _fma(op: Op, node: Operands) -> Node:
    *factors, term = map(_without_sign, op.inputs)
    undoes_a_product = term.name == "multiply" and set(map(_without_sign, term.inputs)) == set(factors)
    if undoes_a_product or any(x.name in ("divide", "sqrt") and x.inputs[0] is term for x in factors):
        raise Unsupported(_MEASURES_A_ROUNDING)
    a, b, c = map(node, op.inputs)
    return add(multiply(a, b), c)


_SPELLED_OUT: dict[str, Callable[..., Node]] = {
    "clamp": lambda low, x, high: elementwise(ops.Minimum, elementwise(ops.Maximum, x, low), high),
    "exp2": lambda x: elementwise(ops.Exp, multiply(x, math.log(2))),
    "exp_neg_sq": lambda x: elementwise(ops.Exp, multiply(multiply(x, x), -1)),
    "log2": lambda x: multiply(elementwise(ops.Log, x), 1 / math.log(2)),
    "negate": lambda x: multiply(x, -1),
    "rsqrt": lambda x: divide(1, elementwise(ops.Sqrt, x)),
    "square": lambda x: multiply(x, x),
}


@lowers(*_SPELLED_OUT)
def _spelled_out(op: Op, node: Operands) -> Node:
    return _SPELLED_OUT[op.name](*(builders.with_rank(node(x), len(op.shape)) for x in op.inputs))


@lowers("power")
def _power(op: Op, node: Operands) -> Node:
    base, exponent = map(node, op.inputs)
    match builders.unbroadcast(exponent).scalar:
        case None:
            raise Unsupported("its exponent is not one constant")
        case 2:
            return multiply(base, base)
        case 3:
            return multiply(multiply(base, base), base)
        case 0.5:
            return elementwise(ops.Sqrt, base)
        case -0.5:
            return _SPELLED_OUT["rsqrt"](base)
    return elementwise(ops.Power, base, exponent)


@lowers("convert")
def _convert(op: Op, node: Operands) -> Node:
    """A conversion between floats does nothing. XLA, too, may keep more precision than a program asks for."""
    (x,) = op.inputs
    if whole := int8_as_floats(x, node):
        return whole
    require_floats(x, or_bool=True)
    return elementwise(ops.ToFloat, node(x)) if x.dtype == BOOL else node(x)


@lowers("compare")
def _compare(op: Op, node: Operands) -> Node:
    require_floats(*op.inputs)
    if "TOTALORDER" in str(op.attribute("compare_type")):
        raise Unsupported("it orders NaN and signed zeros")
    x, y = op.inputs
    _require_no_rounding_test(x, y)
    if x is y and op.direction in ("EQ", "NE"):  # This is how a program tests for NaN.
        return ops.IfFinite(node(x), op.direction == "EQ")
    return elementwise(COMPARISONS[op.direction], node(x), node(y))


@lowers("is_finite")
def _is_finite(op: Op, node: Operands) -> Node:
    require_floats(*op.inputs)
    if op.inputs[0].name == "convert" and op.inputs[0].dtype == F16:
        raise Unsupported("it tests whether a conversion to float16 overflowed, and the device skips conversions")
    return ops.IfFinite(node(op.inputs[0]), True)


@lowers("select")
def _select(op: Op, node: Operands) -> Node:
    condition, on_true, on_false = op.inputs
    if condition in node.known and (always := without_repeats(node.known[condition])).size == 1:
        return node(on_true if always.item() else on_false)
    # jnp.take answers an index out of range with NaN, and jnp.var a count of 0 that is known only at run time.
    test = viewed(condition, ["broadcast_in_dim"])
    is_a_guard = on_true.name == "gather" or picked_from(on_true) or test.size == 1
    if is_a_guard and on_false in node.known and np.isnan(without_repeats(node.known[on_false])).all():
        return ops.Assume(node(on_true), test)
    if not node.has_host and _is_for_special_values(op, node):
        raise Unsupported("it gives NaN, or replaces an infinity")  # The rule without a host takes it.
    # In `where(abs(x) == 1, x * inf, y)`, as in erf_inv, the host computes `x * inf`, which no input may hold.
    for arm in (on_true, on_false):
        factors = (node.known[x] for x in arm.inputs if arm.name == "multiply" and x in node.known)
        if any(np.isinf(without_repeats(factor)).any() for factor in factors):
            raise Unsupported("one of its choices is infinite")
    return elementwise(ops.Select, builders.with_rank(node(condition), len(op.shape)), node(on_true), node(on_false))


def _is_for_special_values(select: Op, node: Operands) -> bool:
    """Whether it is like `where(ok, x, nan)` or `where(isinf(x), 0, x)`, or is a part of `nan_to_num`.

    A test for -inf alone may be the guard of a softmax, which the passes must see.
    """
    condition, *arms = select.inputs

    def has(test: Callable[[np.ndarray], np.ndarray], candidates: Iterable[Op]) -> bool:
        return any(test(without_repeats(node.known[x]).astype(F32)).any() for x in candidates if x in node.known)

    def bounds(condition: Op) -> list[Op]:
        tests = upstream([condition], lambda op: op.dtype != BOOL)
        return [x for test in tests if test.direction == "EQ" for x in test.inputs]

    if has(np.isneginf, bounds(condition)) and arms[1].name == "select":
        condition = arms[1].inputs[0]
    return has(np.isnan, arms) or (has(np.isposinf, bounds(condition)) and not _tests_a_softmax(condition))


def _tests_a_softmax(test: Op) -> bool:
    """Whether it tests a row's peak, or powers over their sum. passes/precision/guards.py must see such a guard."""
    steps = upstream(test.inputs, lambda op: op.name not in RECASTS | SCALINGS | {"abs", "select"})
    reductions = {combines_by(op) for op in steps if op.name == "reduce"}
    return "maximum" in reductions or ("add" in reductions and any(op.name == "exponential" for op in steps))
