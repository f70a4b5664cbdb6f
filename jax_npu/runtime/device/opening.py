"""The device that regions run on: the NPU, or an emulator. It opens the NPU again after the driver has lost it."""

import functools
import threading
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib import metadata
from pathlib import Path

from jax_npu import _plugin, config
from jax_npu.compiler.emit.openvino_import import ov
from jax_npu.log import logger, warn_once
from jax_npu.runtime.device import hardware, worker
from jax_npu.runtime.device.messages import reason_in
from jax_npu.target import Target

CPU_PROPERTIES = {
    "PERFORMANCE_HINT": "LATENCY",
    "INFERENCE_PRECISION_HINT": "f32",  # Otherwise a processor that has bf16 would use it.
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",  # Otherwise it rounds activations beside int8 weights, unlike the NPU.
    "LP_TRANSFORMS_MODE": "NO",  # The CPU device's int8 kernels saturate on processors without VNNI.
}
# The CPU device's fused attention is wrong beside a transpose of equal axes, as with 8 heads and 8 tokens. The same
# switch turns off other fusions, which are worth 4%, so only models with such a transpose get it. So do the
# fp16 emulators and models with large resident weights, whose many ops take far longer to compile with fusions.
UNFUSED_CPU_PROPERTIES = CPU_PROPERTIES | {"SNIPPETS_MODE": "DISABLE"}
# Beyond this a product of two inputs may overflow, and OpenVINO loses the NaN that follows.
_EMULATOR_LIMIT = 1e18
_BLOB_FORMAT = 4  # Part of the cache's keys, so that a blob in an older format is never found.
_CPU_FACTS = ("FULL_DEVICE_NAME", "DEVICE_ARCHITECTURE", "OPTIMIZATION_CAPABILITIES")
_NPU_FACTS = (*_CPU_FACTS, "NPU_DRIVER_VERSION", "NPU_COMPILER_VERSION", "NPU_MAX_TILES")


@dataclass(frozen=True)
class Device:
    name: str
    handle: _plugin.Device
    facts: dict[str, str]  # The hardware, driver and properties that a compiled model depends on.
    options: config.Options = field(default_factory=config.Options)  # Those that its user read when it asked for it.

    @property
    def is_npu(self) -> bool:
        return self.name == "npu"

    @property
    def needs_compiler(self) -> bool:
        """Whether its models go through Intel's compiler."""
        return self.is_npu or bool(self.options.compiler)

    @property
    def emulates_half(self) -> bool:
        return self.name.startswith("emulator-fp16")

    @property
    def saturates(self) -> bool:
        """Whether an overflow gives the largest f16, as it does on the NPU's array, and not infinity."""
        return self.is_npu or self.name.endswith("saturating")

    @property
    def is_half(self) -> bool:
        return self.is_npu or self.emulates_half

    @property
    def target(self) -> Target:
        platform = self.facts.get("DEVICE_ARCHITECTURE") if self.is_npu else None
        target = Target(platform or self.options.platform)
        if self.is_npu:  # A blob for more tiles than the chip has does not load.
            target = replace(target, tiles=int(self.facts.get("NPU_MAX_TILES") or 1))
        return target if self.is_half else replace(target, input_limit=_EMULATOR_LIMIT)

    @property
    def compiler_properties(self) -> dict[str, str]:
        if not self.is_npu:
            return worker.offline_properties(self.target.platform, self.options)
        # The driver must keep no second copy of the blob, and the worker need not load it on the device.
        properties = {"NPU_BYPASS_UMD_CACHING": "YES", "NPU_DEFER_WEIGHTS_LOAD": "YES"}
        if self.options.compiler and (platform := self.facts.get("DEVICE_ARCHITECTURE")):
            properties["NPU_PLATFORM"] = platform  # That worker may see no device, as under Wine.
        return properties | self.options.properties

    @property
    def compatibility(self) -> str:
        """All that a blob depends on, apart from its model and that model's own properties."""
        versions, properties = (ov.get_version(), metadata.version("jax-npu")), sorted(self.compiler_properties.items())
        return repr((_BLOB_FORMAT, self.name, self.facts, properties, *versions, self.options.compiler))

    def lose(self, error: str | None) -> None:
        """Unloads every region, since OpenVINO makes a new context only once nothing holds the one that faulted.

        It warns of the error. With None, the caller has its own warning.
        """
        with _opened.lock:
            if self.handle.is_closed:
                return  # Another thread saw the same loss, and the NPU may be open again by now.
            for device in _opened.devices.values():
                if device.is_npu:
                    device.handle.close()
            if error is not None and _opened.work_at_last_loss != (work := _plugin.counters()["device_flops"]):
                _opened.work_at_last_loss = work
                logger.warning(
                    "jax-npu: the NPU's device was lost, so the host answers until it can be opened again: %s",
                    reason_in(error),
                )


