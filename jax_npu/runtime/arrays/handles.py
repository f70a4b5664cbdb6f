"""Finds the plugin's own handle on a JAX array, and reads through it."""

from typing import Any

import jax
import numpy as np

from jax_npu import _plugin
from jax_npu.compiler.hlo.signature import Port
from jax_npu.jax_bridge import PLATFORM


def tag_of(leaf: Any) -> int:
    return handle.tag if (handle := handle_of(leaf)) else 0


def handle_of(leaf: Any) -> _plugin.Array | None:
    """The plugin's handle on the leaf, or None unless the leaf is an array on the NPU."""
    if not isinstance(leaf, jax.Array) or {device.platform for device in leaf.devices()} != {PLATFORM}:
        return None
    return _plugin.identify(leaf.unsafe_buffer_pointer)


def value_of(handle: _plugin.Array, port: Port) -> np.ndarray:
    return handle.bytes().view(port.dtype).reshape(port.shape)
