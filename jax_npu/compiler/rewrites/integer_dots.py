"""Turns an int8 dot whose result is only scaled back to floats into a float dot.

The NPU has no integer dot, and f16 cannot hold the sums of one. So `dot(round(x / s), w) * s * t` becomes
`dot(round(x / s) * s, w / 2**k) * t * 2**k`, and the weights still reach the device as integers.

Only a scale that undoes a quantisation moves to its operand. Any other, such as t, stays after the dot: if it were
infinite, the sum of the scaled terms would be NaN. An infinite s gives NaN either way, since its integers are all zero.
The power of two comes last, since `t * 2**k` may overflow. So a result below `2**(k - 126)` may become zero.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo as hlo

from jax_npu.compiler.hlo.axes import AxisMap, axis_in_result, moved_axes, own_axes
from jax_npu.compiler.hlo.dots import asks_for_highest, flops_of
from jax_npu.compiler.hlo.groups import CLIPS, JUMPS, RECASTS, SCALINGS, TO_NEAREST, VIEWS
from jax_npu.compiler.hlo.program import Op, Program, upstream, viewed
from jax_npu.compiler.hlo.read import asks_for_the_host
from jax_npu.compiler.hlo.types import constant, tensor_type, with_shape
from jax_npu.compiler.ir.graph import walk
from jax_npu.compiler.ir.types import F16, F32, FLOATS, NARROW, long_axes
from jax_npu.compiler.rewrites.editing import Editor

_QUANTISING = TO_NEAREST | {"floor"}
_HALF_EXPONENT = 15  # Half precision holds 2**15, and no higher power of two.


class _Factor(NamedTuple):
    op: Op
    axes: AxisMap
    divides: bool


def scale_before_integer_dots(program: Program) -> None:
    if not any(map(_is_integer_dot, program.main.all_ops())):
        return
    deciding = _before_decisions(program)
    for block in program.blocks():
        reads, replaced = block.reads(), dict[Op, list[Op]]()
        only_reader = {x: op for op in block.ops for x in op.inputs if reads[x] == 1}
        for dot in filter(_is_integer_dot, block.ops):
            if dot not in deciding or _follows_a_rounded_dot(dot):
                replaced |= _as_float_dot(program, dot, only_reader)
        block.substitute(replaced)


def _is_integer_dot(op: Op) -> bool:
    """Whether it is a dot of narrow integers, whose sums cannot wrap, and which the device may compute."""
    if not op.is_dot or not all(x.size and _narrowest(x).dtype.name in NARROW for x in op.inputs) or not op.size:
        return False
    if asks_for_the_host(op.operation) or "HIGHEST" in str(op.attribute("precision_config")):
        return False
    return (op.dtype == "int32" and _largest_sum(op) < 2**31) or (op.dtype == F32 and op.inputs[0].dtype.name in NARROW)


def _largest_sum(dot: Op) -> int:
    terms = math.ceil(flops_of(dot) / (2 * dot.size)) * math.prod(dot.ints("lhs_dilation"))
    return terms * 2 ** sum(7 + (_narrowest(x).dtype.kind == "u") for x in dot.inputs)


def _narrowest(op: Op) -> Op:
    return op.inputs[0] if op.name == "convert" and op.dtype == "int32" else op


def _before_decisions(program: Program) -> set[Op]:
    """The ops that feed a jump, such as a threshold or an argmax, with no dot between.

    Integer sums often tie, with each other or with a threshold, and rounding would decide those ties. The jumps that
    belong to a layer do not count: the test in an activation, and the quantisation for the next dot.
    """
    ops = list(program.main.all_ops())
    loops = {x: op for op in ops if op.name == "while" for block in op.blocks for x in block.arguments}

    def sources(op: Op) -> tuple[Op, ...]:
        """What the op reads, as far back as a dot. Each value of a loop or a branch is followed by its own index."""
        holder = loops.get(op) or op.holder
        if holder.name == "while":
            return holder.inputs[op.index], holder.blocks[1].results[op.index]
        if holder.blocks:
            return tuple(block.results[op.index] for block in holder.blocks)
        return () if op.is_dot else op.inputs

    between = walk((x for op in ops if op.is_dot for x in op.inputs), sources)
    in_layers = {op for op in between if op.name in _QUANTISING or (op.name == "convert" and op.dtype.name in NARROW)}
    for select in (op for op in between if op.name == "select"):
        if any(viewed(choice, RECASTS).name != "constant" for choice in select.inputs[1:]):
            in_layers.add(viewed(select.inputs[0]))
    return set(walk((op for op in ops if _jumps(op) and op not in in_layers), sources))


def _jumps(op: Op) -> bool:
    """Whether the least change of a float operand may change the result by a whole step."""
    is_holder = op.blocks or op.name == "optimization_barrier"
    if op.tests_for_nan or is_holder or not any(x.dtype in FLOATS for x in op.inputs):
        return False
    return op.name in (*JUMPS, "remainder") or op.dtype is None or op.dtype.kind in "biu"  # An argmax has two results.


def _follows_a_rounded_dot(dot: Op) -> bool:
    """Whether an f16 dot comes before this one. Its rounding has then changed this dot's integers, ties and all."""
    earlier = upstream(dot.inputs)
    return any(op.is_dot and op.dtype in FLOATS and not (asks_for_highest(op) or _is_integer_dot(op)) for op in earlier)


