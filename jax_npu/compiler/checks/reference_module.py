"""Writes the module that a region's results are compared with: its original ops, computed in f32."""

import math
from collections.abc import Collection, Sequence
from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo as hlo

from jax_npu.compiler.hlo.dots import axes_of
from jax_npu.compiler.hlo.groups import EXCERPTS, JUMPS
from jax_npu.compiler.hlo.program import Op, Program, downstream, upstream, viewed
from jax_npu.compiler.hlo.types import compare, constant, reduced, tensor_type, with_shape
from jax_npu.compiler.hlo.write import Writer, part_module
from jax_npu.compiler.ir.types import F32, FLOATS

_LARGEST_TYPICAL = 25
_SCRAMBLING = 1e-3  # Values that differ by this part of a shift get unrelated shifts.
_BLOCK = 1 << 23  # A dot widens about this many elements of a large operand at a time.
_LAST_BITS = 1 + 2.0**-21  # A factor that changes only the last bits of an f32 value.


def jumps_of(operands: Collection[Op], ops: Sequence[Op], results: Sequence[Op]) -> set[Op]:
    """A region's comparisons and step functions, whose result may flip when the device rounds their input."""
    original = upstream(results, operands.__contains__)
    floats = (op for op in operands if op.dtype in FLOATS)
    rounded = downstream(original, [*floats, *(op for op in ops if op.is_dot)])
    jumps = (op for op in original if op.name in ("compare", "select_and_scatter", *JUMPS) and op not in operands)
    of_floats = (op for op in jumps if op in rounded and op.inputs[0].dtype in FLOATS)
    return {op for op in of_floats if len({*op.inputs}) == len(op.inputs)}


def reference_module(program: Program, arguments: Sequence[Op], results: Sequence[Op], constants: set[Op]) -> ir.Module:
    """The original ops in f32. The `constants` keep their types, since the device's were folded in those types."""
    return part_module(program, arguments, results, _InF32(constants))


def yardstick_module(program: Program, arguments: Sequence[Op], results: Sequence[Op], constants: set[Op]) -> ir.Module:
    """The reference module with each dot's operands rounded to bf16, as JAX's default precision does on a TPU."""
    return part_module(program, arguments, results, _LikeATpu(constants))


def nudged_module(
    program: Program, arguments: Sequence[Op], results: Sequence[Op], constants: set[Op], jumps: Collection[Op]
) -> tuple[ir.Module, list[Op]]:
    """Returns the reference module with the last bits of each dot's first operand changed, and its arguments.

    Its last argument moves the threshold of each jump, by that fraction of the typical distance from it.
    """
    nudge = Op("argument", (), (tensor_type((), F32, program.module.context),), (), F32)
    return part_module(program, [*arguments, nudge], results, _Nudged(constants, jumps, nudge)), [*arguments, nudge]


