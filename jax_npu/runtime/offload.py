"""Plans a program's regions and compiles them for the device."""

import weakref
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from jax_npu import _plugin, config
from jax_npu.compiler import cost
from jax_npu.compiler.diagnosis import Finding
from jax_npu.compiler.fold import fixed_ops
from jax_npu.compiler.graph import Unsupported
from jax_npu.compiler.locations import source_line
from jax_npu.compiler.plan import Plan, Planner
from jax_npu.compiler.program import Op, Program
from jax_npu.compiler.region import Region
from jax_npu.compiler.signature import Port, Signature
from jax_npu.log import warn_once
from jax_npu.runtime.binding import Binder
from jax_npu.runtime.evaluation import evaluate
from jax_npu.runtime.forms import Form, forms_of
from jax_npu.runtime.referee import Referee
from jax_npu.runtime.weights import value_of

if TYPE_CHECKING:
    from jax_npu.runtime.device import Device

Compiled = tuple[Form, _plugin.CompiledModel]

_SHAPES_WITHOUT_A_WARNING = 8
_shapes_seen: defaultdict[str, set[int]] = defaultdict(set)


class Offload:
    """A program that may have regions, and what its calls have taught us about it."""

    _latest: ClassVar[weakref.WeakValueDictionary[int, "Offload"]] = weakref.WeakValueDictionary()

    def __init__(self, program: Program, signature: Signature) -> None:
        self.program, self.signature = program, signature
        self.excluded: dict[Op, str] = {}
        self.fallbacks: dict[Op, tuple[str, int]] = {}  # The latest reason, and the calls, for each op that was blamed.
        seeds = {op: cost.flops(op) for op in program.main.all_ops() if op.name in cost.SEEDS}

        def leaves_work(bound: Collection[int]) -> bool:
            fixed = fixed_ops(program, bound)
            return sum(flops for op, flops in seeds.items() if op not in fixed) > 0.1 * sum(seeds.values())

        self.binder = Binder(signature, leaves_work)

    def remembered(self) -> "Offload":
        self._latest[self._fingerprint()] = self
        return self

    def as_last_run(self) -> "Offload":
        """The same program, if it has been compiled in this process, so that a report shows what has been learnt."""
        return self._latest.get(self._fingerprint(), self)

    def _fingerprint(self) -> int:
        ops = [(op.name, op.shape, op.dtype) for op in self.program.main.all_ops() if op.name != "constant"]
        lines = [source_line(op) for op in self.program.main.all_ops() if op.name in cost.SEEDS][:8]
        return hash((self.signature.name, self.signature.arguments, *lines, *ops))

    def planner(self, weights: Mapping[int, np.ndarray]) -> Planner:
        return Planner(self.program, weights, self.signature.state, evaluate, config.MIN_REGION_FLOPS.get())

    def compile(self, weights: Mapping[int, _plugin.Array]) -> tuple[Plan, dict[Region, _plugin.Region]]:
        from jax_npu.runtime.device import current_device  # Loads OpenVINO.

        device = current_device()
        values = {index: value_of(handle, self.signature.arguments[index]) for index, handle in weights.items()}
        planner, marks = self.planner(values), {index: handle.mark for index, handle in weights.items()}
        done: dict[Hashable, Compiled | None] = {}  # After a refusal, the next plan has mostly the same regions.
        while True:
            plan = planner.plan(self.excluded, device.limit)
            if config.STRICT.get() and (left := plan.seeds_on_host):
                raise RuntimeError(
                    f"JAX_NPU_STRICT is set, and {left[0].name} at {source_line(left[0])} would run on the host: "
                    f"{plan.reasons[left[0]]}"
                )
            for region in plan.regions:
                if _identity(region) not in done:
                    forms = forms_of(region, plan, self.signature, values, marks)
                    done[_identity(region)] = self._compiled(device, forms)
            compiled = {region: found for region in plan.regions if (found := done[_identity(region)])}
            if len(compiled) == len(plan.regions):
                _notice_shape(self.signature, plan)
                return plan, {r: self._runnable(device, r, *found, weights) for r, found in compiled.items()}

    def _compiled(self, device: "Device", forms: Iterable[Form]) -> Compiled | None:
        """A region in the first of its forms that the device takes."""
        for form in forms:
            try:
                return form, device.compile(form, self.signature.name)
            except Unsupported as reason:
                seeds = form.region.seeds
                where = f"{seeds[0].name} at {source_line(seeds[0])}"
                if form.is_plain:
                    warn_once(f"{where} runs on the host: {reason}")
                    self.excluded.update(dict.fromkeys(seeds, str(reason)))
                else:
                    warn_once(f"{where} cannot have {form.name}, and falls back to a wider form: {reason}")
        return None

    def _runnable(
        self,
        device: "Device",
        region: Region,
        form: Form,
        model: _plugin.CompiledModel,
        weights: Mapping[int, _plugin.Array],
    ) -> _plugin.Region:
        inputs, conditions, results = (
            [*map(plugin_shape, ops)] for ops in (region.inputs, region.conditions, region.results)
        )
        referee = Referee(self.program, form, weights, self._tell, self._exclude)
        verify = {"auto": device.is_half or not form.is_plain, "on": True, "off": False}[config.VERIFY.get()]
        runnable = _plugin.create_region(
            model, inputs, conditions, results, region.flops, device.limit, verify, referee
        )
        runnable.name = f"{self.signature.name}/{region.name}"
        return runnable

    def _tell(self, finding: Finding) -> None:
        strict = config.STRICT.get()
        if strict or not self.fallbacks:  # Later calls are only counted, and need not look for the source line.
            cause = f"{finding.where.name} at {source_line(finding.where)}: {finding.reason}"
            if strict:
                raise RuntimeError(f"JAX_NPU_STRICT is set, and the host had to answer for {cause}")
            warn_once(f"the host answered a call of {self.signature.name} in the NPU's place. {cause}")
        calls = self.fallbacks[finding.where][1] if finding.where in self.fallbacks else 0
        self.fallbacks[finding.where] = finding.reason, calls + 1

    def _exclude(self, finding: Finding) -> None:
        self.excluded.update(dict.fromkeys(finding.ops, f"it kept failing on the device: {finding.reason}"))


def _identity(region: Region) -> Hashable:
    """Equal for regions of one planner that have the same graph and the same ports."""
    return tuple(map(tuple, (region.ops, region.results, region.inputs, region.conditions, region.extras)))


def _notice_shape(signature: Signature, plan: Plan) -> None:
    if not plan.regions:
        return
    where = f"{signature.name} ({source_line(plan.regions[0].seeds[0])})"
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
