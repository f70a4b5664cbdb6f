"""Plans a program's regions and compiles them for the device."""

import weakref
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from jax_npu import _plugin, config
from jax_npu.compiler.checks.blame import Finding, with_twins
from jax_npu.compiler.checks.margins import Margins
from jax_npu.compiler.hlo.dots import flops_of
from jax_npu.compiler.hlo.fingerprint import fingerprint
from jax_npu.compiler.hlo.locations import source_line
from jax_npu.compiler.hlo.program import Op, Program
from jax_npu.compiler.hlo.signature import Port, Signature
from jax_npu.compiler.ir.graph import Unsupported
from jax_npu.compiler.plan.fold import constant_ops
from jax_npu.compiler.plan.planner import Plan, Planner
from jax_npu.compiler.plan.region import Region
from jax_npu.log import warn_once
from jax_npu.runtime.arrays.handles import value_of
from jax_npu.runtime.evaluation import evaluate
from jax_npu.runtime.execution.binding import Binder
from jax_npu.runtime.guard.exclusions import Exclusions
from jax_npu.runtime.quantise.precisions import Precision, precisions_of
from jax_npu.target import Target

if TYPE_CHECKING:
    from jax_npu.runtime.device.opening import Device

Weights = Mapping[int, _plugin.Array]
Loaded = tuple[Precision, _plugin.CompiledModel]

_SHAPES_WITHOUT_A_WARNING = 8
_SETS_OF_EXCLUSIONS = 8
# The calls before a retry on the device, after a device fault and after a dot has failed.
# A dot is retried because it is costly on the host, and the data may change.
_RETRY_THE_DEVICE, _RETRY_A_DOT = 1, 32
_shapes_seen: defaultdict[str, set[int]] = defaultdict(set)


@dataclass(frozen=True)
class Compiled:
    plan: Plan
    regions: dict[Region, _plugin.Region]
    lifetime: int  # The calls that it serves before excluded ops get another try, or 0 for any number.


