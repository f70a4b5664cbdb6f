"""Proves that two functions of one number are equal, up to the rounding of their constants.

Between the points where it switches, a function is put in a normal form: a polynomial in x, t and log(1 + t), over a
polynomial in t. Here t is the one transcendental function that it may use, exp(p(x)) or 1 + erf(p(x)) for a polynomial
p. Equal coefficients then mean equal values for every x. A function that has no such form is not proved equal to any.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise, product
from typing import Any, Literal, TypeAlias

import numpy as np
from scipy import special

Value: TypeAlias = "float | Formula"
Function = Callable[[Any], Any]  # It maps a `Value` to one of the same type, by operators, `exp`, `erf` and `log`.
Polynomial = dict[tuple[int, ...], float]  # The coefficient for each of the powers of x, t and log(1 + t).

_CONSTANT, _X, _T, _LOG = (0, 0, 0), (1, 0, 0), (0, 1, 0), (0, 0, 1)
_ONE: Polynomial = {_CONSTANT: 1.0}
_EXACT = 1e-12
_MOST_TERMS = 64


class _NoNormalForm(Exception): ...


def _sum(*terms: tuple[tuple[int, ...], float]) -> Polynomial:
    total: Polynomial = defaultdict(float)
    for powers, coefficient in terms:
        total[powers] += coefficient
    if len(total) > _MOST_TERMS or not all(map(math.isfinite, total.values())):
        raise _NoNormalForm
    return {powers: coefficient for powers, coefficient in total.items() if coefficient}


def _product(p: Polynomial, q: Polynomial) -> Polynomial:
    return _sum(*((tuple(map(sum, zip(i, j, strict=True))), p[i] * q[j]) for i, j in product(p, q)))


def _close(p: Polynomial, q: Polynomial, tolerance: float) -> bool:
    """Whether all coefficients are close. A term that only one side has is a difference, however small it is."""
    return p.keys() == q.keys() and all(math.isclose(p[i], q[i], rel_tol=tolerance) for i in p)


@dataclass
class _Piece:
    """What is learnt from following a function on the piece of the line around `x`."""

    x: float
    switches: set[float] = field(default_factory=set)
    kind: Literal["exp", "erf"] | None = None  # The function that t is made from, once one has been met.
    argument: Polynomial = field(default_factory=dict)  # The polynomial p that this function is applied to.

    def multiple(self, kind: Literal["exp", "erf"], argument: Polynomial) -> int:
        """The whole n for which `argument` is n * p. The first call defines t, with the sign that makes it rise."""
        if any(powers[1:] != (0, 0) for powers in argument):
            raise _NoNormalForm
        if not self.kind:
            self.kind, self.argument = kind, _product(argument, {_CONSTANT: math.copysign(1, argument[max(argument)])})
        leading = max(self.argument)
        times = round(argument.get(leading, 0) / self.argument[leading])
        if kind != self.kind or not _close(argument, _product(self.argument, {_CONSTANT: times}), _EXACT):
            raise _NoNormalForm
        return times


@dataclass(eq=False)
class Formula:
    """The quotient `above / below`. Passed to a function in place of a number, it gives that function's normal form."""

    piece: _Piece
    above: Polynomial
    below: Polynomial = field(default_factory=_ONE.copy)

    __array_ufunc__ = None  # This makes NumPy's numbers defer to the operators below.

    def _of(self, other: Value) -> Formula:
        return other if isinstance(other, Formula) else Formula(self.piece, _sum((_CONSTANT, float(other))))

    def __add__(self, other: Value) -> Formula:
        other = self._of(other)
        above = _sum(*_product(self.above, other.below).items(), *_product(other.above, self.below).items())
        return Formula(self.piece, above, _product(self.below, other.below))

    def __mul__(self, other: Value) -> Formula:
        other = self._of(other)
        return Formula(self.piece, _product(self.above, other.above), _product(self.below, other.below))

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Value) -> Formula:
        return self + other * -1

    def __rsub__(self, other: Value) -> Formula:
        return self * -1 + other

    def __truediv__(self, other: Value) -> Formula:
        return self * (1 / self._of(other))

    def __rtruediv__(self, other: Value) -> Formula:
        """Refuses a divisor whose terms could cancel, since that magnifies any difference in the coefficients."""
        if any(x or log for x, _, log in self.above) or len({c > 0 for c in self.above.values()}) != 1:
            raise _NoNormalForm
        return Formula(self.piece, self.below, self.above) * other

    def __gt__(self, other: Value) -> bool:
        """Compares at the piece's x, and records where the answer switches."""
        difference = (self - other).polynomial()
        if difference.keys() - {_CONSTANT, _X}:
            raise _NoNormalForm
        shift, slope = difference.get(_CONSTANT, 0), difference.get(_X, 0)
        if slope:
            self.piece.switches.add(-shift / slope)
        return slope * self.piece.x + shift > 0

    def __lt__(self, other: Value) -> bool:
        return self._of(other) > self

    def __ge__(self, other: Value) -> bool:
        return not self < other

    def __le__(self, other: Value) -> bool:
        return not self > other

    def polynomial(self) -> Polynomial:
        if self.below.keys() != {_CONSTANT}:
            raise _NoNormalForm
        return _product(self.above, {_CONSTANT: 1 / self.below[_CONSTANT]})

    def equals(self, other: Formula, tolerance: float) -> bool:
        return _close(_product(self.above, other.below), _product(other.above, self.below), tolerance)


