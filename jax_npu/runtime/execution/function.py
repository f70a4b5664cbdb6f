"""What PJRT's Compile returns. Compile sees no buffer, so it only prepares the program; calls get its variants."""

import hashlib
import threading
import time
from collections.abc import Sequence
from functools import cached_property, partial

from jax.extend.mlir import ir

from jax_npu import _plugin
from jax_npu.compiler.hlo.counting import CountingWriter
from jax_npu.compiler.hlo.groups import DOTS
from jax_npu.compiler.hlo.read import read_program
from jax_npu.compiler.hlo.signature import CALL_TOKEN, FLOPS_CALL, REGION_CALL, Port, read_signature
from jax_npu.compiler.plan.cost import why_no_region
from jax_npu.compiler.request import Source
from jax_npu.compiler.rewrites.forwarding import drop_forwarded
from jax_npu.compiler.rewrites.pipeline import prepare
from jax_npu.config import Options
from jax_npu.jax_bridge import host, lowerings
from jax_npu.log import warn_once
from jax_npu.profiler import counters, variants
from jax_npu.runtime import background
from jax_npu.runtime.arrays.handles import Values
from jax_npu.runtime.bundle import Bundle
from jax_npu.runtime.execution import many_shapes, store
from jax_npu.runtime.execution.offload import Offload
from jax_npu.runtime.execution.pending import PendingVariant
from jax_npu.runtime.execution.recipe import Recipe, Unplanned
from jax_npu.runtime.storage import cache
from jax_npu.target import Target

_SECONDS_FOR_A_FIRST_ANSWER = 2
_MOST_BYTES_OF_OPS = 2e6  # A larger module is taken to have arrays written into it, as JAX 0.10 does for closures.
_NOTHING_VARIES = "its dots depend on nothing but weights and constants, or are too small to leave the host"

host.register_call_target(REGION_CALL, _plugin.region_call_handler())
host.register_call_target(FLOPS_CALL, _plugin.host_flops_handler())


