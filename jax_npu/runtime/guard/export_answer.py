"""JAX's answer for an exported model, which also makes *choices*: integers and booleans from floats, as `argmax` does.

Rounding may tip a choice near a tie, and all that follows from it. So JAX is given the model's own choices, and each
is judged apart: it must follow from the floats that it reads, and those must be right.
"""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from jax_npu.compiler.hlo.program import Op, upstream
from jax_npu.compiler.ir.types import F32, FLOATS, HALF_MAX
from jax_npu.compiler.plan.export import ExportPlan
from jax_npu.compiler.request import Source
from jax_npu.runtime.bundle import Operand, Original
from jax_npu.runtime.guard.comparison import miscounts, worst_ratio
from jax_npu.runtime.guard.reference import Answer, Arrays, Reference

_LAST_BIT = 2.0**-10  # Half precision moves a threshold by less than this share.
_MOST_OF_A_SPREAD = 0.1  # A choice may tip only if its floats are off by less than this share of their deviation.
_FEWEST_FOR_A_SPREAD = 16


class Answers:
    """Gives the answer for each set of choices that a model makes on the examples."""

    def __init__(self, source: Source, planned: ExportPlan, arguments: Mapping[int, np.ndarray]) -> None:
        self.source, self.planned = source, planned
        self.results, self.choices = planned.region.results, planned.choices
        self.arguments = {op: arguments[op.index] for op in (*planned.region.inputs, *planned.region.weights)}
        self._reference = self._part(self.choices, self.results)
        self._answers: dict[bytes, ModelAnswer] = {}

    def __call__(self, outputs: Arrays) -> "ModelAnswer":
        values = dict(zip(self.results, outputs, strict=True))
        chosen = {op: values[op].astype(op.dtype).reshape(op.shape) for op in self.choices}
        if (key := b"".join(x.tobytes() for x in chosen.values())) not in self._answers:
            self._answers[key] = ModelAnswer(self, self._reference, self._given(self._reference, chosen))
        return self._answers[key]

    @cached_property
    def read(self) -> dict[Op, list[Op]]:
        """The floats that each choice reads, if they are f32. In bf16, JAX has ties that the model does not."""
        floats = {op for op in self.results if op.dtype in FLOATS}
        found = {op: [x for x in upstream([op], floats.__contains__) if x in floats] for op in self.choices}
        return {op: read for op, read in found.items() if all(x.dtype == F32 for x in read)}

    def choose(self, floats: Mapping[Op, np.ndarray]) -> dict[Op, np.ndarray]:
        """The choices that JAX makes of these floats."""
        return dict(zip(self.read, self._chooser.plain(self._given(self._chooser, floats)), strict=True))

    @cached_property
    def _chooser(self) -> Reference:
        return self._part([*dict.fromkeys(x for read in self.read.values() for x in read)], [*self.read])

    def _part(self, given: list[Op], results: list[Op]) -> Reference:
        """The program's ops that lead to the results, from its arguments and from the values of the given ops."""
        region, numbers = self.planned.region, self.source.numbers

        def described(ops: Sequence[Op]) -> list[Operand]:
            return [Operand(op.dtype.name, op.shape, numbers[op], []) for op in dict.fromkeys(ops)]

        floats = [numbers[op] for op in region.ops if op.dtype in FLOATS]
        operands, weights = described([*region.inputs, *given]), described(region.weights)
        original = Original(operands, weights, floats, [numbers[op] for op in results], [], [])
        return Reference(self.source.program, original, [numbers[op] for op in self.planned.fixed], False)

    def _given(self, reference: Reference, values: Mapping[Op, np.ndarray]) -> list[np.ndarray]:
        return [values[op] if op in values else self.arguments[op] for op in reference.arguments]


class ModelAnswer(Answer):
    def __init__(self, answers: Answers, reference: Reference, arguments: Arrays) -> None:
        super().__init__(reference, arguments)
        self._answers, self._exact = answers, dict(zip(reference.results, self.results, strict=True))
        # A tolerance applies only to ordinary floats. A choice may also read a mask's fill, such as -1e9.
        self._returned = returned = set(answers.source.program.main.results)
        self._is_ordinary = {
            op: np.isfinite(x) & (op.dtype in FLOATS) & (op in returned or abs(x.astype(F32)) < HALF_MAX)
            for op, x in self._exact.items()
        }

    def errors(self, outputs: Arrays, target: Arrays, allowed: Arrays, is_quantised: bool = False) -> dict[Op, float]:
        """For each result, the worst ratio of an error to the allowed error."""
        ops = self.reference.results
        actual = {op: x.reshape(op.shape) for op, x in zip(ops, outputs, strict=True)}
        errors = dict(zip(ops, map(worst_ratio, self.samples(outputs), target, allowed), strict=True))
        errors |= self._errors_of_choices(actual, math.inf if is_quantised else _MOST_OF_A_SPREAD)
        return errors | {op: math.inf for op, x in actual.items() if self._differs(op, x)}

    def _differs(self, op: Op, actual: np.ndarray) -> bool:
        """Whether it differs where no tolerance applies: in an integer, an infinity or a large count.

        Where JAX has NaN, the model may have a number, since the NPU loses NaN between layers.
        """
        exact = self._exact[op]
        if op.dtype not in FLOATS:
            return not np.array_equal(actual.astype(op.dtype), exact)
        is_huge = ~self._is_ordinary[op] & ~np.isnan(exact)
        mine, theirs = (x[is_huge].astype(F32).clip(-HALF_MAX / 2, HALF_MAX / 2) for x in (actual, exact))
        return not np.array_equal(mine, theirs) or (op in self._returned and miscounts(actual, exact))

    def _errors_of_choices(self, actual: Mapping[Op, np.ndarray], most_blur: float) -> dict[Op, float]:
        """A choice that is not JAX's must follow from the model's floats, and those must still tell values apart."""
        answers = self._answers
        differing = [op for op in answers.read if (self._own_choices[op] != self._exact[op]).any()]
        if not differing:
            return {}
        floats = {x: actual[x].astype(F32) for read in answers.read.values() for x in read}
        is_kept = {x: self._is_ordinary[x] | np.isnan(self._exact[x]) for x in floats}
        choices = [
            answers.choose({x: np.where(is_kept[x], value * scale, self._exact[x]) for x, value in floats.items()})
            for scale in (1, 1 - _LAST_BIT, 1 + _LAST_BIT)
        ]

        def error(op: Op) -> float:
            follows = np.any([each[op] == self._exact[op] for each in (*choices, self._own_choices)], 0).all()
            if not follows or any(miscounts(floats[x], self._exact[x]) for x in answers.read[op]):
                return math.inf
            return max((self._blur(x, floats[x]) for x in answers.read[op]), default=0) / most_blur

        return {op: error(op) for op in differing}

    @cached_property
    def _own_choices(self) -> dict[Op, np.ndarray]:
        return self._answers.choose(self._exact)

    def _blur(self, op: Op, actual: np.ndarray) -> float:
        """The error of some floats as a share of their deviation, which is large for 1000 ± 1 in half precision."""
        mine, exact = (x[self._is_ordinary[op]] for x in (actual, self._exact[op]))
        has_spread = exact.size >= _FEWEST_FOR_A_SPREAD and np.ptp(exact) and np.isfinite(mine).all()
        return float(np.std(mine - exact) / np.std(exact)) if has_spread else 0

    def _samples(self, results: Arrays, ends: Arrays) -> list[np.ndarray]:
        pairs = zip(self.reference.results, results, strict=True)
        return super()._samples([np.where(self._is_ordinary[op], x, 0) for op, x in pairs], ends)
