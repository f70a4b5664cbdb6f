"""Turns an int8 dot whose result is only scaled back to floats into a float dot of scaled operands.

The NPU has no integer dot, and f16 cannot hold the sums of one. With the scales moved to the operands, the weights
still reach the device as integers.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo as hlo

from jax_npu.compiler.hlo.axes import AxisMap, axis_in_result
from jax_npu.compiler.hlo.dots import flops_of
from jax_npu.compiler.hlo.editing import Editor, with_shape
from jax_npu.compiler.hlo.program import VIEWS, Block, Op, Program
from jax_npu.compiler.ir.graph import walk
from jax_npu.compiler.ir.types import FLOATS, NARROW, long_axes


class _Factor(NamedTuple):
    op: Op
    axes: AxisMap
    divides: bool


def scale_before_integer_dots(program: Program) -> None:
    for block in program.blocks():
        if dots := list(filter(_is_integer_dot, block.ops)):
            only_reader, replaced = _only_readers(block), dict[Op, list[Op]]()
            exact = _before_final_integers(block)
            for dot in (dot for dot in dots if dot not in exact):
                replaced |= _scale_before(program, dot, only_reader)
            block.ops = [new for op in block.ops for new in replaced.get(op, [op])]


def _is_integer_dot(op: Op) -> bool:
    """Whether it is a dot of narrow integers, whose sums cannot wrap."""
    if not op.is_dot or not op.size or not all(_narrowest(x).dtype.name in NARROW for x in op.inputs):
        return False
    largest = flops_of(op) // (2 * op.size) * 2 ** sum(7 + (_narrowest(x).dtype.kind == "u") for x in op.inputs)
    return (op.dtype == "int32" and largest < 2**31) or (op.dtype == "float32" and op.inputs[0].dtype.name in NARROW)


def _narrowest(op: Op) -> Op:
    return op.inputs[0] if op.name == "convert" and op.dtype == "int32" else op


def _before_final_integers(block: Block) -> set[Op]:
    """The ops that feed a final conversion to integers. Their dots stay exact, since rounding could change it."""
    before_a_dot = set(walk((op for op in block.ops if op.is_dot), lambda op: op.inputs))
    finals = (op for op in block.ops if op.name == "convert" and op.dtype.kind in "iu" and op not in before_a_dot)
    return _back_to_dots(op for op in finals if op.inputs[0].dtype in FLOATS)


def _back_to_dots(ops: Iterable[Op]) -> set[Op]:
    """These ops and what they read, as far back as the nearest dots."""
    return set(walk(ops, lambda op: () if op.is_dot else op.inputs))


def _only_readers(block: Block) -> dict[Op, Op]:
    """The reader of each op that has just one."""
    inner_results = (x for op in block.all_ops() for inner in op.blocks for x in inner.results)
    reads = Counter([*block.results, *inner_results, *(x for op in block.all_ops() for x in op.inputs)])
    return {x: op for op in block.ops for x in op.inputs if reads[x] == 1}


def _scale_before(program: Program, dot: Op, only_reader: Mapping[Op, Op]) -> dict[Op, list[Op]]:
    """What takes the place of the dot, and of each op from there to its last scale. Empty if there is no scale."""
    chain, axes, factors, last = [dot], {axis: axis for axis in long_axes(dot.shape)}, list[_Factor](), None
    while op := only_reader.get(chain[-1]):
        if op.name in VIEWS and op.size == dot.size and (moved := _moved_axes(op)) is not None:
            axes = {moved[axis]: place for axis, place in axes.items()}
        elif op.dtype in FLOATS and (op.name == "multiply" or (op.name == "divide" and op.inputs[0] is chain[-1])):
            found = list(_factors(op.inputs[op.inputs[0] is chain[-1]], axes, op.name == "divide"))
            # A second factor along an axis is no longer a scale of the weights. It may be a gate or a mask.
            is_second = not _axes_of(found).isdisjoint(_axes_of(factors))
            if is_second or not all(_operands_for(factor, dot) for factor in found):
                break
            factors, last = factors + found, (len(chain), axes)
        elif op.name != "convert" or op.dtype not in FLOATS or op.dtype == "float16":  # The sums would overflow f16.
            break
        chain.append(op)
    if last is None:
        return {}

    (*steps, result), axes = chain[: last[0] + 1], last[1]
    editor = Editor(program, dot)
    shares = _factors_by_operand(factors, dot)
    operands = [_scaled(editor, _narrowest(dot.inputs[i]), shares[i], _operand_axes(dot, i)) for i in (0, 1)]
    product = editor.dot_like(dot, operands, dot.shape, operands[0])
    order = [*(axes[axis] for axis in sorted(axes)), *(axis for axis, n in enumerate(dot.shape) if n == 1)]
    editor.add(partial(hlo.convert, result.types[0]), editor.reshape(editor.transpose(product, order), result.shape))
    return {op: [] for op in steps} | {result: [*editor.finish_as(result), result]}


def _operand_axes(dot: Op, position: int) -> AxisMap:
    """For each axis of the result that an operand has too, where the operand has it."""
    if dot.name == "convolution" and dot.attribute("batch_group_count").value > 1:
        return {}
    if dot.name == "convolution" and position == 1:
        layout = hlo.ConvDimensionNumbers(dot.attribute("dimension_numbers"))
        return {layout.output_feature_dimension: layout.kernel_output_feature_dimension}
    places = {axis_in_result(dot, position, axis): axis for axis in long_axes(dot.inputs[position].shape)}
    return {place: axis for place, axis in places.items() if place is not None}


def _moved_axes(view: Op) -> AxisMap | None:
    """Where a view has the axes of its input, or None if it splits or merges some."""
    (x,) = view.inputs
    moved: Any = {axis: axis_in_result(view, 0, axis) for axis in long_axes(x.shape)}
    return moved if all(view.shape[new] == x.shape[old] for old, new in moved.items()) else None


def _factors(op: Op, axes: AxisMap, divides: bool, depth: int = 3) -> Iterator[_Factor]:
    """The factors of a scale, each at its own small size. `axes` tells where the dot's result has the op's axes."""
    if op.name in VIEWS and (moved := _moved_axes(op)) is not None:
        yield from _factors(op.inputs[0], {old: axes[new] for old, new in moved.items()}, divides, depth)
    elif op.name in ("divide", "multiply") and depth:
        yield from _factors(op.inputs[0], axes, divides, depth - 1)
        yield from _factors(op.inputs[1], axes, divides != (op.name == "divide"), depth - 1)
    elif op.name == "convert" and op.inputs[0].dtype in FLOATS and op.dtype == "float32":
        yield from _factors(op.inputs[0], axes, divides, depth)
    else:
        yield _Factor(op, axes, divides)


def _axes_of(factors: Iterable[_Factor]) -> set[int]:
    """The axes of the dot's result along which the factors vary."""
    return {axis for factor in factors for axis in factor.axes.values()}


