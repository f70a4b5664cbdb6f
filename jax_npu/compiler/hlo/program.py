"""The user's program as a graph of ops. Each keeps its MLIR operation, so that the host can run it as it is."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo as hlo

from jax_npu.compiler.hlo.groups import DOTS, VIEWS
from jax_npu.compiler.ir.graph import walk
from jax_npu.compiler.ir.types import Shape


@dataclass(eq=False, slots=True, repr=False)
class Op:
    """An op, and its result if it has exactly one. Otherwise ops named "result" pick them out by `index`."""

    name: str
    inputs: tuple[Op, ...]
    types: tuple[ir.Type, ...]
    shape: Shape = ()
    dtype: Any = None  # A NumPy dtype, if the op has one result and that is a tensor.
    operation: Any = None  # The ir.Operation.
    blocks: tuple[Block, ...] = ()  # The blocks of a loop or a branch. They may read the ops around them.
    index: int = 0
    callers: tuple[ir.Location, ...] = ()  # The locations of the inlined calls, innermost first.
    has_effect: bool = False
    waives_precision: bool = False  # A dot that asks for the highest precision, but may run in f16.
    picks_experts: bool = False  # A gather of matrices that one dot reads, as `rewrites/experts` writes it.
    build: Callable[..., ir.Value] | None = None  # Writes a helper op that we add, which has no `operation`.
    may_return_rounded: bool = False  # No dot, but the host may use its value as the device has rounded it.
    is_fenced: bool = False  # A barrier followed it, so XLA must not simplify it together with its readers.

    @property
    def is_dot(self) -> bool:
        return self.name in DOTS

    @property
    def is_integer(self) -> bool:
        return self.dtype is not None and "int" in self.dtype.name

    @property
    def is_opaque(self) -> bool:
        """Whether its inputs alone do not tell what it does, so that it may be neither moved, merged nor folded."""
        return bool(self.blocks) or self.has_effect or self.name == "custom_call"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize if self.dtype else 0

    @property
    def direction(self) -> str:
        """What a comparison tests, such as "LT". It is empty for any other op."""
        is_test = self.name == "compare"
        return hlo.ComparisonDirectionAttr(self.attribute("comparison_direction")).value if is_test else ""

    @property
    def tests_for_nan(self) -> bool:
        """True of `isfinite(x)` and `x != x`, as in a softplus. Rounding cannot tip these, as it can other tests."""
        return self.name == "is_finite" or (self.name == "compare" and self.inputs[0] is self.inputs[1])

    @property
    def holder(self) -> Op:
        """The op of which this is one of several results, or else the op itself."""
        return self.inputs[0] if self.name == "result" else self

    @property
    def behind_barrier(self) -> Op | None:
        """The value that the op is equal to, if it is a result of an `optimization_barrier`."""
        holder = self.holder
        return holder.inputs[self.index] if holder.name == "optimization_barrier" and len(self.types) == 1 else None

    def attribute(self, name: str) -> Any:
        attributes = self.operation.attributes
        return attributes[name] if name in attributes else None  # noqa: SIM401 (older jaxlibs have no `get`)

    def ints(self, name: str, default: Iterable[int] = ()) -> tuple[int, ...]:
        attribute = self.attribute(name)
        return tuple(default if attribute is None else map(int, attribute))

    def literal(self) -> np.ndarray | None:
        """The value of a constant, unless NumPy cannot read its type."""
        if self.name != "constant" or self.dtype.kind == "c":
            return None
        attribute = self.attribute("value")
        if not isinstance(attribute, ir.DenseElementsAttr):
            return None
        if attribute.is_splat:
            splat: Any = attribute.get_splat_value()
            return np.broadcast_to(np.array(splat.value).astype(self.dtype), self.shape)
        return np.asarray(attribute) if self.dtype.isbuiltin == 1 and self.dtype.kind != "b" else None

    def __repr__(self) -> str:
        return f"<{self.name} {self.dtype}{list(self.shape)}>"


@dataclass(eq=False, slots=True)
class Block:
    arguments: list[Op]
    ops: list[Op] = field(default_factory=list)
    results: list[Op] = field(default_factory=list)

    def all_ops(self) -> Iterator[Op]:
        """Yields every op in program order, including the ops of inner blocks."""
        for op in self.ops:
            for block in op.blocks:
                yield from block.all_ops()
            yield op

    def listed(self) -> Iterator[Op]:
        """Yields the arguments and the ops as they are printed: a loop or a branch comes before its blocks."""
        for op in (*self.arguments, *self.ops):
            yield op
            for block in op.blocks:
                yield from block.listed()

    def reads(self) -> Counter[Op]:
        """How often each op is an input or a result, here and in inner blocks."""
        inner_results = (x for op in self.all_ops() for inner in op.blocks for x in inner.results)
        return Counter([*self.results, *inner_results, *(x for op in self.all_ops() for x in op.inputs)])

    def substitute(self, replacements: Mapping[Op, list[Op]]) -> None:
        self.ops = [new for op in self.ops for new in replacements.get(op, [op])]


@dataclass(eq=False)
class Program:
    module: ir.Module
    main: Block
    added: list[Any] = field(default_factory=list)  # The functions that own the operations which we added.

    @cached_property
    def ops(self) -> list[Op]:
        """Every op and argument, once the rewrites are over. An op's position is its number, in any process."""
        return list(self.main.listed())

    def blocks(self) -> list[Block]:
        return [self.main, *(inner for op in self.main.all_ops() for inner in op.blocks)]

    def carries(self) -> list[Op]:
        """The arguments of loops' blocks."""
        return [x for block in self.blocks()[1:] for x in block.arguments]


