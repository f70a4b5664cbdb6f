"""Makes the regions for one variant of a function: from a cached bundle, or else by planning and compiling."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import partial
from importlib import metadata
from typing import NamedTuple

import numpy as np

from jax_npu import _plugin, config
from jax_npu.compiler.hlo.locations import is_backward, source_line
from jax_npu.compiler.hlo.program import Op
from jax_npu.compiler.ir.graph import Unsupported
from jax_npu.compiler.ir.printer import printed
from jax_npu.compiler.plan.planner import Plan
from jax_npu.compiler.plan.region import Region
from jax_npu.log import warn_once
from jax_npu.profiler import profile
from jax_npu.profiler.counters import counts
from jax_npu.runtime.arrays.handles import Values
from jax_npu.runtime.arrays.tags import is_calibration, is_quantised, tags_in
from jax_npu.runtime.device import cache, loading, opening, refusals
from jax_npu.runtime.execution import bundle
from jax_npu.runtime.execution.binding import Handles, Ranges
from jax_npu.runtime.execution.bundle import Bundle, Interface
from jax_npu.runtime.execution.culprits import CulpritSearch
from jax_npu.runtime.execution.offload import RETRY_THE_DEVICE, Offload
from jax_npu.runtime.guard.checker import Checker, Listener
from jax_npu.runtime.quantise.formats import Format

Loaded = tuple[Format, _plugin.CompiledModel, cache.Blob]
# Takes the digest of a plan, and its ranges. Returns True if a variant with that digest now serves those too.
Share = Callable[[str, Ranges], bool]

_SHAPES_WITHOUT_A_WARNING = 8
_shapes_seen: defaultdict[str, set[int]] = defaultdict(set)


class Built(NamedTuple):
    bundle: Bundle
    regions: list[_plugin.Region]
    lifetime: int  # The calls that it serves before excluded ops get another try, or 0 for any number.
    digest: str = ""  # Of its regions' graphs, if weights of other magnitudes may be planned to the same ones.


class Builder:
    """Regions keep this object so that they can plan again. It must therefore hold no plan or array."""

    def __init__(self, offload: Offload, handles: Handles) -> None:
        self.offload, self.device, self.values = offload, opening.current_device(), Values(handles, offload.signature)
        self.binding = offload.binder.choose(self.values, handles)
        offload.binder.remember(self.binding, handles)
        self.exclusions, self.serials = offload.exclusions_for(self.binding, handles)  # The variant serves only these.
        self.excluded: Mapping[Op, str] = {}  # The ops that the final plan kept on the host.
        self.is_as_asked = True  # Whether every region got the first of its precisions.
        self._warned_of: set[str] = set()
        profile.device_names.add(self.device.name)

    def build(self, share: Share) -> Built | None:
        """Returns None if `share` found a variant that has the plan's regions already."""
        self.exclusions.before_planning()
        key = None if self.exclusions.reasons else self._key()
        built = self._from_cache(key) if key and not config.DUMP_DIR.get() else None
        if not built:
            if not (built := self._from_plan(share)):
                return None
            if key and built.regions and self.is_as_asked and not self.excluded:
                bundle.write(key, built.bundle)
        if built.regions:
            _notice_shape(self.offload)
        return built

    def _key(self) -> str | None:
        program, binding = self.offload.program, self.binding
        # A calibration's data would be in no key.
        if not cache.capacity() or any(map(is_calibration, tags := tags_in(program, binding.tags).values())):
            return None
        nncf = any(map(is_quantised, tags)) and metadata.version("nncf")
        options = config.MIN_REGION_FLOPS.get(), config.STRICT.get(), self.device.target
        roles = binding.residents, binding.tags, sorted(self.offload.signature.replaced)
        backward = [is_backward(op) for op in program.main.all_ops() if op.is_dot]  # Names are not in a program's text.
        constants = {index: self.values.handles[index].bytes().data for index in binding.constants}
        return bundle.key_of(program, (loading.setting_of(self.device), nncf, options, roles, backward), constants)

    def _from_cache(self, key: str) -> Built | None:
        if not (found := bundle.read(key)):
            return None
        regions = []
        for number, (interface, blob) in enumerate(zip(found.regions, found.blobs, strict=True)):
            if not (model := loading.load_blob(self.device, blob)):
                return None
            regions.append(self._region(interface, model, partial(self._late_checker, number, interface, blob)))
        counts["cache_hits"] += len(regions)
        return Built(found, regions, self.exclusions.after_planning())

    def _from_plan(self, share: Share) -> Built | None:
        planner = self.offload.planner(self.binding, self.values, self.device.target)
        done: dict[Hashable, Loaded | None] = {}  # After a refusal, the next plan has mostly the same regions.
        search = CulpritSearch(self.device)
        while True:
            self.excluded = self.exclusions.reasons
            plan = planner.plan(self.excluded)
            self._notice_dots_on_host(plan)
            ranges = self.binding.ranges({x.source.index for region in plan.regions for x in region.residents})
            digest = _digest(plan) if ranges else ""
            if digest and share(digest, ranges):
                self.exclusions.after_planning()
                return None
            for region in plan.regions:
                if _identity(region) not in done:
                    done[_identity(region)] = self._load(plan, region, search)
            loaded = [found for region in plan.regions if (found := done[_identity(region)])]
            if len(loaded) < len(plan.regions):
                continue
            precisions, blobs = [precision for precision, _, _ in loaded], [blob for _, _, blob in loaded]
            made = replace(bundle.bundle_of(plan, self.offload.signature, precisions, blobs), ranges=ranges)
            regions = []
            for number, (precision, model, blob) in enumerate(loaded):
                checker = self._checker(plan, precision, number, blob)
                regions.append(self._region(made.regions[number], model, checker))
            if not (regions and self.device.handle.is_closed):
                return Built(made, regions, self.exclusions.after_planning(), digest)
            done.clear()  # The device was lost meanwhile, and these models would keep its context alive.

    def _notice_dots_on_host(self, plan: Plan) -> None:
        for dot in plan.dots_on_host[:1]:
            profile.reasons[self.offload.signature.name] = reason = plan.reasons[dot]
            if config.STRICT.get():
                self.exclusions.after_planning()
                raise RuntimeError(
                    f"JAX_NPU_STRICT is set, and {dot.name} at {source_line(dot)} would run on the host: {reason}"
                )

    def _load(self, plan: Plan, region: Region, search: CulpritSearch) -> Loaded | None:
        """Loads a region in the first of its precisions that the device takes, or else excludes the ops at fault."""
        for precision in self.offload.precisions(self.binding, self.values, plan, region):
            try:
                return precision, *loading.load_model(
                    self.device, precision.model(), precision.copies, region, self.offload.signature.name
                )
            except Unsupported as reason:
                self.is_as_asked = False
                if precision.is_plain or reason.is_temporary:
                    self._exclude(region, reason, search)
                    break
                where = f"{region.dots[0].name} at {source_line(region.dots[0])}"
                warn_once(f"{where} cannot have {precision.name}, and falls back to a wider format: {reason}")
        return None

    def _exclude(self, region: Region, failure: Unsupported, search: CulpritSearch) -> None:
        """Moves the ops that a region failed for to the host. If they are not known, all its dots go."""
        ops: list[Op] = []
        if isinstance(failure, loading.Refused):
            try:
                ops = [op for op in search.ops_at_fault(region, failure) if op not in self.excluded]
            except Unsupported as interruption:
                failure = interruption if interruption.is_temporary else failure
        ops, reason = ops or region.dots, str(failure)
        # One warning serves all the ops that go for one reason. The loss of the device has its own.
        if reason not in self._warned_of and not self.device.handle.is_closed:
            self._warned_of.add(reason)
            warn_once(f"{ops[0].name} at {source_line(ops[0])} runs on the host: {reason}")
        self.exclusions.add(ops, reason, RETRY_THE_DEVICE if failure.is_temporary else 0)

    def _region(
        self, interface: Interface, model: _plugin.CompiledModel, checker: Checker | Callable[[Values], Checker]
    ) -> _plugin.Region:
        """`checker` may be a function that makes the checker when it is first needed."""

        def check(
            region: _plugin.Region,
            attempt: _plugin.Attempt,
            arguments: list[_plugin.Array],
            *buffers: list[int],
        ) -> bool:
            nonlocal checker
            values = Values(dict(enumerate(arguments)), signature)
            if not isinstance(checker, Checker):
                checker = checker(values)
            return checker(region, attempt, values, *buffers)

        device, signature = self.device, self.offload.signature
        verify = {"auto": device.is_half or interface.is_quantised, "on": True, "off": False}[config.VERIFY.get()]
        arrange = partial(self.offload.copier.contents, interface.weights)
        region = _plugin.create_region(
            model, interface, device.is_half, device.target.input_limit, verify, arrange, check
        )
        region.name = f"{signature.name}/{interface.name}"
        return region

    def _checker(self, plan: Plan, precision: Format, number: int, blob: cache.Blob) -> Checker:
        tell, exclude = partial(self.offload.tell, self.device), partial(self.offload.exclude, self.binding)
        ban = partial(refusals.remember_long_job, blob.key)
        listener = Listener(tell, exclude, ban, lambda values: self._plan_again(values).regions[number])
        return Checker(plan, plan.regions[number], precision, self.device, listener)

    def _late_checker(self, number: int, interface: Interface, blob: cache.Blob, values: Values) -> Checker:
        plan = self._plan_again(values)
        region = plan.regions[number]
        # The checker reads raw memory by these types.
        if [bundle.Value.of(op) for op in region.operands + region.results] != interface.buffers:
            raise RuntimeError("a cached plan differs from a new one: run `jax-npu cache clear`, and please report it")
        return self._checker(plan, next(self.offload.precisions(self.binding, values, plan, region)), number, blob)

    def _plan_again(self, values: Mapping[int, np.ndarray]) -> Plan:
        return self.offload.planner(self.binding, values, self.device.target).plan(self.excluded)


def _identity(region: Region) -> Hashable:
    """A key that is equal for regions of one planner that have the same graph and the same ports."""
    inputs = (op.inputs if op.build else op for op in region.inputs)  # Each plan makes its own helper ops.
    return tuple(map(tuple, (region.ops, region.results, inputs, region.conditions)))


def _digest(plan: Plan) -> str:
    return hashlib.sha256(repr([printed(region.outputs) for region in plan.regions]).encode()).hexdigest()


def _notice_shape(offload: Offload) -> None:
    first_dot = next(op for op in offload.program.main.all_ops() if op.is_dot)
    where = f"{offload.signature.name} ({source_line(first_dot)})"
    shapes = _shapes_seen[where]
    shapes.add(hash(offload.signature.arguments))
    if len(shapes) > _SHAPES_WITHOUT_A_WARNING:
        del _shapes_seen[where]
        warn_once(
            f"{where} keeps compiling for new shapes, and the NPU's compiler is slow. "
            "Try to pad its inputs to a few fixed sizes, as docs/usage.md shows."
        )
