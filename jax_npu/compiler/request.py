"""All that a plan depends on, but for the values of its constants. It is fixed before planning starts."""

import hashlib
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from jax_npu.compiler.hlo.locations import is_backward
from jax_npu.compiler.hlo.program import Op, Program
from jax_npu.compiler.hlo.signature import Signature
from jax_npu.compiler.ir.types import HALF_MAX
from jax_npu.config import Options
from jax_npu.target import Target

_SHARDING = r"sdy\.sharding = #sdy\.sharding<[^>]*>"
_SHARDINGS = re.compile(rf" *sdy\.mesh .*\n| \{{{_SHARDING}\}}|, {_SHARDING}|{_SHARDING}, ")

# An array's typical and largest magnitude. Both are HALF_MAX if a value is beyond half precision.
Measure = tuple[float, float]


@dataclass(frozen=True)
class Source:
    """A function as JAX gave it, after the rewrites that need no weights."""

    program: Program
    signature: Signature

    @cached_property
    def numbers(self) -> dict[Op, int]:
        return {op: number for number, op in enumerate(self.program.ops)}

    @cached_property
    def digest(self) -> str:
        """It is equal for equal programs in any process. Source lines are not in it, so an edit elsewhere keeps it."""
        text = str(self.program.module.operation.get_asm())
        # Shardings say nothing on one device, and depend on whether an argument was a NumPy array.
        body = text.index("\n", text.index("@main("))
        backward = [is_backward(op) for op in self.program.ops if op.is_dot]  # Names are not in the module's text.
        graph = [(op.name, *(self.numbers[x] for x in op.inputs)) for op in self.program.ops]  # What numbers mean.
        digest = hashlib.sha256(text[body:].encode())
        facts = _SHARDINGS.sub("", text[:body]), graph, backward, sorted(self.signature.replaced)
        digest.update(repr(facts).encode())
        return digest.hexdigest()


@dataclass(frozen=True)
class Binding:
    """The role of each argument in one variant. An argument that is neither constant nor resident is copied in."""

    constants: list[int]
    measures: dict[int, Measure]  # Of each weight that could be resident, even if it is a constant.
    tags: dict[int, int]
    model: list[int]  # The weights that are no mere guess, since they are frozen, closed over, or in the model's tree.

    @property
    def weights(self) -> list[int]:
        return sorted({*self.constants, *self.measures})

    @cached_property
    def magnitudes(self) -> dict[int, Measure]:
        """Those of the weights that are not constants, as powers of two, so that similar weights get the same plan."""
        return {index: _rounded(*self.measures[index]) for index in sorted(self.measures.keys() - {*self.constants})}


@dataclass(frozen=True)
class Request:
    source: Source
    binding: Binding
    target: Target
    options: Options
    excluded: Mapping[Op, str]  # The ops that must stay on the host, each with its reason.

    @property
    def compatibility(self) -> str:
        """What must be equal for one bundle to serve two requests of a source. Their bindings may differ."""
        excluded = sorted(self.source.numbers[op] for op in self.excluded)
        binding = self.binding
        return repr((binding.weights, binding.model, binding.tags, self.target, self.options, excluded))


def _rounded(typical: float, largest: float) -> Measure:
    if largest == HALF_MAX:
        return HALF_MAX, HALF_MAX
    return (
        typical and 2.0 ** math.floor(math.log2(typical)),
        largest and min(2.0 ** math.ceil(math.log2(largest)), HALF_MAX - 1),
    )
