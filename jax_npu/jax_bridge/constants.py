"""Makes up for how JAX 0.10 writes closed-over arrays into a module as constants: without their tags or device."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import Any

import jax
from jax._src import array
from jax._src.interpreters import mlir, pxla
from jax.extend.core import ClosedJaxpr, Jaxpr
from jax.extend.mlir import ir

from jax_npu.jax_bridge import PLATFORM

TAG_ATTRIBUTE = "jax_npu.mark"


@cache
def keep_tags(tag_of: Callable[[Any], int]) -> None:
    write_constant = mlir._constant_handlers[array.ArrayImpl]

    def with_tag(val: Any, aval: Any) -> Any:
        constant: Any = write_constant(val, aval)
        if tag := tag_of(val):
            constant.owner.attributes[TAG_ATTRIBUTE] = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), tag)
        return constant

    mlir.register_constant_handler(array.ArrayImpl, with_tag)


def place_by_constants() -> None:
    """Runs a function on the NPU if it closes over an array there, and nothing else places it, as later JAX does."""
    lower = pxla.lower_sharding_computation

    def placed(closed_jaxpr: Any, *args: Any, **options: Any) -> Any:
        device = npu_of_constants(closed_jaxpr)
        with jax.default_device(device) if device and not options.get("lowering_platforms") else nullcontext():
            return lower(closed_jaxpr, *args, **options)

    if not mlir.LoweringParameters().hoist_constants_as_args:
        pxla.lower_sharding_computation = placed


def npu_of_constants(closed_jaxpr: Any) -> Any:
    """The NPU, if the jaxpr or one inside it closes over an array that is committed to it. Otherwise None."""
    pending, seen = [closed_jaxpr], set()
    while pending:
        if id(jaxpr := pending.pop()) not in seen:
            seen.add(id(jaxpr))
            committed = (x for x in getattr(jaxpr, "consts", ()) if isinstance(x, array.ArrayImpl) and x.committed)
            if device := next((d for x in committed for d in x.sharding.device_set if d.platform == PLATFORM), None):
                return device
            values = (x for eqn in jaxpr.eqns for p in eqn.params.values() for x in (p if type(p) is tuple else (p,)))
            pending += (x for x in values if isinstance(x, (ClosedJaxpr, Jaxpr)))
    return None
