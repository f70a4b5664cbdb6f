"""Gives the device the levels, scales and zero points of a derived weight, in place of its floats."""

import math
from dataclasses import replace
from itertools import permutations
from typing import Literal

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import multiply, reshape
from jax_npu.compiler.ir.copies import span_of_levels
from jax_npu.compiler.ir.levels import bits_of, may_have, signed
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import NARROW, Derivation

_SMALLEST_GROUP = 16  # Intel's compiler makes a layer of each group of weights that share a scale.


def of_dense_layer(node: Node) -> Node | None:
    match node:
        case ops.Matmul(x, (ops.Resident() as weights) | ops.Reshape(ops.Resident() as weights) as y, (_, True)):
            levels = _as_levels(weights, weights.rank - 1, y.shape[-1], is_one_matrix=y.rank == 2)
            return levels and node.on(x, reshape(levels, y.shape))
    return None


def scales_for_the_result(node: Node) -> Node | None:
    """Writes `x @ (q * s)` as `x @ (q * (t / 256))`, where the device copy holds t = 256 * s. For four bits it is 16.

    The emitter makes `(x @ (q / 256)) * t` of that, so no call has to compute t.
    """
    match node:
        case ops.Matmul(x, ops.Multiply(rank=2) as weights, (_, True)):
            for levels, scales in permutations(weights.inputs):
                if not isinstance(levels, ops.Resident) or not isinstance(scales, ops.Resident):
                    break
                if scales.has_floats and scales.shape[1] == 1 and not levels.has_floats:
                    span = span_of_levels(bits_of(levels.stored))
                    held = replace(scales, scale=scales.scale * span)
                    return node.on(x, ops.Multiply(levels, multiply(held, 1 / span)))
    return None


def of_experts(node: Node) -> Node | None:
    match node:
        case ops.Matmul(x, ops.Take(ops.Resident(shape=(_, inputs, _)) as stack, experts, 0) as picked, (_, False)):
            levels = _as_levels(stack, 1, inputs, is_one_matrix=False)
            return levels and node.on(x, picked.on(reshape(levels, stack.shape), experts))
    return None


def _as_levels(weights: ops.Resident, axis: int, inputs: int, is_one_matrix: bool) -> Node | None:
    """`(levels - zero) * scale`, with the axis split into groups. It is the last of those that hold the `inputs`."""
    if not (made := weights.derivation) or not made.kind or made.part != "whole" or weights.picks or weights.scale != 1:
        return None
    group, length, step = _group_of(weights, made, axis), weights.dims[axis], weights.strides[axis]
    if group < min(_SMALLEST_GROUP, inputs) or not may_have(made.kind, group < inputs, made.has_zero):
        return None
    if made.kind not in NARROW and not is_one_matrix:
        return None
    groups = [(length // group, step * group)] if group < length else []
    axes = list(zip(weights.dims, weights.strides, strict=True))

    def part(name: Literal["levels", "scale", "zero", "offset"], count: int) -> Node:
        dims, strides = zip(*axes[:axis], *groups, (count, step), *axes[axis + 1 :], strict=True)
        return replace(weights, dims=dims, strides=strides, derivation=replace(made, part=name))

    if made.has_zero and signed(made.kind) == "int4" and is_one_matrix:  # emit/openvino_groups.py adds offsets apart.
        return ops.Add(ops.Multiply(part("levels", group), part("scale", 1)), part("offset", 1))
    value = ops.Subtract(part("levels", group), part("zero", 1)) if made.has_zero else part("levels", group)
    # Intel's compiler widens fp8 unless a scale follows, so levels that have none get ones.
    return ops.Multiply(value, part("scale", 1)) if made.has_scale or made.kind not in NARROW else value


def _group_of(weights: ops.Resident, made: Derivation, axis: int) -> int:
    """The length of the aligned runs along the axis that have one scale and one zero point."""
    others = list(zip(weights.dims, weights.strides, strict=True))
    length, step = others.pop(axis)
    run = max((run for stride, run in made.runs if stride == step), default=1)
    if not step or weights.offset % step + sum((n - 1) * (stride % step) for n, stride in others) >= step:
        return 1  # The other axes would carry into this one.
    return math.gcd(run, length, weights.offset // step, *(stride // step for n, stride in others if n > 1))
