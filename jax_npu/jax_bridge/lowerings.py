"""Has JAX lower for the NPU as for the CPU, since XLA:CPU runs whatever the NPU does not."""

import dataclasses
import itertools
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from jax import lax
from jax._src.interpreters import mlir
from jax._src.lax.control_flow import conditionals
from jax.extend.mlir import ir

from jax_npu.jax_bridge import PLATFORM, constants, host, require

require(mlir.LoweringRuleContext, "module_context", "platforms", "replace", "tokens_out")
require(mlir.ModuleContext, "add_keepalive", "backend", "host_callbacks", "module", "platforms", "replace")
require(mlir.LoweringRuleEntry, "rule")
require(mlir, "lower_fun")

_CALLBACKS_ATTRIBUTE = "jax_npu.callbacks"
_callback_ids = itertools.count()


class _Callbacks:
    """Holds a module's Python callbacks. JAX keeps it alive for as long as the executable."""

    def __init__(self, functions: list[Any]) -> None:
        self.functions = functions


_callbacks: weakref.WeakValueDictionary[int, _Callbacks] = weakref.WeakValueDictionary()


def callbacks_of(module: ir.Module) -> Sequence[Any]:
    """The Python functions that the module calls. PJRT has no way to pass them to a plugin."""
    attributes: Any = module.operation.attributes
    return _callbacks[attributes[_CALLBACKS_ATTRIBUTE].value].functions if _CALLBACKS_ATTRIBUTE in attributes else ()


def _as_on_cpu(rule: Callable[..., Any]) -> Callable[..., Any]:
    def lower(ctx: Any, *operands: Any, **params: Any) -> Any:
        module = ctx.module_context
        cpu_module = module.replace(platforms=("cpu",), backend=host.client("programs"))
        cpu_ctx = ctx.replace(module_context=cpu_module, platforms=None)
        results = rule(cpu_ctx, *operands, **params)
        ctx.tokens_out = cpu_ctx.tokens_out
        attributes = module.module.operation.attributes
        if module.host_callbacks and _CALLBACKS_ATTRIBUTE not in attributes:
            number, callbacks = next(_callback_ids), _Callbacks(module.host_callbacks)
            _callbacks[number] = callbacks
            module.add_keepalive(callbacks)
            attributes[_CALLBACKS_ATTRIBUTE] = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), number)
        return results

    return lower


def _cpu_for_npu(platforms: Sequence[Sequence[str] | None] | None) -> Any:
    """Gives the NPU the CPU's branch of `lax.platform_dependent`, unless it has its own."""
    if platforms is None or any(PLATFORM in (names or ()) for names in platforms):
        return platforms
    return tuple((*names, PLATFORM) if names and "cpu" in names else names for names in platforms)


def _with_cpu_branch(rule: Callable[..., Any], key: str) -> Callable[..., Any]:
    def lower(ctx: Any, *operands: Any, **params: Any) -> Any:
        return rule(ctx, *operands, **params | ({key: _cpu_for_npu(params[key])} if key in params else {}))

    return lower


def _exact_if_complex(rule: Callable[..., Any]) -> Callable[..., Any]:
    """Gives a complex convolution the highest precision, or the NPU would round the three real ones that it becomes."""

    def lower(ctx: Any, *operands: Any, **params: Any) -> Any:
        exact = {"precision": (lax.Precision.HIGHEST,) * 2} if ctx.avals_out[0].dtype.kind == "c" else {}
        return rule(ctx, *operands, **params | exact)

    return lower


def _plain_if_half(rule: Callable[..., Any]) -> Callable[..., Any]:
    """Lowers the F16_F16_F32 algorithm, which f16 attention names and the CPU's rule refuses, as a plain f16 dot."""

    def lower(ctx: Any, *operands: Any, **params: Any) -> Any:
        if params["precision"] is not lax.DotAlgorithmPreset.F16_F16_F32:
            return rule(ctx, *operands, **params)
        plain = params | {"precision": None, "preferred_element_type": np.dtype(np.float32)}

        def product(*factors: Any) -> Any:  # In a gradient, one factor is in f32.
            halves = (x.astype(np.float16) for x in factors)
            return lax.dot_general_p.bind(*halves, **plain).astype(ctx.avals_out[0].dtype)

        return mlir.lower_fun(product, multiple_results=False)(ctx, *operands)

    return lower


def _may_check_platform(primitive: Any, rule: Callable[..., Any]) -> bool:
    """Whether a rule for all platforms may refuse the name "npu", as JAX's callbacks and other libraries' rules do."""
    while isinstance(rule, partial):
        rule = rule.func
    return primitive.name.endswith("_callback") or not str(getattr(rule, "__module__", "")).startswith("jax.")


class _CpuRules(dict[Any, Any]):
    """The NPU's own rules, and then the CPU's. They are looked up late, since modules register theirs on import."""

    def get(self, primitive: Any, default: Any = None) -> Any:
        if super().__contains__(primitive):
            return super().__getitem__(primitive)
        entry = mlir._platform_specific_lowerings["cpu"].get(primitive)
        if entry is None and (shared := mlir._lowerings.get(primitive)) and _may_check_platform(primitive, shared.rule):
            entry = shared
        return default if entry is None else dataclasses.replace(entry, rule=_as_on_cpu(entry.rule))

    def __contains__(self, primitive: Any) -> bool:
        return self.get(primitive) is not None

    def __missing__(self, primitive: Any) -> Any:
        if (entry := self.get(primitive)) is None:
            raise KeyError(primitive)
        return entry


def install() -> None:
    if PLATFORM in mlir._platforms_with_donation:
        return
    rules = _CpuRules(mlir._platform_specific_lowerings[PLATFORM])
    for primitive, key in ((conditionals.platform_index_p, "platforms"), (conditionals.cond_p, "branches_platforms")):
        entry = mlir._lowerings[primitive]
        rules[primitive] = dataclasses.replace(entry, rule=_with_cpu_branch(entry.rule, key))
    for primitive, amend in ((lax.conv_general_dilated_p, _exact_if_complex), (lax.dot_general_p, _plain_if_half)):
        entry = rules.get(primitive) or mlir._lowerings[primitive]
        rules[primitive] = dataclasses.replace(entry, rule=amend(entry.rule))
    mlir._platform_specific_lowerings[PLATFORM] = rules
    mlir._platforms_with_donation.append(PLATFORM)
    constants.place_by_constants()