class Function:
    """A jitted function at one shape. plugin/python/functions.cc reads its attributes and calls its public methods."""

    def __init__(self, code: bytes, options: bytes) -> None:
        if (devices := host.device_count(options)) != 1:
            raise RuntimeError(f"jax-npu has one device, and this program is for {devices}")
        module, self.options = host.read_module(code), options
        declared = read_signature(module)
        self.name, self.fingerprint = declared.name, hashlib.sha256(code + options).hexdigest()
        self.results = [_plugin_shape(port) for port in declared.results]
        self.result_memories = [port.memory for port in declared.results]
        self.donated = [port.donated for port in declared.arguments]

        self.forwarded = drop_forwarded(module)
        is_changed = max(self.forwarded, default=-1) >= 0
        self.signature = read_signature(module, self.forwarded) if is_changed else declared
        self.written = [port.donated for port in self.signature.arguments]
        self.callbacks = lowerings.callbacks_of(module)

        self.lock = threading.RLock()
        self.has_failed = False  # If a compile in the background raised, the next runs in a call, which can raise too.
        self.arguments: many_shapes.Arguments | None = None  # Those of its first call.
        self.offload: Offload | None = None
        self.unplanned: Unplanned | None = None  # Set if it has dots, and no plan would have a region.
        if any(name.encode() in code for name in DOTS):
            program, chosen = prepare(module), Options()
            reason = why_no_region(program, Target(chosen.platform), chosen.min_region_flops)
            if chosen.strict or not reason:
                self.offload = Offload(Source(program, self.signature)).remembered()
            else:
                self.unplanned = Unplanned(code, chosen, reason)
        if not self.offload:  # It is compiled now, so that errors come from `compile`, as on other backends.
            self.on_the_host = self._compile_whole(module, has_dots=bool(self.unplanned))
        # A module's context holds a megabyte, and eager code makes thousands of programs, so they keep only their code.
        self.holds_weights = len(code) > _MOST_BYTES_OF_OPS
        self.code = code if is_changed or not self.offload else None

    @cached_property
    def on_the_host(self) -> tuple[host.HostExecutable, int]:
        assert self.offload
        return self._compile_whole(self.offload.source.program.module, has_dots=True)

    def _compile_whole(self, module: ir.Module, has_dots: bool) -> tuple[host.HostExecutable, int]:
        """The whole program on the host, and the FLOPs of a call. They are 0 if the program has to count them."""
        arguments, flops = self.signature.arguments, 0
        if has_dots:
            writer = CountingWriter(read_program(module))
            if writer.open:
                return self._compile_for_host(writer.module(range(len(arguments))), [*arguments, CALL_TOKEN]), 0
            flops = writer.known[writer.program.main]
        return self._compile_for_host(module, arguments), flops

    @cached_property
    def unchanged(self) -> host.HostExecutable:
        """The whole program on the host, with nothing added to count its FLOPs."""
        if (executable := self.on_the_host[0]).argument_count == len(self.signature.arguments):
            return executable
        if self.offload:
            return self._compile_for_host(self.offload.source.program.module, self.signature.arguments)
        drop_forwarded(module := host.read_module(self.code or b""))
        return self._compile_for_host(module, self.signature.arguments)

    def specialize(self, slot: _plugin.Slot) -> None:
        """Fills the slot with a variant for a call that has none."""
        with self.lock:
            if slot.reuse():  # Another thread has just made one.
                return
            if not self.offload:
                reason = self.unplanned.reason if self.unplanned else variants.NO_DOT
                return self._fill_with_the_host(slot, _plugin.Terms([]), reason, self.unplanned)
            self.arguments = self.arguments or many_shapes.current_arguments()
            handles, options, binder = dict(enumerate(slot.arguments)), Options(), self.offload.binder
            values = Values(handles, self.signature)
            binding = binder.choose(values, handles, options)
            self.offload.history.exclusions_for(binding, handles)[0].start_a_variant()
            pending = PendingVariant(self.offload, binding, options, values, handles)
            for served, bundle in pending.cached(values, handles):
                if self._load(slot, served, bundle):
                    return binder.remember(served.binding, handles)
            binder.remember(pending.binding, handles)
            if options.background and not self.has_failed:
                recipe = Unplanned(pending.source.program.module, options, variants.COMPILING)
                self._fill_with_the_host(slot, _plugin.Terms(pending.bound, is_stopgap=True), recipe.reason, recipe)
                background.submit(partial(self._build_in_the_background, slot, pending))
            else:
                self._build(slot, pending)
                self.has_failed = False
                _plugin.trim_heap()  # Folding and compiling leave freed copies of the weights behind.

    def _build(self, slot: _plugin.Slot, pending: PendingVariant) -> None:
        from jax_npu.runtime.building.builder import Builder  # Loads the planner.
        from jax_npu.runtime.execution import loader

        label = pending.uses_the_cache and pending.label()
        builder = Builder(pending.request, pending.constants, pending.device, pending.add_refusal)
        if built := builder.build(lambda *plan: slot.share(loader.terms_of(pending, *plan))):
            bundle, models = built
            # In the background, a constant may be donated to another function, which overwrites it as we plan.
            if label and bundle.is_final and (not pending.options.background or label == pending.label()):
                bundle = store.keep(pending.source, label, bundle)
            self._load(slot, pending, bundle, models)

    def _build_in_the_background(self, slot: _plugin.Slot, pending: PendingVariant, is_put_off: bool = False) -> None:
        # Planning holds the GIL, so it lets the call that started it get its answer first.
        deadline = time.monotonic() + _SECONDS_FOR_A_FIRST_ANSWER
        while not slot.calls and time.monotonic() < deadline:
            time.sleep(0.01)
        if not (slot.is_wanted or is_put_off):
            if pending.uses_the_cache:  # The function or its weights are gone, so only the next start gains by it.
                background.submit(partial(self._build_in_the_background, slot, pending, is_put_off=True))
            return
        try:
            with counters.in_the_background(self.name):
                self._build(slot, pending)
            _plugin.trim_heap()
        except Exception as failure:
            warn_once(f"{self.name} failed to compile in the background, so its next call tries again: {failure}")
            self.has_failed = True
            slot.clear()

    def _load(
        self,
        slot: _plugin.Slot,
        pending: PendingVariant,
        bundle: Bundle,
        new: Sequence[_plugin.CompiledModel] | None = None,
    ) -> bool:
        """Fills the slot with a bundle. Its models are `new`, or else come from the cache, which may have lost them."""
        from jax_npu.runtime.execution import loader  # Loads OpenVINO.

        if (models := loader.cached_models(pending, bundle) if new is None else new) is None:
            return False
        regions = loader.regions_of(pending, bundle, models, is_new=new is not None)
        terms = loader.terms_of(pending, bundle.ranges, bundle.digest)
        recipe = pending.recipe_of(bundle)
        if not regions:
            self._fill_with_the_host(slot, terms, bundle.why_on_host or _NOTHING_VARIES, recipe)
            return True
        record = self._record(0, pending.offload.history.reason, recipe)
        if bundle.host_module is None:
            slot.fill_with_region(terms, regions[0], bundle.operands, record)
        else:
            program = self._host_program(bundle, bundle.host_module)
            slot.fill_with_host_program(terms, regions, program, bundle.operands, record)
        many_shapes.notice(pending.source, self.arguments)
        return True

    def _host_program(self, bundle: Bundle, bytecode: bytes) -> host.HostExecutable:
        """XLA's code for it is cached beside the bundle, unless it calls back into this process."""
        key = bundle.key and not self.callbacks and cache.key_of(bundle.key, bytecode, host.machine(self.options))
        ports = [*(self.signature.arguments[index] for index in bundle.operands), CALL_TOKEN]
        code = cache.read(key, cache.HOST_CODE) if key else None
        executable = self._compile_for_host(host.parse_module(bytecode), ports, code)
        if key and executable.is_new and (code := executable.code()):
            cache.write(key, code, cache.HOST_CODE)
        return executable

    def _fill_with_the_host(self, slot: _plugin.Slot, terms: _plugin.Terms, reason: str, recipe: Recipe | None) -> None:
        executable, flops = self.on_the_host
        record = self._record(flops, variants.Reason(reason), recipe)
        slot.fill_with_host_program(terms, [], executable, range(len(self.donated)), record)

    def _record(self, host_flops: int, reason: variants.Reason, recipe: Recipe | None) -> variants.Record:
        tally = _plugin.Tally(host_flops)
        return variants.announce(variants.Record(self.name, tally, reason, recipe, self.holds_weights))

    def _compile_for_host(
        self, module: ir.Module, arguments: Sequence[Port], code: bytes | None = None
    ) -> host.HostExecutable:
        return host.HostExecutable(module, arguments, self.signature.results, self.options, self.callbacks, code)

    def optimized(self) -> tuple[bytes, str]:
        module = (
            self.offload.source.program.module if self.offload and not self.code else host.read_module(self.code or b"")
        )
        return str(module).encode(), "mlir"

    def costs(self) -> dict[str, float]:
        return self.unchanged.costs()

    def memory_use(self) -> dict[str, int]:
        return self.unchanged.memory_use()


def _plugin_shape(port: Port) -> _plugin.Shape:
    return _plugin.Shape("bool", [0]) if port.dtype is None else _plugin.Shape(port.dtype.name, port.shape)
