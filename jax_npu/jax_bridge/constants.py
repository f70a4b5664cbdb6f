"""Lets a mark survive when JAX writes a closed-over array into the module as a constant, as JAX 0.10 does."""

from collections.abc import Callable
from functools import cache
from typing import Any

from jax._src import array
from jax._src.interpreters import mlir
from jax.extend.mlir import ir

MARK_ATTRIBUTE = "jax_npu.mark"


@cache
def keep_marks(mark_of: Callable[[Any], int]) -> None:
    write_constant = mlir._constant_handlers[array.ArrayImpl]

    def with_mark(val: Any, aval: Any) -> Any:
        constant: Any = write_constant(val, aval)
        if mark := mark_of(val):
            constant.owner.attributes[MARK_ATTRIBUTE] = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), mark)
        return constant

    mlir.register_constant_handler(array.ArrayImpl, with_mark)