@dataclass
class _Opened:
    devices: dict[tuple[object, ...], Device] = field(default_factory=dict)  # The key is the options that chose it.
    lock: threading.RLock = field(default_factory=threading.RLock)
    work_at_last_loss: int | None = None  # A loss with no work done since the last one is the same loss.


_opened = _Opened()


def current_device(options: config.Options | None = None) -> Device:
    """The device that the options choose. It reopens a lost NPU, and returns it with a closed handle if that fails."""
    options = options or config.Options()
    choice, properties = options.device, options.properties
    with _opened.lock:
        device = _opened.devices.get(key := (choice, *properties.items()))
        if device is None:
            device = _choose(choice, properties)
        elif device.handle.is_closed:
            with suppress(RuntimeError):
                device = _open_npu(properties) or device
        _opened.devices[key] = device
        return replace(device, options=options)


def _choose(choice: str, properties: dict[str, str]) -> Device:
    if choice in ("auto", "npu"):
        if npu := _open_npu(properties):
            return npu
        missing = hardware.what_is_missing() or "OpenVINO does not see the NPU (`jax-npu doctor` may say why)"
        if choice == "npu":
            raise RuntimeError(f"JAX_NPU_DEVICE=npu, but {missing}")
        warn_once(
            f"{missing}, so regions run on the emulator (OpenVINO's CPU device). JAX_NPU_DEVICE=emulator hides this."
        )
    cpu = _open_cpu(CPU_PROPERTIES)
    return Device("emulator" if choice == "auto" else choice, cpu, CPU_PROPERTIES | _facts(cpu, _CPU_FACTS))


def _open_npu(properties: dict[str, str]) -> Device | None:
    """Opens the NPU, or returns None. Only OpenVINO is asked: a container may hide the PCI device, or its id be new."""
    npu = _plugin.Device(_c_library(), "NPU")
    if not _facts(npu, ("AVAILABLE_DEVICES",)).get("AVAILABLE_DEVICES"):
        return None
    with suppress(RuntimeError):  # OpenVINO 2026.0 and 2026.1 lack this, and give each region one of 127 queues.
        npu.set("NPU_SHARED_COMMON_QUEUE", "YES")
    for name, value in properties.items():
        try:
            npu.set(name, value)
        except RuntimeError as error:
            known = (word for word in npu.get("SUPPORTED_PROPERTIES").split() if word.startswith("NPU_"))
            raise config.OptionError(
                f"JAX_NPU_PROPERTIES has {name}={value}, which the NPU does not take: {reason_in(str(error))}. "
                f"It lists {', '.join(known)}"
            ) from None
    return Device("npu", npu, _facts(npu, _NPU_FACTS))


def _open_cpu(properties: dict[str, str]) -> _plugin.Device:
    cpu = _plugin.Device(_c_library(), "CPU")
    for name, value in properties.items():
        cpu.set(name, value)
    return cpu


@functools.cache
def unfused_cpu() -> _plugin.Device:
    return _open_cpu(UNFUSED_CPU_PROPERTIES)


def _facts(handle: _plugin.Device, names: tuple[str, ...]) -> dict[str, str]:
    facts = {}
    for name in names:
        with suppress(RuntimeError):  # Not every driver reports them all.
            facts[name] = handle.get(name)
    return facts


def _c_library() -> str:
    folder = Path(ov.__file__).parent / "libs"
    for path in (*folder.glob("libopenvino_c.so*"), *folder.glob("openvino_c.dll")):
        return str(path)
    raise RuntimeError(f"OpenVINO's C library is not in {folder}: install the `openvino` wheel from PyPI")
