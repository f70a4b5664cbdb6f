"""Lets the user say which arrays are weights."""

from typing import Any, TypeVar

import jax
import numpy as np

from jax_npu.jax_bridge import PLATFORM, constants
from jax_npu.runtime.arrays.handles import handle_of, tag_of
from jax_npu.runtime.arrays.paging import move_to_disk
from jax_npu.runtime.arrays.tags import FORMAT_TAGS, FROZEN, is_quantised

Tree = TypeVar("Tree")


def freeze(tree: Tree, compress: str | None = None) -> Tree:
    """Puts a pytree on the NPU, and tags its arrays as weights, to be compiled into the functions that take them.

    The results are ordinary `jax.Array`s, and copies: the originals are not tagged. Other leaves pass unchanged.
    With `compress` set to "int8", "int4" or "nf4", regions hold the weights of their layers in that type.
    """
    if compress is None:
        return freeze_with(tree, FROZEN)
    if not isinstance(compress, str) or (tag := FORMAT_TAGS.get(compress.strip().lower())) is None:
        raise ValueError(f"compress={compress!r} is not valid: use None or one of {', '.join(map(repr, FORMAT_TAGS))}")
    return freeze_with(tree, tag)


def freeze_with(tree: Tree, tag: int) -> Tree:
    device = jax.devices(PLATFORM)[0]
    if is_quantised(tag):
        constants.keep_tags(tag_of)

    def frozen(path: Any, leaf: Any) -> Any:
        if isinstance(leaf, jax.core.Tracer):
            raise TypeError("jax_npu.freeze needs real arrays: call it outside jax.jit, and pass in what it returns")
        if not isinstance(leaf, (jax.Array, np.ndarray, np.generic)):
            return leaf
        if is_quantised(tag) and jax.numpy.issubdtype(leaf.dtype, np.floating) and np.isnan(np.asarray(leaf)).any():
            raise ValueError(f"cannot quantise: the weights{jax.tree_util.keystr(path)} have NaN")
        array = jax.device_put(leaf, device, may_alias=False)
        if handle := handle_of(array):
            handle.tag = tag
            if is_quantised(tag):
                move_to_disk(handle)
        return array

    return jax.tree.map_with_path(frozen, tree)
