"""Keeps the exact GELU and its gradient in one piece. JAX would hand the plugin polynomials and bit masks."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax._src.interpreters import mlir
from jax.extend.core.primitives import custom_jvp_call_p
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo
from jax.lax import erfc_p

from jax_npu.jax_bridge import PLATFORM

# From JAX 0.12.2 on, the derivatives of erf and erfc call this function.
_EXP_NEG_SQ = f"exp_neg_sq at {os.path.dirname(jax.__file__)}{os.sep}"


def _composite(name: str, ctx: Any, x: ir.Value, spell_out: Callable[[ir.Value], Any]) -> list[ir.Value]:
    """Wraps a function of one value in a composite op. The host still computes it as `spell_out` writes it."""
    if not ir.ShapedType(x.type).has_static_shape:  # jax.export cannot refine the shapes inside a composite.
        return list(spell_out(x))
    module = ctx.module_context
    with ir.InsertionPoint(module.module.body):
        body: Any = func.FuncOp(name, ([x.type], [x.type]), visibility="private")  # type: ignore[call-arg]
    symbol = module.symbol_table.insert(body).value
    with ir.InsertionPoint(body.add_entry_block()):
        func.ReturnOp(list(spell_out(body.arguments[0])))
    composite: Any = stablehlo.CompositeOp  # Its stub is that of the generated class, which takes more arguments.
    return list(composite([x.type], [x], name=f"jax_npu.{name}", decomposition=symbol).results)


def _lower_erfc(ctx: Any, x: ir.Value, **params: Any) -> list[ir.Value]:
    as_on_cpu: Any = (mlir._platform_specific_lowerings["cpu"].get(erfc_p) or mlir._lowerings[erfc_p]).rule
    return _composite("erfc", ctx, x, partial(as_on_cpu, ctx, **params))


def _lower_custom_jvp(ctx: Any, *operands: Any, **params: Any) -> Any:
    as_usual = partial(mlir._lowerings[custom_jvp_call_p].rule, ctx, **params)
    if params["call_jaxpr"].debug_info.func_src_info.startswith(_EXP_NEG_SQ) and len(operands) == 1:
        return _composite("exp_neg_sq", ctx, operands[0], as_usual)
    return as_usual(*operands)


def install() -> None:
    mlir.register_lowering(erfc_p, _lower_erfc, platform=PLATFORM)
    mlir.register_lowering(custom_jvp_call_p, _lower_custom_jvp, platform=PLATFORM)
