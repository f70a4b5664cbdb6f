"""Sorts a program's weights into constants and residents, and folds what they alone decide."""

from collections.abc import Mapping

import numpy as np

from jax_npu.compiler.hlo.dots import whole_operands
from jax_npu.compiler.hlo.locations import backward_ops
from jax_npu.compiler.hlo.program import Op, upstream
from jax_npu.compiler.hlo.roles import is_plain
from jax_npu.compiler.ir.ops import Magnitude, Magnitudes
from jax_npu.compiler.ir.types import FLOATS, HALF_MAX
from jax_npu.compiler.lowering import RULES, Operands
from jax_npu.compiler.plan.weights import integers
from jax_npu.compiler.plan.weights.derived import derivation_of, derived_weights, telling_constants
from jax_npu.compiler.plan.weights.fold import Evaluate, decided_by, fold, resident_views
from jax_npu.compiler.request import Request


class Weights:
    """What lowering needs to know of the weights. `fixed` has the ops that they alone decide."""

    def __init__(
        self, request: Request, values: Mapping[int, np.ndarray], evaluate: Evaluate, has_host: bool = True
    ) -> None:
        """`values` has at least the arguments that the request binds as constants."""
        program, magnitudes = request.source.program, request.binding.magnitudes
        # A mask of -1e9 among the weights is not resident, so that the host brings it into range, as any input.
        self.residents = residents = {
            index: Magnitudes(Magnitude(typical), Magnitude(largest, high=HALF_MAX))
            for index, (typical, largest) in magnitudes.items()
            if largest < HALF_MAX and is_plain(program.main.arguments[index])
        }
        given = {program.main.arguments[index]: values[index] for index in request.binding.constants}
        folded = decided_by(program, given)
        views: dict[Op, Magnitudes | None] = {program.main.arguments[index]: each for index, each in residents.items()}
        views |= dict.fromkeys(resident_views(program, views, folded))
        self.backward = backward_ops(list(program.main.all_ops()))
        weights = {program.main.arguments[index] for index in magnitudes}
        # A training step gets new weights in each call.
        steady = set() if self.backward else {op for op in weights if op.index in request.binding.model}
        derived = derived_weights(program, weights, steady, folded, views)
        views |= dict.fromkeys(op for op in resident_views(program, derived, folded) if op not in derived)
        self.fixed = folded | views.keys() | set(upstream(derived))

        varying = [op for op in program.main.all_ops() if op not in self.fixed]
        needed = [x for op in (*varying, *views) if op.name in RULES or not has_host for x in op.inputs]
        wanted = [x for x in needed + ([] if has_host else program.main.results) if x in folded and x.dtype]
        read = [x for op in varying if op.is_dot for x in whole_operands(op)]
        read += [] if has_host else [op.inputs[0] for op in varying if op.name in ("gather", "dynamic_slice")]
        layers = dict.fromkeys(x for x in read if x in folded and x.dtype in FLOATS)
        telling, kinds = telling_constants(layers, derived, folded), request.target.level_types
        told = {op: value for op, value in fold(program, telling, given, evaluate).items() if op in telling}
        narrow = {x: found for x in layers if (found := integers.dequantisation(x, told, kinds))}
        wanted += (x for _, steps in narrow.values() for x in (steps[0], *integers.operands_of(steps)))
        known = fold(program, wanted, given, evaluate)
        self.operands = Operands(
            known,
            {x: integers.integers_of(found, known) for x, found in narrow.items()},
            views,
            {op: derivation_of(op, told, kinds, request.source.numbers) for op in derived},
            has_host,
        )