def with_sources(op: Op) -> tuple[Op, ...]:
    """The op and, if it is a helper that we added, the program's own ops that it reads."""
    return (op, *op.inputs) if op.build else (op,)


def viewed(op: Op, through: Collection[str] = VIEWS) -> Op:
    """The op that this one is a view of, or else itself."""
    return viewed(op.inputs[0], through) if op.name in through else op


def downstream(ops: Iterable[Op], roots: Iterable[Op]) -> set[Op]:
    """The roots, and those of `ops`, which are in program order, that depend on them."""
    found = set(roots)
    for op in ops:
        if not found.isdisjoint(op.inputs):
            found.add(op)
    return found


def after_dots(ops: Collection[Op]) -> set[Op]:
    """The dots among these ops, which are in program order, and all that depend on one."""
    return downstream(ops, (op for op in ops if op.is_dot))


def upstream(roots: Iterable[Op], until: Callable[[Op], object] = lambda op: False) -> list[Op]:
    """The roots and all that they depend on, inputs first. An op that `until` accepts is listed, but not passed."""
    return walk(roots, lambda op: () if until(op) else op.inputs)


def combiner(op: Op, region: int = 0) -> Any:
    """The operation that a reduction or a scatter applies to two values, or None if it does more than one."""
    block = op.operation.regions[region].blocks[0]
    first, *rest = (view.operation for view in block)
    is_plain = len(rest) == 1 and set(first.operands) == set(block.arguments)
    return first if is_plain and rest[0].operands[0] == first.results[0] else None


def combines_by(op: Op) -> str:
    """The name of the op's `combiner`, such as "add", or else an empty string."""
    return "" if (step := combiner(op)) is None else step.name.removeprefix("stablehlo.")


def trip_count(loop: Op) -> int | None:
    """The number of trips if the op is a loop that counts between constants, as `scan` and `fori_loop` do.

    The test must be `counter < stop`. Such a counter cannot wrap, since it stops at a bound of its own type.
    """
    if loop.name != "while" or (test := loop.blocks[0].results[0]).direction != "LT":
        return None
    (condition, body), (counter, bound) = loop.blocks, test.inputs
    if counter not in condition.arguments or counter.dtype.kind not in "iu":
        return None
    start, stop = loop.inputs[counter.index].literal(), bound.literal()
    if start is None or stop is None or body.arguments[counter.index] not in counters_of(loop):
        return None
    return max(0, int(stop) - int(start))


def counters_of(loop: Op) -> set[Op]:
    """The arguments of the loop's body that start at a constant, and go up by one in each trip."""
    body = loop.blocks[1]
    steps = zip(loop.inputs, body.arguments, body.results, strict=True)
    sums = ((x, step) for start, x, step in steps if start.name == "constant" and step.name == "add" and not x.shape)
    return {x for x, step in sums if step.inputs[0] is x and step.inputs[1].literal() == 1}
