"""Lowers a function for the NPU without running it."""

import gc
from collections.abc import Callable
from types import FrameType, FunctionType, ModuleType
from typing import Any

import jax
import numpy as np
from jax._src.interpreters import mlir
from jax.extend.mlir import ir

from jax_npu.jax_bridge import PLATFORM, constants, host, private_names

_ARRAYS = (jax.Array, jax.Ref, np.ndarray, np.generic, jax.ShapeDtypeStruct, float)
_ADVICE = "Return its arrays in a pytree, or call it under jax_npu.profile() and ask that for the report."
_JITTED = type(jax.jit(abs))  # Its caches are no results.
_DEEPEST_SEARCH = 8  # In references, from an object that is no pytree to an array in it.


def lower(function: Callable[..., Any], args: Any, kwargs: Any) -> tuple[ir.Module, list[Any]]:
    """The module, and the leaf that goes to each of its arguments."""
    function, args, kwargs = _jitted(function, args, kwargs)
    npu = jax.devices(PLATFORM)[0]
    arrays = [x for x in map(_contents, jax.tree.leaves((args, kwargs))) if isinstance(x, jax.Array)]
    if any(not isinstance(x, jax.core.Tracer) and x.committed and x.devices() == {npu} for x in arrays):
        traced = function.trace(*args, **kwargs)  # As a call would, so that JAX's caches serve both.
        lowered = traced.lower()
    else:
        with jax.default_device(npu):
            traced = function.trace(*args, **kwargs)
            lowered = traced.lower(lowering_platforms=(PLATFORM,))
    if not (traced.jaxpr.out_avals or traced.jaxpr.effects):
        raise TypeError(f"{traced.fun_name} returns no array, so JAX would compute nothing of it. {_ADVICE}")
    with private_names():
        computation = lowered._lowering
        facts, module = computation.compile_args, computation.stablehlo()
        given = [*computation.const_args, *traced._consts, *_dynamic_leaves(function, args, kwargs)]
        closed_over_refs = facts["mut"].in_mut if facts["mut"] else ()
        leaves = [*(given[index] for index in sorted(facts["kept_var_idx"])), *closed_over_refs]
        if facts["shape_poly_state"] and facts["shape_poly_state"].uses_dim_vars:  # It calls a polymorphic export.
            module = mlir.refine_polymorphic_shapes(module)
        return host.as_received(module), [*map(_contents, leaves)]


def _contents(leaf: Any) -> Any:
    """The array that a ref holds now, or else the leaf itself."""
    with private_names():
        return leaf._refs._buf if type(leaf) is jax.Ref else leaf


def closes_over_npu(function: Callable[..., Any], args: Any, kwargs: Any) -> bool:
    """Whether the function closes over an array on the NPU. On JAX 0.10, `lower` does not list such arrays."""
    function, args, kwargs = _jitted(function, args, kwargs)
    return constants.npu_of_constants(function.trace(*args, **kwargs).jaxpr) is not None


def _dynamic_leaves(function: Any, args: Any, kwargs: Any) -> list[Any]:
    info = function._jit_info
    static = {index % len(args) for index in info.static_argnums if -len(args) <= index < len(args)}
    dynamic = [x for i, x in enumerate(args) if i not in static]
    return jax.tree.leaves((dynamic, {k: x for k, x in kwargs.items() if k not in info.static_argnames}))


def _jitted(function: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
    """Jits a function. Leaves that are not arrays, such as flags and Equinox's activations, become static."""
    if hasattr(function, "_jit_info"):  # It is jax.jit's own result, and not a library's wrapper of one.
        return function, args, kwargs
    leaves, tree = jax.tree.flatten((args, kwargs))
    is_array = [isinstance(x, _ARRAYS) for x in leaves]
    is_wrapped = hasattr(function, "lower")  # A library has jitted it.
    if all(is_array) and not is_wrapped:
        return jax.jit(function), args, kwargs

    name = getattr(function, "__name__", type(function).__name__)

    def with_static_leaves(*args: Any) -> Any:
        given = iter(jax.tree.leaves(args))
        args, kwargs = jax.tree.unflatten(
            tree, (next(given) if array else x for x, array in zip(leaves, is_array, strict=True))
        )
        before = [jax.tree.leaves(argument) for argument in args]
        results = [function(*args, **kwargs)]
        # `nnx.jit` updates its arguments in place, and Equinox's results may have leaves that are not arrays.
        results += [new for new, old in zip(args, before, strict=True) if is_wrapped and _has_changed(new, old)]
        for leaf in jax.tree.leaves((results, args, kwargs)):
            if not isinstance(leaf, _ARRAYS) and _holds_a_tracer(leaf):
                kind = type(leaf).__name__
                raise TypeError(f"{name} leaves a result in a {kind}, which JAX cannot see into. {_ADVICE}")
        return [leaf for leaf in jax.tree.leaves(results) if isinstance(leaf, jax.Array)]

    # Each argument's arrays stay in one list, since binding tells weights from inputs by these groups.
    flags = iter(is_array)
    groups = [[x for x in jax.tree.leaves(a) if next(flags)] for a in (*args, *(kwargs[k] for k in sorted(kwargs)))]
    with_static_leaves.__name__ = name
    return jax.jit(with_static_leaves), groups, {}


def _has_changed(tree: Any, leaves: list[Any]) -> bool:
    return list(map(id, jax.tree.leaves(tree))) != list(map(id, leaves))


def _holds_a_tracer(holder: Any) -> bool:
    """Whether the object refers to a traced value, by its attributes, items or closure, and not by a global name."""
    level, seen = [holder], set()
    for _ in range(_DEEPEST_SEARCH):
        following = []
        for each in level:
            kind = type(each)  # `isinstance` would ask a proxy, such as a lazy module, for its `__class__`.
            if issubclass(kind, jax.core.Tracer):
                return True
            if id(each) not in seen and not issubclass(kind, (type, ModuleType, FrameType, _JITTED)):
                seen.add(id(each))
                following += [each.__closure__, each.__defaults__] if kind is FunctionType else gc.get_referents(each)
        level = following
    return False
