"""What a function's calls have shown: which arguments are weights, and which ops must stay on the host."""

import weakref
from typing import ClassVar

from jax_npu.compiler.hlo.locations import source_line
from jax_npu.compiler.request import Source
from jax_npu.runtime.arrays.copying import Copier
from jax_npu.runtime.execution.binding import Binder
from jax_npu.runtime.guard.history import History


class Offload:
    """A function that may have regions."""

    _compiled: ClassVar[weakref.WeakKeyDictionary["Offload", None]] = weakref.WeakKeyDictionary()

    def __init__(self, source: Source) -> None:
        self.source, self.history = source, History(source.signature.name)
        self.binder, self.copier = Binder(source.program, source.signature), Copier(source.program, source.signature)

    def remembered(self) -> "Offload":
        self._compiled[self] = None
        return self

    def as_last_run(self) -> "Offload":
        """An equal function that this process has compiled, or else self, so that a report shows what was learnt."""
        others = (reference() for reference in reversed(self._compiled.keyrefs()))
        return next((other for other in others if other and _are_equal(other.source, self.source)), self)


def _are_equal(one: Source, other: Source) -> bool:
    def lines(source: Source) -> list[str]:
        return [source_line(op) for op in source.program.ops if op.is_dot]

    return one.signature == other.signature and one.digest == other.digest and lines(one) == lines(other)
