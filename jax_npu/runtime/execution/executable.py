"""What PJRT's Compile returns. It sees no buffer, so it only reads the program; calls bind weights and compile."""

import hashlib
import threading
from collections.abc import Mapping, Sequence
from functools import cached_property

from jax.extend.mlir import ir

from jax_npu import _plugin, config
from jax_npu.compiler.hlo.program import DOTS
from jax_npu.compiler.hlo.signature import read_signature
from jax_npu.compiler.plan.outline import REGION_CALL, host_module
from jax_npu.compiler.plan.planner import may_offload, prepare
from jax_npu.compiler.plan.region import Region
from jax_npu.jax_bridge import host, lowerings
from jax_npu.runtime.execution.offload import Offload, plugin_shape
from jax_npu.target import Target

host.register_call_target(REGION_CALL, _plugin.region_call_handler())


class Executable:
    """One compiled function. plugin/python/programs.cc reads its attributes and calls its public methods."""

    def __init__(self, code: bytes, options: bytes) -> None:
        if (devices := host.device_count(options)) != 1:
            raise RuntimeError(f"jax-npu has one device, and this program is for {devices}")
        module, self.options = host.read_module(code), options
        self.signature = read_signature(module)
        self.callbacks = lowerings.callbacks_of(module)
        self.name, self.fingerprint = self.signature.name, hashlib.sha256(code + options).hexdigest()
        self.results = [plugin_shape(port) for port in self.signature.results]
        self.result_memories = [port.memory for port in self.signature.results]
        self.donated = [port.donated for port in self.signature.arguments]

        self.lock = threading.RLock()
        self.offload: Offload | None = None
        if any(name.encode() in code for name in DOTS):
            offload = Offload(prepare(module), self.signature)
            if config.STRICT.get() or may_offload(
                offload.program, Target(config.PLATFORM.get()), config.MIN_REGION_FLOPS.get()
            ):
                self.offload = offload.remembered()
        if not self.offload:  # Compile now, so that errors come from `compile`, as on other backends.
            self.unchanged = self._compile_for_host(module, range(len(self.donated)))
            self.code = code

    @property
    def module(self) -> ir.Module:
        """The module, read anew unless a plan holds it. Its context takes 1 MB, and eager code makes thousands."""
        return self.offload.program.module if self.offload else host.read_module(self.code)

    @cached_property
    def unchanged(self) -> host.HostExecutable:
        """The whole program on the host."""
        return self._compile_for_host(self.module, range(len(self.donated)))

    def specialize(self, call: _plugin.Invocation) -> None:
        """Finds or makes the variant for a call."""
        with self.lock:
            if not self.offload:
                call.set_observing(False)
                call.add_host_variant([], [], self.unchanged, range(len(self.donated)), 0)
                return
            arguments, binder = call.arguments, self.offload.binder
            binder.observe(arguments)
            call.set_observing(binder.observing)
            if not call.reuse_variant(list(binder.weights(i for i, argument in enumerate(arguments) if argument.tag))):
                self._add_variant(call, self.offload, {i: arguments[i] for i in binder.weights_to_compile(arguments)})
                _plugin.trim_heap()  # Folding and compiling leave freed copies of the weights behind.

    def _add_variant(self, call: _plugin.Invocation, offload: Offload, weights: Mapping[int, _plugin.Array]) -> None:
        compiled = offload.compile(weights)
        plan, regions, lifetime = compiled.plan, compiled.regions, compiled.lifetime
        bound = [weights[i].serial if i in weights else 0 for i in range(len(self.donated))]
        ids = {region: runnable.id for region, runnable in regions.items()}
        steps = plan.schedules[plan.program.main]
        if not regions:
            call.add_host_variant(bound, [], self.unchanged, range(len(bound)), lifetime)
        elif len(steps) == 1 and isinstance(only := steps[0], Region) and only.results == plan.program.main.results:
            call.add_direct_variant(bound, ids[only], [op.index for op in only.operands], lifetime)
        else:
            kept = [op.index for op in plan.program.main.arguments if op in plan.arguments or self.donated[op.index]]
            module = host_module(plan.program, plan.schedules, ids, kept)
            call.add_host_variant(bound, list(ids.values()), self._compile_for_host(module, kept), kept, lifetime)

    def _compile_for_host(self, module: ir.Module, kept: Sequence[int]) -> host.HostExecutable:
        arguments = [self.signature.arguments[index] for index in kept]
        return host.HostExecutable(module, arguments, self.signature.results, self.options, self.callbacks)

    def optimized(self) -> tuple[bytes, str]:
        return str(self.module).encode(), "mlir"

    def costs(self) -> dict[str, float]:
        return self.unchanged.costs()

    def memory_use(self) -> dict[str, int]:
        return self.unchanged.memory_use()
