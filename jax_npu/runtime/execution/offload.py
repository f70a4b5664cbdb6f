"""What a function's calls have shown: which arguments are weights, and which ops must stay on the host."""

import copy
import weakref
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from jax_npu import config
from jax_npu.compiler.checks.blame import Cause, Finding
from jax_npu.compiler.hlo.fingerprint import fingerprint
from jax_npu.compiler.hlo.locations import source_line
from jax_npu.compiler.hlo.program import Op, Program
from jax_npu.compiler.hlo.signature import Signature
from jax_npu.compiler.plan.planner import Plan, Planner
from jax_npu.compiler.plan.region import Region
from jax_npu.log import warn_once
from jax_npu.profiler import profile
from jax_npu.runtime.arrays.copying import Copier
from jax_npu.runtime.arrays.handles import Values
from jax_npu.runtime.evaluation import evaluate
from jax_npu.runtime.execution.binding import Binder, Binding, Handles, Serials, serials_of
from jax_npu.runtime.guard.exclusions import Exclusions
from jax_npu.runtime.quantise.formats import Format, formats_of
from jax_npu.target import Target

if TYPE_CHECKING:
    from jax_npu.runtime.device.opening import Device

_SETS_OF_EXCLUSIONS = 8
# Calls until ops are first tried on the device again. A dot that failed is costly on the host, and data may change.
RETRY_THE_DEVICE, _RETRY_A_DOT = 1, 32


class Offload:
    """A program that may have regions, and what its calls have taught us about it."""

    _compiled: ClassVar[weakref.WeakKeyDictionary["Offload", None]] = weakref.WeakKeyDictionary()

    def __init__(self, program: Program, signature: Signature) -> None:
        self.program, self.signature = program, signature
        self.binder, self.copier = Binder(program, signature), Copier(signature)
        self.fallbacks: dict[Op, tuple[str, int]] = {}  # The latest reason, and the calls, for each op that was blamed.
        self._warned_of: set[Cause] = set()
        self._exclusions: dict[Serials, Exclusions] = {}
        self._unfit: dict[Op, str] = {}  # The ops that are excluded for all weights, and why.
        self._blamed: dict[Op, Serials] = {}  # The weights with which each op first kept failing.
        # The ops that were spared once, since other magnitudes may have been the cause.
        self._replanned: set[Op] = set()

    def remembered(self) -> "Offload":
        self._compiled[self] = None
        return self

    def as_last_run(self) -> "Offload":
        """An equal program that this process has compiled, or else self, so that a report shows what was learnt."""
        ours = self.signature.name, self.signature.arguments
        others = (reference() for reference in reversed(self._compiled.keyrefs()))
        alike = (other for other in others if other and (other.signature.name, other.signature.arguments) == ours)
        return next((other for other in alike if other._fingerprint == self._fingerprint), self)

    @cached_property
    def _fingerprint(self) -> bytes:
        return fingerprint(self.program)

    def exclusions_for(self, binding: Binding, handles: Handles) -> tuple[Exclusions, Serials]:
        """The ops that failures have moved to the host, and the arrays that they are excluded for."""
        key = serials_of(binding.weights, handles)
        key = key if key in self._exclusions else serials_of(binding.constants, handles)
        if len(self._exclusions) >= _SETS_OF_EXCLUSIONS and key not in self._exclusions:
            self._exclusions.pop(next(iter(self._exclusions)))
        return self._exclusions.setdefault(key, Exclusions(self._unfit)), key

    def planner(self, binding: Binding, values: Mapping[int, np.ndarray], target: Target) -> Planner:
        constants, min_flops = {index: values[index] for index in binding.constants}, config.MIN_REGION_FLOPS.get()
        return Planner(self.program, constants, binding.residents, evaluate, target, min_flops)

    def precisions(
        self, binding: Binding, values: Mapping[int, np.ndarray], plan: Plan, region: Region
    ) -> Iterator[Format]:
        constants = {index: values[index] for index in binding.constants}
        return formats_of(region, plan, self.signature, constants, binding.tags)

    def tell(self, device: "Device", finding: Finding) -> None:
        """Tells the user of a call that fell back to the host."""
        strict = config.STRICT.get()
        # Only the first fault of each cause gets a warning. A lost device has its own, and so has an op that is unfit.
        if strict or not (finding.cause in {*self._warned_of, Cause.UNFIT} or device.handle.is_closed):
            self._warned_of.add(finding.cause)
            cause = f"{finding.where.name} at {source_line(finding.where)}: {finding.reason}"
            if strict:
                raise RuntimeError(f"JAX_NPU_STRICT is set, and the host had to answer for {cause}")
            warn_once(f"the host answered a call of {self.signature.name} in the NPU's place. {cause}")
        calls = self.fallbacks[finding.where][1] if finding.where in self.fallbacks else 0
        self.fallbacks[finding.where] = finding.reason, calls + 1
        profile.reasons[self.signature.name] = finding.reason

    def exclude(self, binding: Binding, finding: Finding, has_worked: bool, values: Values) -> None:
        """Keeps the ops that a finding blames on the host in the next plan."""
        if finding.cause == Cause.UNFIT:
            self._unfit = self._unfit | dict.fromkeys(finding.ops, finding.reason)
            for exclusions in list(self._exclusions.values()):
                exclusions.add(finding.ops, finding.reason)
            profile.reasons[self.signature.name] = finding.reason
            return warn_once(
                f"{finding.where.name} at {source_line(finding.where)} moves to the host: {finding.reason}"
            )
        exclusions, key = self.exclusions_for(binding, values.handles)
        if finding.cause == Cause.DEVICE:
            exclusions.add(finding.ops, finding.reason, RETRY_THE_DEVICE)
            if has_worked:
                exclusions.forget_retries()
            return
        # A variant also serves weights a little beyond those that it was planned for. They get their own plan first.
        if finding.where not in self._replanned and not binding.was_planned_for(values):
            self._replanned.add(finding.where)
            return
        # Resident weights get the blame at first. If the op fails with other weights too, it is excluded for all.
        own = serials_of(binding.weights, values.handles)
        if own != key and self._blamed.setdefault(finding.where, own) == own:
            exclusions = self._exclusions[own] = copy.copy(exclusions)
        retry_after = _RETRY_A_DOT if finding.blames_a_dot else 0
        exclusions.add(finding.ops, f"it kept failing on the device: {finding.reason}", retry_after)
