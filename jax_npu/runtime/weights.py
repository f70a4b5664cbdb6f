"""Lets the user say which arrays are weights."""

from typing import Any, TypeVar

import jax
import numpy as np

from jax_npu import _plugin
from jax_npu.compiler.signature import Port
from jax_npu.jax_bridge import PLATFORM

Tree = TypeVar("Tree")
FROZEN = 1


def freeze(tree: Tree) -> Tree:
    """Puts a pytree on the NPU, and marks its arrays as weights, to be compiled into the functions that take them.

    The results are ordinary `jax.Array`s, and copies: the originals are not marked. Other leaves pass unchanged.
    """
    device = jax.devices(PLATFORM)[0]

    def frozen(leaf: Any) -> Any:
        if isinstance(leaf, jax.core.Tracer):
            raise TypeError("jax_npu.freeze needs real arrays: call it outside jax.jit, and pass in what it returns")
        if not isinstance(leaf, (jax.Array, np.ndarray, np.generic)):
            return leaf
        array = jax.device_put(leaf, device, may_alias=False)
        if handle := handle_of(array):
            handle.mark = FROZEN
        return array

    return jax.tree.map(frozen, tree)


def handle_of(leaf: Any) -> _plugin.Array | None:
    """None unless it is an array on the NPU."""
    if not isinstance(leaf, jax.Array) or {device.platform for device in leaf.devices()} != {PLATFORM}:
        return None
    return _plugin.identify(leaf.unsafe_buffer_pointer)


def value_of(handle: _plugin.Array, port: Port) -> np.ndarray:
    return handle.bytes().view(port.dtype).reshape(port.shape)
