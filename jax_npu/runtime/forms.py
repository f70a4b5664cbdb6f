"""Finds what quantisation the user asked of a region. Most ask for none, and then NNCF is not loaded."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from jax_npu.compiler.locations import source_line
from jax_npu.compiler.plan import Plan
from jax_npu.compiler.region import Region
from jax_npu.compiler.signature import Signature
from jax_npu.jax_bridge.constants import MARK_ATTRIBUTE
from jax_npu.log import warn_once
from jax_npu.runtime.calibration import Calibration
from jax_npu.runtime.evaluation import evaluator
from jax_npu.runtime.marks import is_quantised


def forms_of(
    region: Region,
    plan: Plan,
    signature: Signature,
    weights: Mapping[int, np.ndarray],
    argument_marks: Mapping[int, int],
) -> Iterator[tuple[str, Callable[[], Any]]]:
    """Each form to try, narrowest first: its name, and what makes its model. For the plain graph that is None."""
    arguments = plan.program.main.arguments
    marks = {arguments[index]: mark for index, mark in argument_marks.items()}
    constants = (op for op in plan.fixed if op.name == "constant" and op.attribute(MARK_ATTRIBUTE) is not None)
    marks |= {op: op.attribute(MARK_ATTRIBUTE).value for op in constants}
    if any(map(is_quantised, marks.values())):
        from jax_npu.runtime import compression

        layers = compression.layer_marks(region, marks, plan.fixed)
        if calibration := Calibration.by_mark.get(max(layers.values(), default=0)):
            calibration.require_same_function(plan.program, signature)
            if samples := _samples(calibration, region, plan, weights):
                yield "int8 activations", partial(compression.calibrated, region, samples)
            else:
                warn_once(
                    f"the region at {source_line(region.seeds[0])} is in or after a loop, so only its weights are int8"
                )
        yield from compression.compressed_forms(region, layers)
    yield "f16", lambda: None


def _samples(
    calibration: Calibration, region: Region, plan: Plan, weights: Mapping[int, np.ndarray]
) -> list[list[np.ndarray]]:
    """The region's inputs, for each batch of the calibration."""
    free = [op for op in plan.program.main.arguments if op.index not in weights]
    batches = calibration.batches_for(free)
    if (inputs := evaluator(plan.program, region.inputs)) is None:
        return []
    return [
        inputs({**weights, **{op.index: x.astype(op.dtype) for op, x in zip(free, batch, strict=True)}})
        for batch in batches
    ]
