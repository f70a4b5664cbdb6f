"""Arithmetic on symbolic sizes, such as `floordiv(t - 10, 5) + 1`: their values, and their bounds within a bucket."""

import math
import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType
from typing import Any

import numpy as np
from jax.export import is_symbolic_dim as is_symbolic

Size = Any  # An int, or one of JAX's symbolic dimensions.
Shape = tuple[Size, ...]

_VARIABLE = re.compile(r"\b[^\W\d]\w*\b(?!\()")
_MOST_COMBINATIONS = 1 << 22  # Up to this many combinations of a formula's variables are all tried.


def variables_of(size: Size) -> list[str]:
    return sorted(set(_VARIABLE.findall(str(size))))


def value_of(size: Size, values: Mapping[str, Any], larger: Callable[..., Any] = max, smaller: Any = min) -> Any:
    """Evaluates a size, or its formula as text. If the values are arrays, pass their elementwise max and min too."""
    functions = {"floordiv": operator.floordiv, "mod": operator.mod, "max": larger, "min": smaller}
    return eval(_compiled(str(size)), {"__builtins__": {}, "values": values, **functions})


def substituted(formula: int | str, values: Mapping[str, int]) -> int | str:
    """The formula with these of its variables replaced, or its value if none is left."""
    text = _VARIABLE.sub(lambda name: str(values.get(name[0], name[0])), str(formula))
    return text if variables_of(text) else value_of(text, {})


@lru_cache(4096)
def _compiled(formula: str) -> CodeType:
    """The formula is as JAX prints it, so it holds only numbers, variables and arithmetic."""
    return compile(_VARIABLE.sub(r"values['\g<0>']", formula).replace("^", "**"), "<size>", "eval")


def bounds_of(size: Size, limits: Mapping[str, int]) -> tuple[int, int]:
    """The least and the greatest value, if each variable is from 1 to its limit. For a huge range they may be loose."""
    if not is_symbolic(size):
        return int(size), int(size)
    return _bounds(str(size), tuple((name, limits[name]) for name in variables_of(size)))


@lru_cache(4096)
def _bounds(formula: str, limits: tuple[tuple[str, int], ...]) -> tuple[int, int]:
    if (values := all_values_of(formula, dict(limits))) is not None:
        return int(values.min()), int(values.max())
    span = value_of(formula, {name: _Span(1, count) for name, count in limits}, _Span.max, _Span.min)
    return span.low, span.high


def all_values_of(size: Size, limits: Mapping[str, int]) -> np.ndarray | None:
    """The size's values on a grid, with each variable from 1 to its limit. None if the grid would be too large."""
    names = variables_of(size)
    if len(names) > 1 and math.prod(limits[name] for name in names) > _MOST_COMBINATIONS:
        return None
    grid = np.ix_(*(np.arange(1, limits[name] + 1) for name in names))
    with np.errstate(divide="ignore"):
        return np.asarray(value_of(size, dict(zip(names, grid, strict=True)), np.maximum, np.minimum))


def _ends(x: Any) -> tuple[int, int]:
    return (x.low, x.high) if isinstance(x, _Span) else (x, x)


def _quotient(dividend: Any, divisor: Any) -> "_Span":
    """A quotient is least and greatest where the divisor is at an end of its span, or is 1 or -1."""
    low, high = _ends(divisor)
    values = [x // y for x in _ends(dividend) for y in (low, high, -1, 1) if y and low <= y <= high]
    return _Span(min(values, default=0), max(values, default=0))


def _remainder(dividend: Any, divisor: Any) -> "_Span":
    low, high = _ends(divisor)
    return _Span(min(low + 1, 0), max(high - 1, 0))


def _at_the_ends(function: Callable[[int, int], int]) -> Callable[[Any, Any], "_Span"]:
    def on_spans(*operands: Any) -> "_Span":
        xs, ys = map(_ends, operands)
        values = [function(x, y) for x in xs for y in ys]
        return _Span(min(values), max(values))

    return on_spans


@dataclass(frozen=True)
class _Span:
    """Interval arithmetic."""

    low: int
    high: int

    __add__ = __radd__ = _at_the_ends(operator.add)
    __mul__ = __rmul__ = _at_the_ends(operator.mul)
    __sub__, __rsub__ = _at_the_ends(operator.sub), _at_the_ends(lambda x, y: y - x)
    __floordiv__, __rfloordiv__ = _quotient, lambda self, dividend: _quotient(dividend, self)
    __mod__, __rmod__ = _remainder, lambda self, dividend: _remainder(dividend, self)
    max, min = _at_the_ends(max), _at_the_ends(min)

    def __neg__(self) -> "_Span":
        return 0 - self

    def __pow__(self, exponent: int) -> Any:
        return math.prod([self] * exponent)  # type: ignore[list-item]
