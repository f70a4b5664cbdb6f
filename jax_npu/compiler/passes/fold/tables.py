"""Folds what scales attention's queries into the sines and cosines of their rotary embedding, which all layers share.

`(q * cos + turned(q) * sin) * s` is `q * (cos * s) + turned(q) * (sin * s)`, if s is the same for a token's features.
Here `cos` and `sin` are the *tables*, and the host multiplies them once. A factor s is 1 / sqrt(features), or the flag
of precision/masks.py, which is 0 for a query whose keys are all masked.
"""

import numpy as np

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import for_host, multiply, regrouped, reshape, transpose, unviewed
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.passes.normalise.algebra import is_known_beforehand, is_weights

_LEAST_SCALE, _MOST_SCALE = 2.0**-8, 2.0**8  # Between these, a scaled sine keeps its digits in half precision.


def scale_tables(node: Node) -> Node | None:
    match node:
        case ops.Matmul() if not any(map(is_weights, node.inputs)):
            queries, keys = map(_without_factors, node.inputs)
            return node.on(queries or node.x, keys or node.y) if queries or keys else None
        # `(q @ k) * s`. Earlier passes leave s there if the scores are smaller than the queries.
        case ops.Multiply(ops.Matmul(x, y) as scores, factor) if scores.users <= 1 and scores.shape == node.shape:
            if not is_weights(y) and x.shape[:-1] == node.shape[:-1] and (queries := _folded(x, factor)):
                return scores.on(queries, y)
    return None


def _without_factors(x: Node) -> Node | None:
    """For x like `transpose(rotary(q) * s) * t`, the same value with s and t in the tables. None if none can move."""
    match x:
        case ops.Reshape(y) | ops.Transpose(y) if x.users <= 1:
            return (inner := _without_factors(y)) and x.on(inner)
        case ops.Multiply(y, factor) if x.users <= 1 and y.shape == x.shape and factor.shape[-1:] == (1,):
            inner = _without_factors(y)
            return _folded(inner or y, factor) or (inner and x.on(inner, factor))
    return None


def _folded(x: Node, factor: Node) -> Node | None:
    """`x * factor` without that product, if x is a rotary embedding and the host knows the factor of each row."""
    is_rotated = isinstance(unviewed(x), ops.Add | ops.Concat) and factor.shape[-1:] == (1,)
    is_moderate = factor.scalar is None or _LEAST_SCALE <= abs(factor.scalar) <= _MOST_SCALE
    return _times(x, factor) if is_rotated and is_moderate and is_known_beforehand(factor) else None


def _times(x: Node, factor: Node) -> Node | None:
    """`x * factor` with the factor moved into the table of each term `y * table` of x. None if x has other terms."""
    if x.users > 1:
        return None
    match x:
        case ops.Reshape(y) if (shape := regrouped(factor.shape, x.shape, y.shape)) is not None:
            operands = [_times(y, reshape(factor, shape))]
        case ops.Transpose(y, order):
            operands = [_times(y, transpose(factor, np.argsort(order)))]
        case ops.Concat(parts, axis) if factor.shape[axis] == 1:
            operands = [_times(part, factor) for part in parts]
        case ops.Add() | ops.Subtract() if x.x.shape == x.y.shape:
            operands = [_times(term, factor) for term in x.inputs]
        case ops.Multiply():
            # A table that has taken one factor already is marked for the host.
            y, table = sorted((unviewed(each, ops.ForHost) for each in x.inputs), key=is_known_beforehand)
            return multiply(y, for_host(multiply(table, factor))) if _can_hold(table, factor) else None
        case _:
            return None
    scaled = [each for each in operands if each]
    return x.on(*scaled) if len(scaled) == len(operands) else None


def _can_hold(table: Node, factor: Node) -> bool:
    """Whether the host can compute `table * factor`, and that is larger than the table only along the batch axis."""
    fits = all(mine >= theirs for mine, theirs in zip(table.shape[1:], factor.shape[1:], strict=True))
    return fits and table.size > 1 and is_known_beforehand(table)