def _operands_for(factor: _Factor, dot: Op) -> list[int]:
    """The operands that could take a factor. A weight cannot take one that another dot makes in each call."""
    dots = {op for op in _back_to_dots([factor.op]) if op.is_dot}
    fitting = (i for i in (0, 1) if _axes_of([factor]) <= _operand_axes(dot, i).keys())
    return [i for i in fitting if dots <= _back_to_dots([dot.inputs[i]])]


def _factors_by_operand(factors: list[_Factor], dot: Op) -> list[list[_Factor]]:
    """A factor that would fit both operands goes to the one that was quantised with it, if any."""
    sources = [_back_to_dots([x]) for x in dot.inputs]
    shares: list[list[_Factor]] = [[], []]
    for factor in sorted(factors, key=lambda factor: -len(factor.axes)):
        side = min(_operands_for(factor, dot), key=lambda i: (factor.op not in sources[i], len(shares[i])))
        shares[side].append(factor)
    return shares


def _scaled(editor: Editor, integers: Op, factors: list[_Factor], places: AxisMap) -> Op:
    varying = sorted(places[axis] for axis in _axes_of(factors))

    def build(x: ir.Value, *values: Any) -> ir.Value:
        whole = ir.RankedTensorType.get(integers.shape, ir.F32Type.get())
        small: Any = with_shape(whole, [integers.shape[axis] for axis in varying])
        scale = hlo.constant(ir.DenseElementsAttr.get_splat(small, ir.FloatAttr.get_f32(1)))  # type: ignore[arg-type]
        for value, (op, axes, divides) in zip(values, factors, strict=True):
            own = long_axes(op.shape)
            value = hlo.reshape(
                with_shape(whole, [op.shape[i] for i in own]), hlo.convert(with_shape(whole, op.shape), value)
            )
            value = hlo.broadcast_in_dim(small, value, [varying.index(places[axes[axis]]) for axis in own])
            scale = (hlo.divide if divides else hlo.multiply)(scale, value)
        return hlo.multiply(hlo.convert(whole, x), hlo.broadcast_in_dim(whole, scale, varying))

    return editor.add(build, integers, *(factor.op for factor in factors))