class _InF32(Writer):
    def __init__(self, constants: set[Op]) -> None:
        super().__init__()
        self.constants = constants

    def results_of(self, ops: Sequence[Op]) -> list[ir.Value]:
        return [_as(op.types[0], value) for op, value in zip(ops, self.values_of(ops), strict=True)]

    def write_op(self, op: Op, operands: list[ir.Value]) -> Sequence[ir.Value]:
        # Constant ops keep the types that they were folded in. Helpers, composites and calls work only in their own.
        if op in self.constants or op.build or op.operation.name in ("stablehlo.composite", "stablehlo.custom_call"):
            return super().write_op(op, [_as(x.types[0], value) for x, value in zip(op.inputs, operands, strict=True)])
        operands = [_as(_widened(value.type), value) for value in operands]
        for side, x in enumerate(op.inputs if op.name == "dot_general" else ()):
            if x.size > 2 * _BLOCK and viewed(x, EXCERPTS).dtype.itemsize < F32.itemsize and axes_of(op, side).free:
                return [self._dot_in_blocks(op, operands, side)]
        return self._in_f32(op, operands)

    def _in_f32(self, op: Op, operands: list[ir.Value]) -> Sequence[ir.Value]:
        results = super().write_op(op, operands)
        _widen(results[0].owner)
        return results

    def _dot_in_blocks(self, dot: Op, operands: list[Any], side: int) -> ir.Value:
        """XLA widens all of an operand before a dot, which takes 1 GB for a vocabulary of 128,256 by 2,048."""
        shape, axes = dot.inputs[side].shape, axes_of(dot, side)
        axis = max(axes.free, key=shape.__getitem__)
        result_axis = len(axes.batch) + side * len(axes_of(dot, 0).free) + axes.free.index(axis)
        step, products = max(1, shape[axis] * _BLOCK // math.prod(shape)), []
        for start in range(0, shape[axis], step):
            starts, limits, result_shape = [0] * len(shape), list(shape), list(dot.shape)
            starts[axis], limits[axis] = start, min(start + step, shape[axis])
            result_shape[result_axis] = limits[axis] - start
            block = self._slice_of(dot.inputs[side], starts, limits)
            (product,) = self._in_f32(dot, [*operands[:side], block, *operands[side + 1 :]])
            product.set_type(with_shape(product.type, result_shape))
            products.append(product)
        return hlo.concatenate(products, result_axis)

    def _slice_of(self, x: Op, starts: Sequence[int], limits: Sequence[int]) -> ir.Value:
        if x.name == "transpose" and x.inputs[0] in self.values:  # A dot absorbs a transpose only if that comes last.
            order = x.ints("permutation")
            starts, limits = ([each[order.index(axis)] for axis in range(len(order))] for each in (starts, limits))
            return hlo.transpose(self._slice_of(x.inputs[0], starts, limits), list(order))
        block = hlo.slice(self.values[x][0], list(starts), list(limits), [1] * len(starts))
        return _as(_widened(block.type), block)


class _LikeATpu(_InF32):
    def write_op(self, op: Op, operands: list[ir.Value]) -> Sequence[ir.Value]:
        if op.is_dot and op.dtype in FLOATS:
            operands = [hlo.reduce_precision(x, exponent_bits=8, mantissa_bits=7) for x in operands]
        return super().write_op(op, operands)


class _Nudged(_InF32):
    def __init__(self, constants: set[Op], jumps: Collection[Op], nudge: Op) -> None:
        super().__init__(constants)
        self.jumps, self.nudge = jumps, nudge

    def write_op(self, op: Op, operands: list[ir.Value]) -> Sequence[ir.Value]:
        if op.is_dot and op not in self.constants:
            first = _as(_widened(operands[0].type), operands[0])
            operands = [hlo.multiply(first, _like(first, constant(_LAST_BITS))), *operands[1:]]
        if op not in self.jumps:
            return super().write_op(op, operands)

        x, *others = (_as(_widened(value.type), value) for value in operands)
        distance = hlo.abs(hlo.subtract(x, others[0]) if op.name == "compare" else x)
        typical = _mean(hlo.select(hlo.is_finite(distance), distance, _like(x, constant(0))))
        # A rounding jumps at every whole number, however large.
        if op.name not in ("compare", "select_and_scatter", "sign"):
            typical = hlo.minimum(typical, constant(_LARGEST_TYPICAL))
        shift = _like(x, hlo.multiply(typical, self.values_of([self.nudge])[0]))
        if op.name == "select_and_scatter":
            # Each element's shift is a scrambled function of its value, so near ties can tip and exact ties stay.
            scrambled = hlo.sine(hlo.divide(x, hlo.multiply(shift, _like(x, constant(_SCRAMBLING)))))
            shift = hlo.multiply(shift, hlo.select(hlo.is_finite(scrambled), scrambled, _like(x, constant(0))))
        elif op.direction in ("EQ", "NE"):
            # Rounding makes near values equal, as in the gradient of a maximum.
            is_near = compare(distance, hlo.abs(shift), "LE")
            return super().write_op(op, [hlo.select(is_near, others[0], x), *others])
        return super().write_op(op, [hlo.add(x, shift), *others])


def _widened(tensor: Any) -> ir.Type:
    return tensor_type(tensor.shape) if isinstance(tensor.element_type, (ir.BF16Type, ir.F16Type)) else tensor


def _widen(operation: Any) -> None:
    """Changes an operation's 16-bit results to f32, and does the same inside its body, such as a reducer."""
    if "algorithm" in operation.attributes:
        del operation.attributes["algorithm"]
    blocks = [block for region in operation.regions for block in region]
    for value in (*operation.results, *(argument for block in blocks for argument in block.arguments)):
        value.set_type(_widened(value.type))
    for block in blocks:
        for inner in block:
            _widen(inner.operation)


def _as(tensor: ir.Type, value: ir.Value) -> ir.Value:
    return value if value.type == tensor else hlo.convert(tensor, value)


def _like(x: Any, scalar: Any) -> ir.Value:
    return hlo.broadcast_in_dim(x.type, scalar, [])


def _mean(x: Any) -> ir.Value:
    return hlo.divide(reduced(x, range(x.type.rank), hlo.add, 0), constant(math.prod(x.type.shape)))
