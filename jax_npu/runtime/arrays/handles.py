"""Finds the plugin's own handle on a JAX array, and reads through it."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jax_npu import _plugin
from jax_npu.compiler.hlo.signature import Port, Signature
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


class Values(Mapping[int, np.ndarray]):
    """Views of a call's arguments, by number. Each is made when it is asked for."""

    def __init__(self, handles: Mapping[int, _plugin.Array], signature: Signature) -> None:
        self.handles, self.ports = handles, signature.arguments

    def __getitem__(self, index: int) -> np.ndarray:
        return value_of(self.handles[index], self.ports[index])

    def __iter__(self) -> Iterator[int]:
        return iter(self.handles)

    def __len__(self) -> int:
        return len(self.handles)