def _as_float_dot(program: Program, dot: Op, only_reader: Mapping[Op, Op]) -> dict[Op, list[Op]]:
    """What takes the place of the dot, and of each op from there to its last scale. Empty if there is no scale."""
    chain, axes, factors, last = [dot], own_axes(dot), list[_Factor](), None
    while op := only_reader.get(chain[-1]):
        if op.name in VIEWS and op.size == dot.size and (moved := moved_axes(op)) is not None:
            axes = {moved[axis]: place for axis, place in axes.items()}
        elif op.dtype in FLOATS and (op.name == "multiply" or (op.name == "divide" and op.inputs[0] is chain[-1])):
            found = list(_factors(op.inputs[op.inputs[0] is chain[-1]], axes, op.name == "divide"))
            # A second factor along an axis is no longer a scale of the weights. It may be a gate or a mask.
            is_second = not _axes_of(found).isdisjoint(_axes_of(factors))
            if is_second or not all(_fits(factor, dot, 0) or _fits(factor, dot, 1) for factor in found):
                break
            factors, last = factors + found, (len(chain), axes)
        elif op.name != "convert" or op.dtype not in FLOATS or op.dtype == F16:  # The sums would overflow f16.
            break
        chain.append(op)
    if last is None:
        return {}

    (*steps, result), axes = chain[: last[0] + 1], last[1]
    editor = Editor(program, dot)
    product = _scaled_product(editor, dot, factors)
    order = [*(axes[axis] for axis in sorted(axes)), *(axis for axis, n in enumerate(dot.shape) if n == 1)]
    editor.add(partial(hlo.convert, result.types[0]), editor.reshape(editor.transpose(product, order), result.shape))
    return {op: [] for op in steps} | {result: editor.finish_as(result)}


def _scaled_product(editor: Editor, dot: Op, factors: list[_Factor]) -> Op:
    """Adds the dot times the factors, in f32."""
    rest, operands, unscaled = list(factors), list[Op](), None
    for side, integers in enumerate(map(_narrowest, dot.inputs)):
        places = _operand_axes(dot, side)
        own = _take_inverses(rest, _quantisation(integers), places)
        operands.append(_scaled(editor, editor.add(_to_f32, integers), own, places))
        unscaled = unscaled if own else side
    shift = 2.0 ** max(1, _largest_sum(dot).bit_length() - _HALF_EXPONENT)
    if unscaled is not None:
        operands[unscaled] = editor.add(partial(_times, 1 / shift), operands[unscaled])
    product = editor.copy(dot, operands, dot.shape, operands[0])
    # The scales of rows and those of columns are applied apart, since their product has the size of the result.
    for is_of_columns in (False, True):
        group = [factor for factor in rest if _fits(factor, dot, 1) == is_of_columns]
        product = _scaled(editor, product, group, own_axes(dot))
    return product if unscaled is None else editor.add(partial(_times, shift), product)


