"""What PJRT's Compile returns. It sees no buffer, so it only reads the program; calls bind weights and compile."""

import hashlib
import threading
from collections.abc import Sequence
from functools import cached_property, partial

from jax.extend.mlir import ir

from jax_npu import _plugin, config
from jax_npu.compiler.hlo.groups import DOTS
from jax_npu.compiler.hlo.signature import CALL_TOKEN, REGION_CALL, Port, read_signature
from jax_npu.compiler.plan.cost import why_no_region
from jax_npu.compiler.rewrites.forwarding import drop_forwarded
from jax_npu.compiler.rewrites.pipeline import prepare
from jax_npu.jax_bridge import host, lowerings
from jax_npu.profiler import profile
from jax_npu.runtime.execution.offload import Offload
from jax_npu.target import Target

host.register_call_target(REGION_CALL, _plugin.region_call_handler())


class Executable:
    """A program as PJRT sees it. plugin/python/programs.cc reads its attributes and calls its public methods."""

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
        self.offload: Offload | None = None
        if any(name.encode() in code for name in DOTS):
            program = prepare(module)
            reason = why_no_region(program, Target(config.PLATFORM.get()), config.MIN_REGION_FLOPS.get())
            if config.STRICT.get() or not reason:
                self.offload = Offload(program, self.signature).remembered()
            else:
                profile.reasons[self.name] = reason
        if not self.offload:  # It is compiled now, so that errors come from `compile`, as on other backends.
            self.unchanged = self._compile_for_host(module, self.signature.arguments)
        # A module's context holds a megabyte, and eager code makes thousands of programs, so they keep only their code.
        self.code = code if is_changed or not self.offload else None

    @cached_property
    def unchanged(self) -> host.HostExecutable:
        """The whole program on the host."""
        assert self.offload
        return self._compile_for_host(self.offload.program.module, self.signature.arguments)

    def specialize(self, call: _plugin.Invocation) -> None:
        """Makes the variant for a call."""
        everything = range(len(self.donated))
        with self.lock:
            if call.reuse_variant():  # Another thread has just made it.
                return
            if not self.offload:
                return call.add_host_variant(_plugin.Terms([], {}, 0, ""), [], self.unchanged, everything)
            from jax_npu.runtime.execution.builder import Builder  # Loads OpenVINO.

            builder = Builder(self.offload, dict(enumerate(call.arguments)))
            serials = dict(builder.serials)
            bound = [serials.get(index, 0) for index in everything]
            if not (built := builder.build(partial(call.share_variant, bound))):
                return _plugin.trim_heap()
            bundle, regions, lifetime, digest = built
            terms = _plugin.Terms(bound, bundle.ranges, lifetime, digest)
            if not regions:
                call.add_host_variant(terms, [], self.unchanged, everything)
            elif bundle.host_module is None:
                call.add_direct_variant(terms, regions[0], bundle.operands)
            else:
                ports = [*(self.signature.arguments[index] for index in bundle.operands), CALL_TOKEN]
                executable = self._compile_for_host(host.parse_module(bundle.host_module), ports)
                call.add_host_variant(terms, regions, executable, bundle.operands)
            _plugin.trim_heap()  # Folding and compiling leave freed copies of the weights behind.

    def _compile_for_host(self, module: ir.Module, arguments: Sequence[Port]) -> host.HostExecutable:
        return host.HostExecutable(module, arguments, self.signature.results, self.options, self.callbacks)

    def optimized(self) -> tuple[bytes, str]:
        module = self.offload.program.module if self.offload and not self.code else host.read_module(self.code or b"")
        return str(module).encode(), "mlir"

    def costs(self) -> dict[str, float]:
        return self.unchanged.costs()

    def memory_use(self) -> dict[str, int]:
        return self.unchanged.memory_use()


def _plugin_shape(port: Port) -> _plugin.Shape:
    return _plugin.Shape("bool", [0]) if port.dtype is None else _plugin.Shape(port.dtype.name, port.shape)
