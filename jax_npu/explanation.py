"""Plans a function without running it, to show where its ops would go."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jax_npu.compiler.plan import prepare
from jax_npu.compiler.signature import Port, read_signature
from jax_npu.jax_bridge import tracing
from jax_npu.report import Report
from jax_npu.runtime.offload import Offload
from jax_npu.runtime.weights import handle_of, value_of


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Reports what a call of `fn` would run on the NPU, what it would leave on the host, and why.

    `fn` may be jitted or not, and any array may be a `jax.ShapeDtypeStruct`. Nothing is compiled for the device.
    """
    if not callable(fn):
        raise TypeError(f"explain takes a function and then its arguments, not a {type(fn).__name__}")
    module, leaves = tracing.lower(fn, args, kwargs)
    signature = read_signature(module)
    offload = Offload(prepare(module), signature).as_last_run()

    arrays = [index for index, port in enumerate(signature.arguments) if port.dtype]
    by_index = dict(zip(arrays, leaves, strict=True))
    marked = [index for index, leaf in by_index.items() if (handle := handle_of(leaf)) and handle.mark]
    weights = {index: _value(by_index[index], signature.arguments[index]) for index in offload.binder.weights(marked)}
    is_placed = any(map(handle_of, leaves)) or handle_of(jax.numpy.zeros(())) is not None
    is_abstract = any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in leaves)
    plan = offload.planner(weights).plan(offload.excluded)
    return Report(signature.name, plan, offload.fallbacks, on_cpu=not (is_placed or is_abstract))


def _value(leaf: Any, port: Port) -> np.ndarray:
    if handle := handle_of(leaf):
        return value_of(handle, port)
    if not isinstance(leaf, jax.ShapeDtypeStruct):
        return np.asarray(leaf, port.dtype)
    # Stand-ins that no rewrite takes for special: positive, unequal, and well within range.
    return np.random.default_rng().uniform(0.5, 0.9, port.shape).astype(port.dtype)
