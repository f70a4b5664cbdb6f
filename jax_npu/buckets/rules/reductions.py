"""Primitives that combine the entries of an axis. Each first gets, as its padding, the value that it ignores."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jax_npu.buckets.padding import Bucket, identity_of
from jax_npu.buckets.rules.table import Op, Unpaddable, lengths, rule

_MOST_PLAIN_TERMS = 2048  # Half precision holds each count up to this, and a sum of so many ordinary values.


def note_masks_and_means(op: Op, bucket: Bucket) -> None:
    """Fills in the bucket's `masked`, `terms` and `counts`, which `_without_padded_keys` and `divide` read."""
    first, outputs = next((x for x in op.equation.invars[:1] if isinstance(x, core.Var)), None), op.equation.outvars
    if op.name in ("lt", "le", "gt", "ge", "eq", "ne", "slice") and outputs[0].aval.dtype == np.bool_:
        bucket.masked.add(op.results[0][-2:])
    elif op.name == "reduce_sum" and any(map(bucket.varies, summed := [op.shapes[0][i] for i in op.params["axes"]])):
        bucket.terms[outputs[0]] = math.prod(bucket.capacities(summed))
    elif op.name in ("broadcast_in_dim", "reshape") and first in bucket.terms:
        bucket.terms[outputs[0]] = bucket.terms[first]
    elif op.name == "dim_as_value" or (op.name in ("convert_element_type", "sub") and first in bucket.counts):
        bucket.counts.add(outputs[0])


@rule("reduce_sum reduce_prod reduce_max reduce_min reduce_and reduce_or reduce_xor")
def reduce(op: Op, x: jax.Array) -> jax.Array:
    fill = identity_of(op.name.removeprefix("reduce_"), x.dtype)
    axes = op.padding.varying(op.shapes[0], op.params["axes"])
    if axes and op.name in ("reduce_max", "reduce_min") and not op.is_in_a_softmax:
        # Copies of the first entry stand in for infinity, which the NPU takes only in a softmax's mask.
        fill = x[tuple(slice(1 if axis in axes else None) for axis in range(x.ndim))]
        return op.bind(op.padding.filled(x, op.shapes[0], axes, fill))
    if fill == -math.inf and len(axes) == 1:  # It may start a softmax.
        op.padding.note_twin(x, axes[0], fill, scores := _without_padded_keys(op, x, axes[0]))
        return op.bind(scores)
    return op.bind(op.padding.filled(x, op.shapes[0], axes, fill))


def _without_padded_keys(op: Op, scores: jax.Array, axis: int) -> jax.Array:
    """The scores, with -inf for the padded keys.

    If the function has a mask of its own, the rows of padded queries stay as they are. A sliding window may show such a
    query only padded keys, and the softmax of a row that is all -inf is NaN.
    """
    padding, shape = op.padding, op.shapes[0]
    others = padding.varying(shape, (other for other in range(len(shape)) if other != axis))
    if not (queries := [other for other in others if (shape[other], shape[axis]) in padding.bucket.masked]):
        return padding.filled(scores, shape, [axis], -math.inf)
    is_kept = padding.is_real(shape, [axis]) | ~padding.is_real(shape, queries)
    return jnp.where(is_kept, scores, jnp.asarray(-math.inf, scores.dtype))


@rule("div")
def divide(op: Op, x: jax.Array, y: jax.Array) -> jax.Array:
    """Writes a long mean as `(sum / capacity) / (count / capacity)`, since a sum or a count may overflow f16."""
    total, count = (each if isinstance(each, core.Var) else None for each in op.equation.invars)
    terms = op.padding.bucket.terms.get(total, 0)
    if terms > _MOST_PLAIN_TERMS and count in op.padding.bucket.counts and x.dtype == np.float32:
        x, y = (lax.div(each, lax.full_like(each, terms, shape=())) for each in (x, y))
    return op.bind(x, y)


@rule("argmax argmin", along=lambda op: [op.shapes[0][axis] for axis in op.params["axes"]])
def arg_extreme(op: Op, x: jax.Array) -> jax.Array:
    """A tie goes to the first index, so never to the padding."""
    return op.bind(op.padding.filled(x, op.shapes[0], op.params["axes"], identity_of(op.name[3:], x.dtype)))


@rule("top_k", along=lambda op: lengths(op, [op.params["axis"]]))
def top_k(op: Op, x: jax.Array) -> Any:
    if not op.params.get("is_stable", True):
        raise Unpaddable("it needs a stable order")
    x = op.padding.filled(x, op.shapes[0], [axis := op.params["axis"]], identity_of("max", x.dtype))
    return op.bind(x, k=min(op.at_capacity(op.params["k"]), x.shape[axis]))


@rule("cumsum cumprod cummax cummin cumlogsumexp", along=lambda op: lengths(op, [op.params["axis"]]))
def cumulative(op: Op, x: jax.Array) -> jax.Array:
    """Only a reversed one could leak. In a forward one, the fill keeps the padding within the real values' range."""
    operation = op.name.removeprefix("cum").replace("logsumexp", "max")
    return op.bind(op.padding.filled(x, op.shapes[0], [op.params["axis"]], identity_of(operation, x.dtype)))


@rule("sort", along=lambda op: lengths(op, [op.params["dimension"]]))
def sort(op: Op, *operands: jax.Array) -> Any:
    """Sorts by `is_padding` first, which keeps the padding last."""
    if not (axes := op.padding.varying(op.shapes[0], [op.params["dimension"]])):
        return op.bind(*operands)
    is_padding = jnp.broadcast_to(~op.padding.is_real(op.shapes[0], axes), operands[0].shape)
    return op.bind(lax.convert_element_type(is_padding, np.int32), *operands, num_keys=op.params["num_keys"] + 1)[1:]


@rule("dot_general")
def dot(op: Op, *operands: jax.Array) -> jax.Array:
    """Both operands get zeros, since 0 * NaN is NaN."""
    summed = op.params["dimension_numbers"][0]
    return op.bind(*(op.padding.filled(*each, 0) for each in zip(operands, op.shapes, summed, strict=True)))
