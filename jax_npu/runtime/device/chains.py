"""Compiles the pieces of a region, and loads them as one model."""

from dataclasses import replace

import msgspec
import numpy as np

from jax_npu import _plugin
from jax_npu.compiler.emit.openvino_model import build_model
from jax_npu.compiler.ir.copies import copies_of
from jax_npu.compiler.ir.types import HALF_MAX
from jax_npu.compiler.plan.pieces.chain import Chain
from jax_npu.runtime.bundle import Blob
from jax_npu.runtime.device import compiling, loading, refusals
from jax_npu.runtime.device.opening import Device
from jax_npu.runtime.storage import cache


def compile_chain(device: Device, chain: Chain, function: str) -> tuple[_plugin.CompiledModel, Blob]:
    """Raises Unsupported if a piece cannot run on the device."""
    models, blobs = [], []
    for number, (piece, compressions) in enumerate(chain.pieces):
        copies = [copy for node in piece.residents for copy in copies_of(node, compressions.get(node))]
        named = replace(piece, name=f"{piece.name}_piece_{number}")
        model, blob = compiling.compile_model(device, build_model(piece, compressions), named, copies, function)
        models.append(model)
        blobs.append(blob)
    constants = (
        x.clip(-HALF_MAX, HALF_MAX).astype(np.float16) if device.is_half else x.astype(np.float32)
        for x in chain.constants
    )
    stored = loading.StoredChain(blobs, chain.wiring, [x.tobytes() for x in constants])
    content = msgspec.msgpack.encode(stored)
    key = cache.key_of(content) if cache.capacity() else ""
    if key and (reason := refusals.recall(key, device.options)):
        raise compiling.Refused(reason, key)
    loaded = loading.join(stored, models)
    if key:
        cache.write(key, content)
    return loaded, Blob(key, False, is_chain=True)
