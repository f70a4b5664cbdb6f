"""Decides which weights are compiled in as constants, and which are resident: read from their device copies."""

import hashlib
import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from jax_npu import _plugin, config
from jax_npu.compiler.hlo.program import Program
from jax_npu.compiler.hlo.roles import Roles, can_be_weight, roles_of
from jax_npu.compiler.hlo.signature import Signature
from jax_npu.compiler.ir.ops import Magnitude, Magnitudes
from jax_npu.compiler.ir.types import F32, HALF_MAX
from jax_npu.runtime.arrays.tags import is_calibration

LARGE_MODEL_BYTES = 200e6  # In f16. A copy of larger matrices in each program costs more than constants gain.
_SAMPLES = 1 << 12  # plugin/array.cc measures the same sample of the weights of later calls.

Handles = Mapping[int, _plugin.Array]
Serials = frozenset[tuple[int, int]]  # The numbers of some arguments, each with the serial number of its array.
# For some arguments, the lowest and highest values of their typical magnitude, and then of their largest.
Ranges = dict[int, list[tuple[float, float]]]


@dataclass(frozen=True)
class Binding:
    """The role of each argument in one variant. An argument that is neither constant nor resident is copied in."""

    constants: list[int]
    magnitudes: dict[int, Magnitudes]  # Those of each weight that is not a constant.
    tags: dict[int, int]

    @property
    def weights(self) -> list[int]:
        return [*self.constants, *self.magnitudes]

    @property
    def residents(self) -> dict[int, Magnitudes]:
        """A mask of -1e9 among the weights is left out, so that the host brings it into range, as any input."""
        return {index: found for index, found in self.magnitudes.items() if found.largest.value < math.inf}

    def ranges(self, on_device: Collection[int]) -> Ranges:
        """The magnitudes that the plan serves, once it is made. `on_device` has the residents that its regions read."""
        on_host = self.residents.keys() - on_device
        return {
            index: [(each.low, each.high) for each in found]
            for index, found in self.magnitudes.items()
            if index not in on_host
        }

    def was_planned_for(self, values: Mapping[int, np.ndarray]) -> bool:
        """Whether the magnitudes of these arguments are known to give the same plan."""
        return all(
            actual.value == planned.value or planned.low <= actual.value < planned.high
            for index, found in self.magnitudes.items()
            for planned, actual in zip(found, _magnitudes_of(values[index]), strict=True)
        )


def serials_of(indices: Iterable[int], handles: Handles) -> Serials:
    """An array that is not on the NPU gets 0."""
    return frozenset((index, handles[index].serial if index in handles else 0) for index in indices)


class Binder:
    """Follows the calls of one executable. Only the weights of its first call may become constants."""

    def __init__(self, program: Program, signature: Signature) -> None:
        self.program, self.signature, self.arguments = program, signature, program.main.arguments
        self.closed_over = {index for index, port in enumerate(signature.arguments) if port.closed_over}
        self.donated = {index for index, port in enumerate(signature.arguments) if port.donated}
        self.first: Serials | None = None  # The constants of the first call.
        # Programs with the same dots, as before and after `jax.clear_caches`, count as one user of their weights.
        dots = sorted([x.shape for x in op.inputs] for op in program.main.all_ops() if op.is_dot)
        self.user = int.from_bytes(hashlib.sha256(repr(dots).encode()).digest()[:7])

    def choose(self, values: Mapping[int, np.ndarray], handles: Handles, is_abstract: bool = False) -> Binding:
        """`handles` has those of the arguments that are on the NPU. Abstract ones stand for those of the first call."""
        tags = {index: tag for index, handle in handles.items() if (tag := handle.tag) and index not in self.donated}
        certain = tags.keys() | self.closed_over
        if any(map(is_calibration, tags.values())):  # NNCF calibrates a model with its weights in it.
            return Binding(sorted(certain), {}, tags)

        roles = roles_of(self.program, self.signature, certain)
        if self.first is None:
            guessed = set() if tags or config.BIND.get() == "frozen" else roles.model
            constants = self._worth_compiling_in(certain | guessed, roles, handles)
        else:
            constants = {index for index, _ in self.first}
            if not is_abstract and serials_of(constants, handles) != self.first:
                constants = set()
        weights = (certain | roles.model | roles.kernels) - constants
        eligible = (op.index for op in self.arguments if op.index in weights and can_be_weight(op) and op.dtype != bool)
        magnitudes = {index: _magnitudes_of(values[index]) for index in eligible if values[index].size}
        return Binding(sorted(constants), magnitudes, tags)

    def remember(self, binding: Binding, handles: Handles) -> None:
        self.first = serials_of(binding.constants, handles) if self.first is None else self.first
        for index in binding.weights:
            handles[index].first_user = handles[index].first_user or self.user

    def _worth_compiling_in(self, weights: Collection[int], roles: Roles, handles: Handles) -> set[int]:
        matrices = roles.matrices.intersection(weights)
        is_large = sum(2 * self.arguments[index].size for index in matrices) > LARGE_MODEL_BYTES
        shared = {index for index in matrices if index in handles and handles[index].first_user not in (0, self.user)}
        return set(weights) - (matrices | roles.tables if is_large else shared)


def _magnitudes_of(value: np.ndarray) -> Magnitudes:
    """They are taken from a sample and rounded to powers of two, so that similar weights get the same plan."""
    sample = np.abs(value.reshape(-1)[:: value.size // _SAMPLES | 1].astype(F32))
    typical, largest = (float(x) for x in (sample.mean(dtype=np.float64), sample.max()))
    if not largest < HALF_MAX:
        return Magnitudes(Magnitude(math.inf), Magnitude(math.inf, low=HALF_MAX))
    return Magnitudes(
        Magnitude(typical and 2.0 ** math.floor(math.log2(typical))),
        Magnitude(largest and min(2.0 ** math.ceil(math.log2(largest)), HALF_MAX - 1), high=HALF_MAX),
    )
