"""Decides which weights are compiled in as constants, and which are resident: read from their device copies."""

import hashlib
from collections.abc import Collection, Mapping

import numpy as np

from jax_npu.compiler.hlo.dots import picked_from
from jax_npu.compiler.hlo.program import Program, upstream
from jax_npu.compiler.hlo.roles import Roles, can_be_weight, is_plain, roles_of
from jax_npu.compiler.hlo.signature import Signature
from jax_npu.compiler.request import Binding
from jax_npu.config import Options
from jax_npu.runtime.arrays.handles import Handles, Serials, measure_of, serials_of
from jax_npu.runtime.arrays.tags import is_calibration, is_quantised

LARGE_MODEL_BYTES = 200e6  # In f16. A copy of larger matrices in each program costs more than constants gain.
# Small tables and indices (`Roles.keys`) are compiled in, because their values prove that weights are narrow. So each
# new set of them needs a variant. After this many the function does without, or arrays that are sent anew in each call
# would keep it loading.
_MOST_SETS_OF_CONSTANTS = 8
_UNMEASURED = (1.0, 1.0)  # For arrays that reach the device only through derived weights.


class Binder:
    """Follows the calls of one function. Only the weights of its first call may become constants, and `keys`."""

    def __init__(self, program: Program, signature: Signature) -> None:
        self.program, self.signature, self.arguments = program, signature, program.main.arguments
        self.closed_over = {index for index, port in enumerate(signature.arguments) if port.closed_over}
        self.donated = {index for index, port in enumerate(signature.arguments) if port.donated}
        self.first: Serials | None = None  # The constants of the first call.
        self.bound: set[Serials] = set()  # The constants of each variant.
        # Programs with the same dots, as before and after `jax.clear_caches`, count as one user of their weights.
        dots = sorted([x.shape for x in op.inputs] for op in program.main.all_ops() if op.is_dot)
        self.user = int.from_bytes(hashlib.sha256(repr(dots).encode()).digest()[:7])

    def choose(
        self, values: Mapping[int, np.ndarray], handles: Handles, options: Options, is_abstract: bool = False
    ) -> Binding:
        """`handles` has those of the arguments that are on the NPU. Abstract ones stand for those of the first call."""
        tags = {index: tag for index, handle in handles.items() if (tag := handle.tag) and index not in self.donated}
        certain = tags.keys() | self.closed_over
        if any(map(is_calibration, tags.values())):  # NNCF calibrates a model with its weights in it.
            return Binding(sorted(certain), {}, tags, sorted(certain))

        roles = roles_of(self.program, self.signature, certain)
        if self.first is None:
            guessed = set() if tags or options.bind == "frozen" else roles.model
            constants = self._worth_compiling_in(certain | guessed, roles, handles) - self._compressed_experts(tags)
        else:
            constants = {index for index, _ in self.first}
            if not is_abstract and serials_of(constants, handles) != self.first:
                constants &= roles.keys
                if len(self.bound) >= _MOST_SETS_OF_CONSTANTS and serials_of(constants, handles) not in self.bound:
                    constants = set()
        model = certain | roles.model
        weights = (op for op in self.arguments if op.index in model or op.index in roles.kernels)
        measures = {}
        for op in weights:
            if op.size and (can_be_weight(op) or op.index in roles.words):
                measures[op.index] = measure_of(values[op.index]) if is_plain(op) else _UNMEASURED
                if handle := handles.get(op.index):
                    handle.release_pages()  # If the array is in a file, the sample has mapped most of its pages.
        return Binding(sorted(constants), measures, tags, sorted(model))

    def _compressed_experts(self, tags: Mapping[int, int]) -> set[int]:
        """These stay resident, since a constant is compressed only where a layer reads it directly."""
        stacks = upstream(filter(None, map(picked_from, self.program.main.all_ops())))
        return {op.index for op in stacks if op.name == "argument" and is_quantised(tags.get(op.index, 0))}

    def remember(self, binding: Binding, handles: Handles) -> None:
        self.first = serials_of(binding.constants, handles) if self.first is None else self.first
        self.bound.add(serials_of(binding.constants, handles))
        for index in binding.weights:
            handles[index].first_user = handles[index].first_user or self.user

    def _worth_compiling_in(self, weights: Collection[int], roles: Roles, handles: Handles) -> set[int]:
        matrices = roles.matrices.keys() & weights
        is_large = sum(2 * roles.matrices[index] for index in matrices) > LARGE_MODEL_BYTES
        shared = {index for index in matrices if index in handles and handles[index].first_user not in (0, self.user)}
        return set(weights) - (matrices | roles.tables if is_large else shared)
