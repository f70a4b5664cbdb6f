"""Traces a function with symbolic sizes, and notes for which true sizes that trace holds."""

import hashlib
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

import jax

from jax_npu import source_lines
from jax_npu.buckets import rewriting
from jax_npu.buckets.sizes import Size, all_values_of, bounds_of, is_symbolic, value_of, variables_of
from jax_npu.jax_bridge import symbols

_ADVICE = (
    "A size that varies is no Python integer. Write x.shape[0] for len(x), jnp for np and math, lax.scan for a loop "
    "over it, and jnp.where for a branch on it. To slice a table by it, give `sizes` no larger than the table. If a "
    "function of JAX needs a fixed size, as associative_scan does, use another or keep that axis fixed."
)
_ADVICE_ON_SHAPES = "Axes that must be equally long need the same variable in `shapes`, or must both be fixed."


class Type(NamedTuple):
    shape: tuple[int | str, ...]  # A size that varies is a formula, such as "t".
    dtype: Any
    weak_type: bool


class Assumption(NamedTuple):
    """What a trace took to be true without a proof: `size != 0` if `is_nonzero`, and otherwise `size >= 0`."""

    size: str
    is_nonzero: bool

    def holds(self, values: Mapping[str, int]) -> bool:
        value = value_of(self.size, values)
        return value != 0 if self.is_nonzero else value >= 0


@dataclass
class Trace:
    """A function's jaxpr, valid while each variable is from 1 to its value in `limits` and the assumptions hold.

    Its methods make it the `symbols.Watcher` of its own tracing.
    """

    limits: Mapping[str, int]
    scope: jax.export.SymbolicScope
    jaxpr: Any = None
    results: Any = None  # The structure of the function's results.
    assumptions: dict[Assumption, str] = field(default_factory=dict)  # Each has the line that made it.
    spellings: dict[Any, tuple[Size, int]] = field(default_factory=dict)  # See `respelled`.

    def respelled(self, size: Size) -> Size:
        """JAX compares sizes by their spelling, but a ResNet adds sides of `-(-h // 2)` and `(h - 1) // 2 + 1`.

        So a size that equals `±earlier + constant` for all values of its variables is written as that. Such sizes
        have the same `±(values - values[0])`, by which `spellings` holds the earliest one, and its first value.
        """
        if size.scope is not self.scope or (values := all_values_of(size, self.limits)) is None:
            return size
        first = int(values.flat[0])
        steps = (values - first).ravel()
        sign = -1 if steps[(steps != 0).argmax()] < 0 else 1
        key = tuple(variables_of(size)), hashlib.sha256(sign * steps).digest()
        known, start = self.spellings.setdefault(key, (sign * size, sign * first))
        return sign * (known - start) + first

    def bounds(self, size: Size) -> tuple[int, int] | None:
        return bounds_of(size, self.limits) if size.scope is self.scope else None

    def taken_as_nonzero(self, size: Size, frame: FrameType) -> None:
        if is_symbolic(size) and (bounds := bounds_of(size, self.limits))[0] <= 0 <= bounds[1]:
            self.assumptions.setdefault(Assumption(str(size), True), _line_of(frame))

    def is_not_negative(self, size: Size, frame: FrameType) -> bool | None:
        """Answers JAX's own checks, such as that a window fits, as for the largest sizes. A user's `t > 4` raises."""
        if not symbols.is_in_jax(frame):
            return None
        answer = value_of(size, self.limits) >= 0
        self.assumptions.setdefault(Assumption(str(size if answer else -size - 1), False), _line_of(frame))
        return answer


def trace(function: Callable[..., Any], name: str, types: Sequence[Type], limits: Mapping[str, int]) -> Trace:
    """Raises `Untraceable`, with the line at fault, unless the function can be traced with symbolic sizes."""
    scope = jax.export.SymbolicScope([f"{variable} <= {limit}" for variable, limit in limits.items()])

    def size_of(formula: int | str) -> Size:
        return formula if isinstance(formula, int) else jax.export.symbolic_shape(formula, scope=scope)[0]

    traced = Trace(limits, scope)
    try:
        with symbols.watching(traced):
            traced.jaxpr, results = jax.make_jaxpr(function, return_shape=True)(*abstract(types, size_of))
            traced.jaxpr = symbols.expanded(traced.jaxpr)
    except Exception as error:
        line = source_lines.describe(symbols.lines_of(error))
        cause = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        advice = f"{_ADVICE_ON_SHAPES} {_ADVICE}" if "incompatible shapes" in cause.lower() else _ADVICE
        raise Untraceable(f"bucket cannot trace {name} with sizes that vary, at {line}: {cause}. {advice}") from error
    traced.results = jax.tree.structure(results)
    for size in rewriting.lengths_in(traced.jaxpr):  # For a short input, the formula of a length may be negative.
        if bounds_of(size, limits)[0] < 0:
            traced.assumptions.setdefault(Assumption(str(size), False), name)
    for size in rewriting.lengths_with_extremes(traced.jaxpr):
        if bounds_of(size, limits)[0] <= 0:
            traced.assumptions.setdefault(Assumption(str(size), True), name)
    return traced


class Untraceable(ValueError):
    """The function raised while its sizes were symbolic."""


def abstract(types: Sequence[Type], size_of: Callable[[int | str], Size]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(tuple(map(size_of, x.shape)), x.dtype, weak_type=x.weak_type) for x in types]


def _line_of(frame: FrameType) -> str:
    return source_lines.describe((each.f_code.co_filename, line) for each, line in traceback.walk_stack(frame))
