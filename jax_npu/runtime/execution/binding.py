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
from jax_npu.compiler.ir.ops import Magnitudes
from jax_npu.compiler.ir.types import F32, HALF_MAX
from jax_npu.runtime.arrays.tags import is_calibration

LARGE_MODEL_BYTES = 200e6  # In f16. A copy of larger matrices in each program costs more than constants gain.
_SAMPLES = 1 << 14

Handles = Mapping[int, _plugin.Array]
Serials = frozenset[tuple[int, int]]  # The numbers of some arguments, each with the serial number of its array.


@dataclass(frozen=True)
class Binding:
    """The role of each argument in one variant. An argument in neither of the first two fields is copied in."""

    constants: list[int]
    residents: dict[int, Magnitudes]
    tags: dict[int, int]
    weights: list[int]  # The constants, the residents, and those that are copied in because of their range.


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
            return Binding(sorted(certain), {}, tags, sorted(certain))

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
        # A mask of -1e9 may be stored among the weights. The host brings it into range, as it does any input.
        residents = {index: found for index, found in magnitudes.items() if found.largest < math.inf}
        return Binding(sorted(constants), residents, tags, [*constants, *magnitudes])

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
        return Magnitudes(math.inf, math.inf)
    return Magnitudes(
        typical and 2.0 ** math.floor(math.log2(typical)), largest and 2.0 ** math.ceil(math.log2(largest))
    )
