"""Loads a compiled model on the device."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from jax_npu import _plugin
from jax_npu.compiler.ir.graph import Unsupported
from jax_npu.compiler.ir.wiring import Wiring
from jax_npu.log import warn_once
from jax_npu.runtime.bundle import Blob
from jax_npu.runtime.device import messages
from jax_npu.runtime.device.opening import Device, unfused_cpu
from jax_npu.runtime.storage import cache
from jax_npu.runtime.storage.scratch import scratch_folder


@dataclass(frozen=True)
class StoredChain:
    pieces: list[Blob]
    wiring: Wiring
    constants: list[bytes]


def join(chain: StoredChain, models: list[_plugin.CompiledModel]) -> _plugin.CompiledModel:
    """One model that runs the pieces' models in turn. Raises Unsupported if its constants get no memory."""
    try:
        return _plugin.create_chain(models, chain.wiring, chain.constants)
    except RuntimeError as error:
        raise Unsupported(
            f"OpenVINO cannot load its region: {messages.reason_in(str(error))}", is_temporary=True
        ) from error


def load(device: Device, content: bytes, is_unfused: bool, folder: Path) -> _plugin.CompiledModel:
    """Takes a blob's content, and a folder from `scratch_on`. Raises Unsupported if the device does not take it."""
    try:
        if not device.is_npu:
            return (unfused_cpu() if is_unfused else device.handle).compile(content)
        # The blob is mapped from a file, so that its memory can be freed once the driver has copied it.
        descriptor, path = tempfile.mkstemp(".loaded", dir=folder)
        with open(descriptor, "wb") as file:
            file.write(content)
        return device.handle.load(path)
    except RuntimeError as error:
        if device.is_npu and (messages.DEVICE_LOST_CODE in str(error) or device.handle.is_closed):
            device.lose(str(error))
            raise Unsupported(messages.LOST_MESSAGE, is_temporary=True) from error
        reason = f"OpenVINO cannot load its region: {messages.reason_in(str(error))}"
        raise Unsupported(reason, is_temporary=messages.is_temporary(str(error))) from error


def from_cache(device: Device, blob: Blob, folder: Path) -> _plugin.CompiledModel | None:
    """None if the blob must be compiled again. Raises Unsupported if the device fails for now."""
    try:
        return load(device, content, blob.is_unfused, folder) if (content := cache.read(blob.key)) else None
    except Unsupported as failure:
        if failure.is_temporary:
            raise
        warn_once(f"a cached region does not load, so it is compiled again: {failure}")
        return None


def load_cached(device: Device, blob: Blob) -> _plugin.CompiledModel | None:
    """None if the blob is gone, or does not load now."""
    with suppress(Unsupported), scratch_on(device) as folder:
        if not blob.is_chain:
            return from_cache(device, blob, folder)
        if content := cache.read(blob.key):
            chain = msgspec.msgpack.decode(content, type=StoredChain)
            models = [model for piece in chain.pieces if (model := from_cache(device, piece, folder))]
            return join(chain, models) if len(models) == len(chain.pieces) else None
    return None


def run_once(device: Device, model: _plugin.CompiledModel, inputs: list[bytes]) -> list[bytes]:
    """Takes and gives the bytes of each port. Raises Unsupported if the device fails."""
    try:
        return model.run(inputs)
    except RuntimeError as error:
        if messages.spoils_the_context(str(error)):
            device.lose(str(error))
        raise Unsupported(messages.reason_in(str(error)), is_temporary=True) from error


@contextmanager
def scratch_on(device: Device) -> Iterator[Path]:
    """A temporary folder. Raises Unsupported if the device is lost, or the folder cannot be written."""
    if device.handle.is_closed:
        raise Unsupported(messages.LOST_MESSAGE, is_temporary=True)
    try:
        with scratch_folder() as folder:
            yield folder
    except OSError as error:
        reason = f"its region cannot be written to {tempfile.gettempdir()}: {error.strerror or error}"
        raise Unsupported(reason, is_temporary=True) from error