class Offload:
    """A program that may have regions, and what its calls have taught us about it."""

    _compiled: ClassVar[weakref.WeakKeyDictionary["Offload", None]] = weakref.WeakKeyDictionary()

    def __init__(self, program: Program, signature: Signature) -> None:
        self.program, self.signature = program, signature
        self.fallbacks: dict[Op, tuple[str, int]] = {}  # The latest reason, and the calls, for each op that was blamed.
        self._warned_of: set[str] = set()
        self._exclusions: dict[Hashable, Exclusions] = {}
        dots = {op: flops_of(op) for op in program.main.all_ops() if op.is_dot}

        def leaves_work(bound: Collection[int]) -> bool:
            constants = constant_ops(program, bound)
            return sum(flops for op, flops in dots.items() if op not in constants) > 0.1 * sum(dots.values())

        self.binder = Binder(signature, leaves_work)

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

    def excluded(self, weights: Weights) -> dict[Op, str]:
        """The ops that failures with these weights have moved to the host, and why."""
        return self._exclusions.get(_serials(weights), Exclusions()).reasons

    def planner(self, weights: Mapping[int, np.ndarray], target: Target) -> Planner:
        return Planner(self.program, weights, self.signature.state, evaluate, target, config.MIN_REGION_FLOPS.get())

    def compile(self, weights: Weights) -> Compiled:
        from jax_npu.runtime.device.opening import current_device  # Loads OpenVINO.

        device, exclusions = current_device(), self._exclusions_for(weights)
        values, tags = self._values(weights), {index: handle.tag for index, handle in weights.items()}
        planner = self.planner(values, device.target)
        done: dict[Hashable, Loaded | None] = {}  # After a refusal, the next plan has mostly the same regions.
        exclusions.before_planning()
        while True:
            plan = planner.plan(exclusions.reasons)
            if config.STRICT.get() and (left := plan.dots_on_host):
                exclusions.after_planning()
                raise RuntimeError(
                    f"JAX_NPU_STRICT is set, and {left[0].name} at {source_line(left[0])} would run on the host: "
                    f"{plan.reasons[left[0]]}"
                )
            for region in plan.regions:
                if _identity(region) not in done:
                    precisions = precisions_of(region, plan, self.signature, values, tags)
                    done[_identity(region)] = self._load(device, precisions, exclusions)
            loaded = {region: found for region in plan.regions if (found := done[_identity(region)])}
            if len(loaded) < len(plan.regions):
                continue
            regions = self._runnable(device, plan, loaded, weights)
            if not (regions and device.handle.is_closed):
                _notice_shape(self.signature, plan)
                return Compiled(plan, regions, exclusions.after_planning())
            done.clear()  # The device was lost meanwhile, and these models would keep its context alive.

    def _exclusions_for(self, weights: Weights) -> Exclusions:
        if len(self._exclusions) > _SETS_OF_EXCLUSIONS and _serials(weights) not in self._exclusions:
            self._exclusions.pop(next(iter(self._exclusions)))
        return self._exclusions.setdefault(_serials(weights), Exclusions())

    def _values(self, weights: Weights) -> dict[int, np.ndarray]:
        return {index: value_of(handle, self.signature.arguments[index]) for index, handle in weights.items()}

    def _load(self, device: "Device", precisions: Iterable[Precision], exclusions: Exclusions) -> Loaded | None:
        """Loads a region in the first precision that the device takes, or else excludes its dots and returns None."""
        from jax_npu.runtime.device.loading import load_model  # Loads OpenVINO.

        for precision in precisions:
            try:
                return precision, load_model(device, precision.model(), precision.region, self.signature.name)
            except Unsupported as reason:
                dots = precision.region.dots
                where = f"{dots[0].name} at {source_line(dots[0])}"
                if precision.is_plain or reason.is_temporary:
                    if not device.handle.is_closed:  # The loss of the device has its own warning.
                        warn_once(f"{where} runs on the host: {reason}")
                    exclusions.add(dots, str(reason), _RETRY_THE_DEVICE if reason.is_temporary else 0)
                    break
                warn_once(f"{where} cannot have {precision.name}, and falls back to a wider format: {reason}")
        return None

    def _runnable(
        self, device: "Device", plan: Plan, loaded: Mapping[Region, Loaded], weights: Weights
    ) -> dict[Region, _plugin.Region]:
        from jax_npu.runtime.guard.checker import Checker, Listener  # Loads OpenVINO.

        margins, excluded = Margins(self.program, plan.constants, self.signature.state), dict(self.excluded(weights))
        runnable = {}
        for number, (region, (precision, model)) in enumerate(loaded.items()):
            plan_again = partial(self._region_again, weights, excluded, device.target, number)
            listener = Listener(partial(self._tell, device), partial(self._exclude, weights), plan_again)
            runnable[region] = _plugin.create_region(
                model,
                inputs=[*map(plugin_shape, region.inputs)],
                conditions=[*map(plugin_shape, region.conditions)],
                results=[*map(plugin_shape, region.results)],
                wide_margins=margins.are_wide(region),
                flops=region.flops,
                limit=device.target.input_limit,
                verify={"auto": device.is_half or not precision.is_plain, "on": True, "off": False}[
                    config.VERIFY.get()
                ],
                checker=Checker(plan, precision, weights, device, listener),
            )
            runnable[region].name = f"{self.signature.name}/{region.name}"
        return runnable

    def _region_again(self, weights: Weights, excluded: Mapping[Op, str], target: Target, number: int) -> Region:
        return self.planner(self._values(weights), target).plan(excluded).regions[number]

    def _tell(self, device: "Device", finding: Finding) -> None:
        strict = config.STRICT.get()
        # Only the first fault of the program and the first of the device get a warning. A lost device has its own.
        culprit = "device" if finding.is_device_fault else "program"
        if strict or not (culprit in self._warned_of or device.handle.is_closed):
            self._warned_of.add(culprit)
            cause = f"{finding.where.name} at {source_line(finding.where)}: {finding.reason}"
            if strict:
                raise RuntimeError(f"JAX_NPU_STRICT is set, and the host had to answer for {cause}")
            warn_once(f"the host answered a call of {self.signature.name} in the NPU's place. {cause}")
        calls = self.fallbacks[finding.where][1] if finding.where in self.fallbacks else 0
        self.fallbacks[finding.where] = finding.reason, calls + 1

    def _exclude(self, weights: Weights, finding: Finding, has_worked: bool) -> None:
        exclusions = self._exclusions_for(weights)
        if finding.is_device_fault:
            exclusions.add(finding.ops, finding.reason, _RETRY_THE_DEVICE)
            if has_worked:
                exclusions.forget_retries()
        else:
            ops = with_twins(finding.ops, self.program.main.all_ops())
            retry_after = _RETRY_A_DOT if finding.blames_a_dot else 0
            exclusions.add(ops, f"it kept failing on the device: {finding.reason}", retry_after)


def _serials(weights: Weights) -> Hashable:
    return frozenset((index, handle.serial) for index, handle in weights.items())


def _identity(region: Region) -> Hashable:
    """A key that is equal for regions of one planner that have the same graph and the same ports."""
    return tuple(map(tuple, (region.ops, region.results, region.inputs, region.conditions, region.extras)))


def _notice_shape(signature: Signature, plan: Plan) -> None:
    if not plan.regions:
        return
    where = f"{signature.name} ({source_line(plan.regions[0].dots[0])})"
    shapes = _shapes_seen[where]
    shapes.add(hash(signature.arguments))
    if len(shapes) > _SHAPES_WITHOUT_A_WARNING:
        del _shapes_seen[where]
        warn_once(
            f"{where} keeps compiling for new shapes, and the NPU's compiler is slow. "
            "Try to pad its inputs to a few fixed sizes, as docs/usage.md shows."
        )


def plugin_shape(value: Op | Port) -> _plugin.Shape:
    return _plugin.Shape("bool", [0]) if value.dtype is None else _plugin.Shape(value.dtype.name, value.shape)
