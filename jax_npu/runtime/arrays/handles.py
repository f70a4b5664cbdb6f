"""Finds the plugin's own handle on a JAX array, and reads through it."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jax_npu import _plugin
from jax_npu.compiler.hlo.signature import Port, Signature
from jax_npu.compiler.ir.types import F32, HALF_MAX
from jax_npu.compiler.request import Measure
from jax_npu.jax_bridge import PLATFORM

_SAMPLES = 1 << 12  # plugin/array.cc measures the same sample of the weights of later calls.

Handles = Mapping[int, _plugin.Array]  # By the number of the argument.
Serials = frozenset[tuple[int, int]]  # The numbers of some arguments, each with the serial number of its array.


def tag_of(leaf: Any) -> int:
    return handle.tag if (handle := handle_of(leaf)) else 0


def handle_of(leaf: Any) -> _plugin.Array | None:
    """The plugin's handle on the leaf, or None unless the leaf is an array on the NPU."""
    if not isinstance(leaf, jax.Array) or {device.platform for device in leaf.devices()} != {PLATFORM}:
        return None
    return _plugin.identify(leaf.unsafe_buffer_pointer)


def serials_of(indices: Iterable[int], handles: Handles) -> Serials:
    """An array that is not on the NPU gets 0."""
    return frozenset((index, handles[index].serial if index in handles else 0) for index in indices)


def measure_of(value: np.ndarray) -> Measure:
    """The mean and the largest magnitude of a sample of the values."""
    sample = np.abs(value.reshape(-1)[:: value.size // _SAMPLES | 1].astype(F32))
    typical, largest = (float(x) for x in (sample.mean(dtype=np.float64), sample.max()))
    return (typical, largest) if largest < HALF_MAX else (HALF_MAX, HALF_MAX)


def value_of(handle: _plugin.Array, port: Port) -> np.ndarray:
    return handle.bytes().view(port.dtype).reshape(port.shape)


class Values(Mapping[int, np.ndarray]):
    """Views of a call's arguments, by number. Each is made when it is asked for."""

    def __init__(self, handles: Handles, signature: Signature) -> None:
        self.handles, self.ports = handles, signature.arguments

    def __getitem__(self, index: int) -> np.ndarray:
        return value_of(self.handles[index], self.ports[index])

    def __iter__(self) -> Iterator[int]:
        return iter(self.handles)

    def __len__(self) -> int:
        return len(self.handles)
