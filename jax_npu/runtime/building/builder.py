"""Plans a request and compiles its regions. If the device refuses one, it plans again without the ops at fault."""

import hashlib
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress

import numpy as np

from jax_npu import _plugin
from jax_npu.compiler.hlo.locations import source_line
from jax_npu.compiler.hlo.program import Op
from jax_npu.compiler.ir.graph import Unsupported
from jax_npu.compiler.ir.printer import printed
from jax_npu.compiler.plan.pieces.grouping import chain_of
from jax_npu.compiler.plan.planner import Plan, Planner
from jax_npu.compiler.plan.region import Region
from jax_npu.compiler.request import Request
from jax_npu.runtime.building.culprits import CulpritSearch
from jax_npu.runtime.building.packing import Compiled, pack
from jax_npu.runtime.bundle import Blob, Bundle, Quantised, Ranges, Refusal
from jax_npu.runtime.device import compiling
from jax_npu.runtime.device.chains import compile_chain
from jax_npu.runtime.device.opening import Device
from jax_npu.runtime.evaluation import evaluate
from jax_npu.runtime.quantise.formats import Format, formats_of

# Takes the ranges and the digest of a plan. Returns True if a variant with that digest now serves those ranges too.
Share = Callable[[Ranges, str], bool]


class Builder:
    def __init__(
        self, request: Request, constants: Mapping[int, np.ndarray], device: Device, tell: Callable[[Refusal], None]
    ) -> None:
        """`tell` hears of each refusal at once."""
        self.tell = tell
        self.request, self.device, self.constants = request, device, constants
        self.planner = Planner(request, constants, evaluate)
        self.excluded, self.search = dict(request.excluded), CulpritSearch(device)
        self.refusals: list[Refusal] = []

    def build(self, share: Share) -> tuple[Bundle, list[_plugin.CompiledModel]] | None:
        """The bundle, and its regions' models on the device. None if `share` found the regions in another variant."""
        done: dict[Hashable, Compiled | None] = {}  # After a refusal, the next plan has mostly the same regions.
        while True:
            plan = self._plan()
            ranges = self.planner.ranges(plan)
            digest = _digest(plan) if ranges else ""
            if digest and share(ranges, digest):
                return None
            for region in plan.regions:
                if _identity(region) not in done:
                    done[_identity(region)] = self._compile(plan, region)
            compiled = [found for region in plan.regions if (found := done[_identity(region)])]
            if len(compiled) < len(plan.regions):
                continue
            if not (compiled and self.device.handle.is_closed):
                bundle = pack(self.request, plan, compiled, self.refusals, ranges, digest)
                return bundle, [each.model for each in compiled]
            done.clear()  # The device was lost meanwhile, and these models would keep its context alive.

    def _plan(self) -> Plan:
        plan = self.planner.plan(self.excluded)
        if self.request.options.strict and (dots := plan.dots_on_host):
            raise RuntimeError(
                f"JAX_NPU_STRICT is set, and {dots[0].name} at {source_line(dots[0])} would run on the host: "
                f"{plan.reasons[dots[0]]}"
            )
        return plan

    def _compile(self, plan: Plan, region: Region) -> Compiled | None:
        """Compiles a region in the first of its formats that the device takes, or else excludes the ops at fault."""
        for form in formats_of(region, plan, self.request, self.constants):
            try:
                quantised = None
                if not form.is_plain and self.request.options.verify != "off":
                    quantised = Quantised(*compiling.files_of(self.device, form.model()), form.is_calibrated)
                return Compiled(form, quantised, *self._load(form))
            except Unsupported as failure:
                if form.is_plain or failure.is_temporary:
                    self._exclude(region, failure)
                    break
                self._note(failure, region.dots, form.name)
        return None

    def _load(self, form: Format) -> tuple[_plugin.CompiledModel, Blob]:
        """Compiles the region in pieces if that spares a long compile. If a piece is refused, it compiles the whole."""
        device, name = self.device, self.request.source.signature.name
        if device.needs_compiler and not form.is_calibrated and (chain := chain_of(form.region, form.compressions)):
            with suppress(compiling.Refused):
                return compile_chain(device, chain, name)
        return compiling.compile_model(device, form.model(), form.region, form.copies, name)

    def _exclude(self, region: Region, failure: Unsupported) -> None:
        """Moves the ops that a region failed for to the host. If they are not known, all its dots go."""
        ops: list[Op] = []
        if isinstance(failure, compiling.Refused):
            try:
                ops = [op for op in self.search.ops_at_fault(region, failure) if op not in self.excluded]
            except Unsupported as interruption:  # A later start searches again.
                failure = interruption if interruption.is_temporary else Unsupported(str(failure))
        self.excluded |= dict.fromkeys(ops or region.dots, str(failure))
        self._note(failure, ops or region.dots, None)

    def _note(self, failure: Unsupported, ops: list[Op], format_name: str | None) -> None:
        key = failure.key if isinstance(failure, compiling.Refused) else ""
        numbers = [self.request.source.numbers[op] for op in ops]
        self.refusals.append(Refusal(key, numbers, format_name, str(failure), failure.is_temporary))
        self.tell(self.refusals[-1])


def _identity(region: Region) -> Hashable:
    """A key that is equal for regions of one planner that have the same graph and the same ports."""
    inputs = (op.inputs if op.build else op for op in region.inputs)  # Each plan makes its own helper ops.
    return tuple(map(tuple, (region.ops, region.results, inputs, region.conditions)))


def _digest(plan: Plan) -> str:
    return hashlib.sha256(repr([printed(region.outputs) for region in plan.regions]).encode()).hexdigest()