def exp(x: Value) -> Value:
    if not isinstance(x, Formula):
        return np.exp(x)
    argument = x.polynomial()
    if (logs := argument.pop(_LOG, 0)) not in (0, 1, 2):
        raise _NoNormalForm
    power = Formula(x.piece, {(0, x.piece.multiple("exp", argument) if argument else 0, 0): 1.0})
    return math.prod([Formula(x.piece, {_CONSTANT: 1.0, _T: 1.0})] * int(logs), start=power)


def erf(x: Value) -> Value:
    if not isinstance(x, Formula):
        return special.erf(x)
    if not x.above or abs(sign := x.piece.multiple("erf", x.polynomial())) != 1:
        raise _NoNormalForm
    return (Formula(x.piece, {_T: 1.0}) - 1) * sign


def log(x: Value) -> Value:
    if not isinstance(x, Formula):
        return np.log(x)
    for power in (0, -1) if x.piece.kind == "exp" else ():
        if x.equals(Formula(x.piece, {(0, power, 0): 1.0, (0, power + 1, 0): 1.0}), _EXACT):
            return Formula(x.piece, {_LOG: 1.0}) + Formula(x.piece, x.piece.argument) * power
    raise _NoNormalForm


def _formula(function: Function, x: float) -> Formula:
    variable = Formula(_Piece(x), {_X: 1.0})
    return variable * 0 + function(variable)


def _pieces(function: Function, low: float, high: float) -> Iterator[tuple[float, float, Formula]]:
    """Splits an interval wherever the function switches, and gives each open piece with its formula."""
    left = low if low > -math.inf else min(high, 0) * 2 - 1
    right = high if high < math.inf else max(low, 0) * 2 + 1
    formula = _formula(function, (left + right) / 2)
    if switches := sorted(x for x in formula.piece.switches if low < x < high):
        for ends in pairwise([low, *switches, high]):
            yield from _pieces(function, *ends)
    else:
        yield low, high, formula


def _agree(f: Formula, g: Formula, tolerance: float) -> bool:
    same_t = f.piece.kind == g.piece.kind and _close(f.piece.argument, g.piece.argument, tolerance)
    needs_t = any(powers[1:] != (0, 0) for powers in (*g.above, *g.below))
    return f.equals(g, tolerance) and (same_t or not needs_t)


def _overlap(start: float, stop: float, tolerance: float, if_barely: bool) -> bool:
    return if_barely if math.isclose(start, stop, rel_tol=tolerance) else start < stop


def are_equal(function: Function, known: Function, tolerance: float) -> bool:
    """Whether the two are proved equal. `tolerance` is relative, for each coefficient and each switching point."""
    try:
        wanted = list(_pieces(known, -math.inf, math.inf))
        for low, high, formula in _pieces(function, -math.inf, math.inf):
            # A piece that lies within the rounding of a switch may have the formula of either side.
            is_sliver = math.isclose(low, high, rel_tol=tolerance)
            near = [g for start, stop, g in wanted if _overlap(max(low, start), min(high, stop), tolerance, is_sliver)]
            if not near or not (any if is_sliver else all)(_agree(formula, g, tolerance) for g in near):
                return False
            if math.isfinite(low):
                at_switch = function(np.float64(low)), known(np.float64(low))
                if not math.isclose(*at_switch, rel_tol=tolerance, abs_tol=tolerance * abs(low)):
                    return False
    except _NoNormalForm:
        return False
    return True
