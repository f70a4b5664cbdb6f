"""The table of rules, and an equation as a rule sees it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from jax_npu.buckets.padding import Padding
from jax_npu.buckets.sizes import Shape, Size, is_symbolic


class Unpaddable(Exception):
    """A rule cannot give the unpadded result. The message says why."""


class Op:
    """An equation. Its `shapes` and `results` are symbolic, whereas a rule gets padded arrays."""

    padding: Padding
    run: Callable[[Any, Padding, Sequence[Any]], list[Any]]  # Traces one of its jaxprs, padded.

    def __init__(self, equation: Any, is_in_a_softmax: bool = False) -> None:
        self.is_in_a_softmax = is_in_a_softmax
        self.equation, self.name, self.params = equation, equation.primitive.name, equation.params
        self.shapes: list[Shape] = [getattr(x.aval, "shape", ()) for x in equation.invars]
        self.results: list[Shape] = [getattr(x.aval, "shape", ()) for x in equation.outvars]

    @property
    def is_symbolic(self) -> bool:
        return has_symbols(self.shapes, self.results, *self.params.values())

    def bind(self, *operands: Any, **changes: Any) -> Any:
        """The primitive itself, with each symbolic size in its parameters at its capacity."""
        params = {name: self.at_capacity(value) for name, value in self.params.items()}
        return self.equation.primitive.bind(*operands, **params | changes)

    def as_list(self, results: Any) -> list[Any]:
        return list(results) if self.equation.primitive.multiple_results else [results]

    def at_capacity(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(self.at_capacity, value))
        return self.padding.bucket.capacity(value) if is_symbolic(value) else value


def has_symbols(*values: Any) -> bool:
    """Whether any is a symbolic size, or holds one in nested tuples and lists."""
    return any(has_symbols(*x) if isinstance(x, tuple | list) else is_symbolic(x) for x in values)


Along = Callable[[Op], Iterable[Size]]
Write = Callable[..., Any]  # Takes the Op and its padded operands. Its results may be longer than their capacities.


class Rule(NamedTuple):
    """`along` gives the lengths of the axes along which the primitive goes by position, as a slice or a cumsum does.

    Their real entries must come first. If `write` is None, the primitive stays as it is, and they must be fixed.
    """

    along: Along
    write: Write | None


RULES: dict[str, Rule] = {}


def no_axis(op: Op) -> Shape:
    return ()


def rule(names: str, along: Along = no_axis) -> Callable[[Write], Write]:
    def register(write: Write) -> Write:
        RULES.update(dict.fromkeys(names.split(), Rule(along, write)))
        return write

    return register


def lengths(op: Op, axes: Iterable[int]) -> list[Size]:
    """The lengths of the op's operands and results along these axes. All must have the same rank, or be scalars."""
    return [shape[axis] for axis in axes for shape in (*op.shapes, *op.results) if shape]
