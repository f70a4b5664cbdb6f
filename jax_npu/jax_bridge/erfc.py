"""Keeps `erfc`, and so the exact GELU, in one piece. JAX would hand the plugin some sixty ops of polynomial."""

from typing import Any

from jax._src.interpreters import mlir
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo
from jax.lax import erfc_p

from jax_npu.jax_bridge import PLATFORM


def _lower(ctx: Any, x: ir.Value, **params: Any) -> list[ir.Value]:
    as_on_cpu: Any = (mlir._platform_specific_lowerings["cpu"].get(erfc_p) or mlir._lowerings[erfc_p]).rule
    if not ir.ShapedType(x.type).has_static_shape:  # jax.export cannot refine the shapes inside a composite.
        return list(as_on_cpu(ctx, x, **params))
    module = ctx.module_context
    with ir.InsertionPoint(module.module.body):
        body: Any = func.FuncOp("erfc", ([x.type], [x.type]), visibility="private")  # type: ignore[call-arg]
    name = module.symbol_table.insert(body).value
    with ir.InsertionPoint(body.add_entry_block()):
        func.ReturnOp(list(as_on_cpu(ctx, body.arguments[0], **params)))
    composite: Any = stablehlo.CompositeOp  # Its stub is that of the generated class, which takes more arguments.
    return list(composite([x.type], [x], name="jax_npu.erfc", decomposition=name).results)


def install() -> None:
    mlir.register_lowering(erfc_p, _lower, platform=PLATFORM)
