"""Computes what a region should give, and how far from that the device may be."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from jax_npu.compiler.checks.reference_module import jumps_of, nudged_module, reference_module
from jax_npu.compiler.checks.samples import sample_axes
from jax_npu.compiler.plan.planner import Plan
from jax_npu.compiler.plan.region import Region
from jax_npu.jax_bridge.host import HostExecutable
from jax_npu.runtime.guard.comparison import as_samples, distances, norms, sizes

_NOISE_IN_F16 = 2.0**16  # Half precision has 13 bits fewer than f32, and rounds at more places.


class Reference:
    """Runs a region's original ops on the host, in f32. Its arguments are the operands, then the weights."""

    def __init__(self, plan: Plan, region: Region) -> None:
        self.program, self.constants, self.jumps = plan.program, plan.constants, jumps_of(region)
        self.arguments, self.results = [*region.operands, *region.weights], region.results
        self.operands = region.operands

    def __call__(self, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
        return self._plain(arguments)

    def samples(self, results: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Each result as a matrix with a row for each sample. Further outputs of a model are left out."""
        described = zip(results, self.results, self._axes, strict=False)
        return [as_samples(value.reshape(op.shape), axis) for value, op, axis in described]

    def leeway(
        self, arguments: Sequence[np.ndarray], expected: Sequence[np.ndarray], tolerance: float
    ) -> list[np.ndarray]:
        """For each sample of each result, the error beyond the tolerance that is no fault of the device.

        Rounding tips a jump that is near its threshold, so a sample may move as far as all such jumps together move
        it. And a result that is zero but for rounding, such as the gradient of a bias that a norm cancels, is noise.
        """

        def run(nudge: float) -> list[np.ndarray]:
            return self.samples(self._nudged([*arguments, np.array(nudge, np.float32)]))

        jittered = run(0)
        tipped = [run(tolerance / 2), run(-tolerance / 2)] if self.jumps else [jittered] * 2
        leeway = []
        for exact, noisy, above, below in zip(expected, jittered, *tipped, strict=True):
            moved = np.nan_to_num(np.hypot(distances(above, noisy), distances(below, noisy)), posinf=0)
            noise = np.nan_to_num(distances(noisy, exact), posinf=0)
            if np.linalg.norm(noise) > np.linalg.norm(norms(exact)) / 8:
                moved += _NOISE_IN_F16 * sizes(exact)
            leeway.append(np.maximum(moved, np.sqrt(np.mean(moved**2))))
        return leeway

    @cached_property
    def _axes(self) -> list[int | None]:
        return sample_axes(self.operands, self.results)

    @cached_property
    def _plain(self) -> HostExecutable:
        module = reference_module(self.program, self.arguments, self.results, self.constants)
        return HostExecutable(module, self.arguments, self.results)

    @cached_property
    def _nudged(self) -> HostExecutable:
        module, arguments = nudged_module(self.program, self.arguments, self.results, self.constants, self.jumps)
        return HostExecutable(module, arguments, self.results)
