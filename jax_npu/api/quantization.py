"""Int8 weights and activations, calibrated on the user's own data."""

from collections.abc import Callable, Iterable
from importlib.util import find_spec
from itertools import compress
from typing import Any

import jax
import numpy as np

from jax_npu.api.freezing import freeze_with
from jax_npu.jax_bridge import PLATFORM
from jax_npu.runtime.quantise.calibration import Calibration


def over_arrays(fn: Callable[..., Any], params: Any) -> tuple[Any, list[Any]]:
    """Jits `fn(params, *inputs)` to take a list of the arrays in `params`, and returns that list too."""
    leaves, tree = jax.tree.flatten(params)
    is_array = [isinstance(leaf, jax.Array | np.ndarray) for leaf in leaves]

    def function(listed_weights: list[Any], *inputs: Any) -> Any:
        given = iter(listed_weights)
        merged = (next(given) if array else x for x, array in zip(leaves, is_array, strict=True))
        return fn(jax.tree.unflatten(tree, merged), *inputs)

    function.__name__ = getattr(fn, "__name__", "function")
    return jax.jit(function, keep_unused=True), list(compress(leaves, is_array))  # Unused inputs stay arguments.


class Quantized:
    """What `quantize` returns: call it with a batch."""

    def __init__(self, fn: Callable[..., Any], params: Any, calibration: Calibration, structure: Any) -> None:
        self._original, self.__name__ = fn, getattr(fn, "__name__", "quantized")
        self._jitted, self._weights = over_arrays(fn, freeze_with(params, calibration.tag))
        self._calibration = calibration  # `Calibration.by_tag` holds only a weak reference.
        self._structure = structure

    def __call__(self, *batch: Any) -> Any:
        leaves, structure = jax.tree.flatten(batch)
        if structure != self._structure:
            raise ValueError(f"it was calibrated on batches like {self._structure}, and is called with {structure}")
        device = jax.devices(PLATFORM)[0]
        placed = (x if isinstance(x, jax.core.Tracer) else jax.device_put(x, device) for x in leaves)
        return self._jitted(self._weights, *jax.tree.unflatten(structure, placed))


def quantize(fn: Callable[..., Any], params: Any, batches: Iterable[Any]) -> Quantized:
    """Calibrates on `fn(params, *batch)` for each batch, and returns a function of `*batch` that runs in int8.

    A batch is a tuple of arguments, or a single one. A few dozen examples are enough.
    """
    if find_spec("nncf") is None:
        raise ImportError(
            'quantisation needs Intel\'s NNCF: pip install "nncf>=3.4" (in a clone of jax-npu: ".[quantize]")'
        )
    if isinstance(batches, (np.ndarray, jax.Array)):
        raise TypeError("`batches` is one array, and must be a list of batches, such as [(images,)]")
    batches = [tuple(batch) if isinstance(batch, (tuple, list)) else (batch,) for batch in batches]
    if not batches:
        raise ValueError("the calibration data is empty: `batches` needs at least one batch")
    calibration = Calibration([_leaves(fn, params, batch, batches[0], number) for number, batch in enumerate(batches)])
    structure = jax.tree.structure(batches[0])
    quantized = Quantized(fn, params, calibration, structure)
    quantized(*jax.tree.unflatten(structure, calibration.batches[0]))  # The first call calibrates.
    return quantized


def _leaves(fn: Callable[..., Any], params: Any, batch: Any, first: Any, number: int) -> list[np.ndarray]:
    leaves = [np.array(leaf, jax.numpy.result_type(leaf)) for leaf in jax.tree.leaves(batch)]
    shapes, expected = [leaf.shape for leaf in leaves], [np.shape(leaf) for leaf in jax.tree.leaves(first)]
    if not leaves or not all(leaf.size for leaf in leaves):
        raise ValueError(f"calibration batch {number} is empty: its shapes are {shapes}")
    if [shape[1:] for shape in shapes] != [shape[1:] for shape in expected]:
        raise ValueError(
            f"calibration batch {number} has shapes {shapes}, and batch 0 {expected}; only axis 0 may differ"
        )
    if not all(np.isfinite(leaf).all() for leaf in leaves):
        raise ValueError(f"calibration batch {number} has NaN or infinity")
    if number == 0:
        try:
            jax.eval_shape(*over_arrays(fn, params), *batch)
        except (TypeError, ValueError) as error:
            raise ValueError(f"the function does not take calibration data of shapes {shapes}: {error}") from error
    return leaves
