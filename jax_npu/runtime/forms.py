"""Finds what quantisation the user asked of a region. Most ask for none, and then NNCF is not loaded."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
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


@dataclass(frozen=True)
class Form:
    """One way to give a region to the device: as its plain graph, or quantised."""

    region: Region
    name: str = "f16"
    quantise: Callable[[], Any] | None = None
    is_calibrated: bool = False

    @property
    def is_plain(self) -> bool:
        return self.quantise is None

    @cached_property
    def quantised(self) -> Any:
        """NNCF's model, or None for the plain form. Raises Unsupported if NNCF fails."""
        return self.quantise() if self.quantise else None

    def model(self) -> Any:
        """A new OpenVINO model, which the caller may change."""
        from jax_npu.compiler.openvino_model import build_model  # Loads OpenVINO.

        return build_model(self.region) if self.is_plain else self.quantised.clone()


def forms_of(
    region: Region,
    plan: Plan,
    signature: Signature,
    weights: Mapping[int, np.ndarray],
    argument_marks: Mapping[int, int],
) -> Iterator[Form]:
    """Each form to try, narrowest first. The last is the plain one."""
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
                yield Form(region, "int8 activations", partial(compression.calibrated, region, samples), True)
            else:
                warn_once(
                    f"the region at {source_line(region.seeds[0])} is in or after a loop, so only its weights are int8"
                )
        if narrow := compression.int4_layers(layers):
            yield Form(region, "int4 weights", partial(compression.compressed, region, narrow, layers.keys() - narrow))
        if layers:
            yield Form(region, "int8 weights", partial(compression.compressed, region, set(), set(layers)))
    yield Form(region)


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
