"""Loops and branches. Their bodies are padded as the function is."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jax_npu.buckets.padding import Padding
from jax_npu.buckets.rules.table import Op, rule


def _call(op: Op, jaxpr: Any, *arguments: Any) -> list[Any]:
    return op.run(jaxpr, Padding(op.padding.bucket, op.padding.values), arguments)


def _chosen(condition: jax.Array, new: Sequence[Any], old: Sequence[Any]) -> list[Any]:
    """`where(condition, new, old)` for each pair. The condition is a scalar, or has the values' leading axes."""
    spread = partial(lax.broadcast_in_dim, condition, broadcast_dimensions=range(condition.ndim))
    return [lax.select(spread(jnp.shape(x)), x, y) for x, y in zip(new, old, strict=True)]


def _is_safe_on_padding(jaxpr: Any) -> bool:
    """A trip on padding must have no effect, must end, and must not show the padding to Python."""
    inner = (each for equation in jaxpr.eqns for each in core.jaxprs_in_params(equation.params))
    is_unsafe = any(equation.primitive.name in ("while", "pure_callback") for equation in jaxpr.eqns)
    return not jaxpr.effects and not is_unsafe and all(map(_is_safe_on_padding, inner))


@rule("scan", along=lambda op: [op.params["length"]])
def scan(op: Op, *operands: Any) -> list[Any]:
    """A trip on padding keeps the carry as it is, in either direction."""
    params, length, body = op.params, op.params["length"], op.params["jaxpr"]
    if "ft_in" in params:  # Later releases of JAX describe the operands by a tree.
        fixed, carried, _ = map(len, params["ft_in"].unpack())
    else:
        fixed, carried = params["num_consts"], params["num_carry"]

    def trip(carry: list[Any], rows: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        results = _call(op, body, *operands[:fixed], *carry, *rows)
        return results[:carried], results[carried:]

    def trip_if_real(carry: list[Any], rows: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        is_real, *rows = rows
        if _is_safe_on_padding(body):
            new, results = trip(carry, rows)
            return _chosen(is_real, new, carry), results
        nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(trip, carry, rows)[1])
        return lax.cond(is_real, trip, lambda carry, _: (carry, nothing), carry, rows)

    first, rows = list(operands[fixed : fixed + carried]), operands[fixed + carried :]
    if varies := op.padding.bucket.varies(length):
        rows = op.padding.is_real((length,), [0]), *rows
    trips, unroll = op.padding.bucket.capacity(length), params["unroll"]
    carry, results = lax.scan(
        trip_if_real if varies else trip, first, rows, trips, params["reverse"], op.at_capacity(unroll)
    )
    return [*carry, *results]


@rule("while")
def while_loop(op: Op, *operands: Any) -> list[Any]:
    """Under `vmap`, each row has a condition of its own. Those of the padding must not keep the loop going."""
    test, split = op.params["cond_jaxpr"], op.params["cond_nconsts"]
    fixed, shape = split + op.params["body_nconsts"], test.outvars[0].aval.shape

    def goes_on(carry: list[Any]) -> jax.Array:
        padding = Padding(op.padding.bucket, op.padding.values)
        return padding.filled(
            jnp.asarray(_call(op, test, *operands[:split], *carry)[0]), shape, range(len(shape)), False
        )

    def trip(carry: list[Any]) -> list[Any]:
        new = _call(op, op.params["body_jaxpr"], *operands[split:fixed], *carry)
        return _chosen(goes_on(carry), new, carry) if shape else new

    return lax.while_loop((lambda carry: goes_on(carry).any()) if shape else goes_on, trip, list(operands[fixed:]))


@rule("custom_linear_solve")
def solve(op: Op, *operands: Any) -> list[Any]:
    """Runs `solve` alone. Only derivatives need `matvec`, `vecmat` and `transpose_solve`."""
    counts = op.params["const_lengths"]
    own = operands[counts.matvec + counts.vecmat :][: counts.solve]
    return _call(op, op.params["jaxprs"].solve, *own, *operands[sum(counts) :])


@rule("cond")
def branch(op: Op, index: jax.Array, *operands: Any) -> list[Any]:
    branches = [partial(_call, op, jaxpr) for jaxpr in op.params["branches"]]
    if not (platforms := op.params.get("branches_platforms")):
        return lax.switch(index, branches, *operands)
    by_name = {name: each for names, each in zip(platforms, branches, strict=True) for name in names or ["default"]}
    return lax.platform_dependent(*operands, **by_name)
