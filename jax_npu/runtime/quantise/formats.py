"""Finds what quantisation the user asked of a region. Only `quantize` loads NNCF."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np

from jax_npu.compiler.hlo.locations import source_line
from jax_npu.compiler.ir.copies import Compression, Copy, copies_of
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.plan.planner import Plan
from jax_npu.compiler.plan.region import Region
from jax_npu.compiler.request import Request
from jax_npu.log import warn_once
from jax_npu.runtime.arrays.deriving import ports_of
from jax_npu.runtime.arrays.tags import FORMAT_TAGS, is_quantised, tags_in
from jax_npu.runtime.evaluation import evaluator
from jax_npu.runtime.quantise.calibration import Calibration
from jax_npu.runtime.quantise.compression import compressions_of, layer_tags


@dataclass(frozen=True)
class Format:
    """One way to give a region to the device: as its plain graph, or quantised."""

    region: Region
    name: str = "f16"
    quantise: Callable[[], Any] | None = None
    is_calibrated: bool = False
    compressions: Mapping[Node, Compression] = field(default_factory=dict)  # As `build_model` takes them.

    @property
    def copies(self) -> list[Copy]:
        """One for each port of the model after the region's inputs."""
        return [copy for node in self.region.residents for copy in copies_of(node, self.compressions.get(node))]

    @property
    def is_plain(self) -> bool:
        return self.quantise is None

    @cached_property
    def quantised(self) -> Any:
        """The quantised model, or None for the plain format. Raises Unsupported if it cannot be made."""
        return self.quantise() if self.quantise else None

    def model(self) -> Any:
        """A new OpenVINO model, which the caller may change."""
        from jax_npu.compiler.emit.openvino_model import build_model  # Loads OpenVINO.

        return build_model(self.region) if self.is_plain else self.quantised.clone()


def formats_of(
    region: Region, plan: Plan, request: Request, weights: Mapping[int, np.ndarray], has_host: bool = True
) -> Iterator[Format]:
    """Yields each format to try, narrowest first. The last is the plain one. An exported model has no host."""
    tags = tags_in(plan.program, request.binding.tags)
    if any(map(is_quantised, tags.values())):
        from jax_npu.compiler.emit.openvino_model import build_model  # These load OpenVINO.
        from jax_npu.runtime.quantise.activations import calibrated

        layers = layer_tags(region, tags, plan.fixed, has_host)
        if calibration := Calibration.by_tag.get(max(layers.values(), default=0)):
            calibration.require_same_function(plan.program, request.source.signature)
            if samples := _samples(calibration, region, plan, weights):
                yield Format(region, "int8 activations", partial(calibrated, region, samples, has_host), True)
            else:
                warn_once(
                    f"the region at {source_line(region.dots[0])} is in or after a loop, so only its weights are int8"
                )
        # A format is tried only if it differs from the next wider one.
        names = (name for name in FORMAT_TAGS if name in region.target.level_types)
        choices = [("f16", {}), *((name, compressions_of(layers, name)) for name in names)]
        for (name, chosen), (_, wider) in pairwise(reversed(choices)):
            if chosen != wider:
                yield Format(region, f"{name} weights", partial(build_model, region, chosen), compressions=chosen)
    yield Format(region)


def _samples(
    calibration: Calibration, region: Region, plan: Plan, weights: Mapping[int, np.ndarray]
) -> list[list[np.ndarray]]:
    """The region's inputs, for each batch of the calibration."""
    free = [op for op in plan.program.main.arguments if op.index not in weights]
    batches = calibration.batches_for(free)
    if (inputs := evaluator(plan.program, region.inputs)) is None:
        return []
    copies, orders = Format(region).copies, region.orders.values()
    calls = [
        {**weights, **{op.index: x.astype(op.dtype) for op, x in zip(free, batch, strict=True)}} for batch in batches
    ]
    return [[*map(np.transpose, inputs(values), orders), *ports_of(copies, plan.program, values)] for values in calls]
