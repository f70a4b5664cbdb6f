"""Plans a request."""

from collections.abc import Iterator, Mapping

import numpy as np

from jax_npu.compiler.ir.ops import Magnitude, Magnitudes
from jax_npu.compiler.ir.types import HALF_MAX
from jax_npu.compiler.plan.planner import Plan, Planner
from jax_npu.compiler.plan.region import Region
from jax_npu.compiler.request import Request
from jax_npu.runtime.bundle import Ranges
from jax_npu.runtime.evaluation import evaluate
from jax_npu.runtime.quantise.formats import Format, formats_of


class Planning:
    def __init__(self, request: Request, values: Mapping[int, np.ndarray]) -> None:
        """`values` has at least the arguments that the request binds as constants."""
        self.request, self.constants = request, {index: values[index] for index in request.binding.constants}
        # A mask of -1e9 among the weights is not resident, so that the host brings it into range, as any input.
        self._residents = {
            index: Magnitudes(Magnitude(typical), Magnitude(largest, high=HALF_MAX))
            for index, (typical, largest) in request.binding.magnitudes.items()
            if largest < HALF_MAX
        }
        program, min_flops = request.source.program, request.options.min_region_flops
        self.planner = Planner(program, self.constants, self._residents, evaluate, request.target, min_flops)

    def formats(self, plan: Plan, region: Region) -> Iterator[Format]:
        return formats_of(region, plan, self.request.source.signature, self.constants, self.request.binding.tags)

    def ranges(self, plan: Plan) -> Ranges:
        """The magnitudes that would give the same plan. Weights that only the host reads may have any."""
        beyond_half = self.request.binding.magnitudes.keys() - self._residents.keys()
        ranges: Ranges = {index: [(0, None), (HALF_MAX, None)] for index in beyond_half}
        for index in {x.source.index for region in plan.regions for x in region.residents}:
            ranges[index] = [(each.low, each.high if each.high < np.inf else None) for each in self._residents[index]]
        return ranges