def _quantisation(integers: Op) -> list[_Factor]:
    """The factors of the product that was rounded, and perhaps clipped, to give these integers."""
    op = integers
    while op.name in ("convert", *CLIPS, *_QUANTISING):
        varying = [x for x in op.inputs if viewed(x, RECASTS).name != "constant"]
        if len(varying) != 1 or varying[0].shape != integers.shape:
            return []
        (op,) = varying
    if op.name not in SCALINGS or op.dtype not in FLOATS:
        return []
    x, y = op.inputs
    return [*_factors(x, own_axes(op), False), *_factors(y, own_axes(op), op.name == "divide")]


def _take_inverses(factors: list[_Factor], applied: list[_Factor], places: AxisMap) -> list[_Factor]:
    """Removes from the factors of a result, and returns, those that undo one that was `applied` to an operand."""
    inverses = []
    for op, axes, divides in applied:
        in_result = {axis: place for axis, own in axes.items() for place in places if places[place] == own}
        if (inverse := _Factor(op, in_result, not divides)) in factors:
            factors.remove(inverse)
            inverses.append(inverse)
    return inverses


def _operand_axes(dot: Op, position: int) -> AxisMap:
    """For each axis of the result that an operand has too, where the operand has it."""
    if dot.name == "convolution" and dot.attribute("batch_group_count").value > 1:
        return {}
    if dot.name == "convolution" and position == 1:
        layout = hlo.ConvDimensionNumbers(dot.attribute("dimension_numbers"))
        return {layout.output_feature_dimension: layout.kernel_output_feature_dimension}
    places = {axis_in_result(dot, position, axis): axis for axis in long_axes(dot.inputs[position].shape)}
    return {place: axis for place, axis in places.items() if place is not None}


def _factors(op: Op, axes: AxisMap, divides: bool, depth: int = 3) -> Iterator[_Factor]:
    """The factors of a scale, each at its own small size. `axes` tells where the dot's result has the op's axes."""
    if op.name in VIEWS and (moved := moved_axes(op)) is not None:
        yield from _factors(op.inputs[0], {old: axes[new] for old, new in moved.items()}, divides, depth)
    elif op.name in SCALINGS and depth and op.dtype != F16:  # A product in f16 may overflow.
        yield from _factors(op.inputs[0], axes, divides, depth - 1)
        yield from _factors(op.inputs[1], axes, divides != (op.name == "divide"), depth - 1)
    elif op.name == "convert" and op.inputs[0].dtype in FLOATS and op.dtype == F32:
        yield from _factors(op.inputs[0], axes, divides, depth)
    else:
        yield _Factor(op, axes, divides)


def _axes_of(factors: Iterable[_Factor]) -> set[int]:
    """The axes of the dot's result along which the factors vary."""
    return {axis for factor in factors for axis in factor.axes.values()}


def _fits(factor: _Factor, dot: Op, side: int) -> bool:
    """Whether the factor varies only along axes that this operand has too."""
    return _axes_of([factor]) <= _operand_axes(dot, side).keys()


def _scaled(editor: Editor, x: Op, factors: list[_Factor], places: AxisMap) -> Op:
    """Adds x times the factors. `places` tells where x has the axes of the dot's result."""
    varying = sorted(places[axis] for axis in _axes_of(factors))

    def build(whole: Any, *values: Any) -> ir.Value:
        small = with_shape(whole.type, [x.shape[axis] for axis in varying])
        scale = constant(np.ones([x.shape[axis] for axis in varying]))
        for value, (op, axes, divides) in zip(values, factors, strict=True):
            own = long_axes(op.shape)
            value = hlo.reshape(with_shape(small, [op.shape[i] for i in own]), _to_f32(value))
            value = hlo.broadcast_in_dim(small, value, [varying.index(places[axes[axis]]) for axis in own])
            scale = (hlo.divide if divides else hlo.multiply)(scale, value)
        return hlo.multiply(whole, hlo.broadcast_in_dim(whole.type, scale, varying))

    return editor.add(build, x, *(factor.op for factor in factors)) if factors else x


def _to_f32(x: Any) -> ir.Value:
    return hlo.convert(tensor_type(x.type.shape), x)


def _times(number: float, x: Any) -> ir.Value:
    return hlo.multiply(x, hlo.broadcast_in_dim(x.type, constant(number), []))
