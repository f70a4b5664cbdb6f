"""Keeps an array's tag when JAX writes a closed-over array into the module as a constant, as JAX 0.10 does."""

from collections.abc import Callable
from functools import cache
from typing import Any

from jax._src import array
from jax._src.interpreters import mlir
from jax.extend.mlir import ir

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
