"""Computes the input projections of a recurrent layer, for all its steps, in one dot before the loop."""

import math
from functools import partial, reduce
from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo as hlo

from jax_npu.compiler.hlo.dots import contracted_axes, has_batch_axes
from jax_npu.compiler.hlo.program import Op, Program, counters_of, downstream, trip_count, upstream, viewed
from jax_npu.compiler.hlo.types import tensor_type, with_shape
from jax_npu.compiler.ir.types import F32, FLOATS, I32, Shape, with_length
from jax_npu.compiler.rewrites.editing import Editor, replace_ops

_MOST_BYTES = 256e6  # The inputs and the projections of all steps are held at once.
_STEP_VIEWS = ("convert", "reshape")


def hoist_input_projections(program: Program) -> None:
    def hoisted(op: Op) -> list[Op] | None:
        return [*_Loop(program, op, trips).hoist(), op] if (trips := trip_count(op) or 0) > 1 else None

    replace_ops(program, hoisted)


class _Loop:
    def __init__(self, program: Program, loop: Op, trips: int) -> None:
        self.program, self.body, self.trips = program, loop.blocks[1], trips
        opaque = (op for op in self.body.ops if op.blocks or op.has_effect or op.name == "custom_call")
        self.varying = downstream(self.body.ops, [*self.body.arguments, *opaque])
        self.carried = downstream(self.body.ops, set(self.body.arguments) - counters_of(loop))
        self.before: list[Op] = []

    def hoist(self) -> list[Op]:
        """Rewrites the body, and returns the ops that must now run before the loop."""
        dots = [op for op in self.body.ops if op.name == "dot_general" and not has_batch_axes(op)]
        if self.carried.isdisjoint(dots):  # A loop with no recurrence maps over data, often to save memory.
            return []
        dots = [op for op in dots if op.dtype in FLOATS and op.size]
        sides = {dot: side for dot in dots if (side := self._input_side(dot)) is not None}
        self.body.substitute({dot: self._project_before(dot, side) for dot, side in sides.items()})
        needed = set(upstream(self.before))
        moved = [op for op in self.body.ops if op in needed]
        self.body.substitute({op: [] for op in moved})
        return moved + self.before

    def _input_side(self, dot: Op) -> int | None:
        """Which operand holds a step's input, if the other is the same in every step."""
        for side in (0, 1):
            if dot.inputs[1 - side] not in self.varying and any(map(self._is_step, _parts(dot, side))):
                return side if self.trips * max(dot.nbytes, dot.inputs[side].nbytes) <= _MOST_BYTES else None
        return None

    def _is_step(self, op: Op) -> bool:
        """Whether the op is one entry of a sequence that has an entry for each trip."""
        entry = viewed(op, _STEP_VIEWS)
        if entry.name != "dynamic_slice" or entry not in self.varying or entry.inputs[0] in self.varying:
            return False
        return entry.shape[:1] == (1,) and entry.inputs[0].shape == (self.trips, *entry.shape[1:])

    def _project_before(self, dot: Op, side: int) -> list[Op]:
        """Makes the dot a sum over the parts of its operand. Returns the ops that take its place in the body."""
        inside, outside = Editor(self.program, dot), Editor(self.program, dot)
        parts, weights, terms, start = _parts(dot, side), dot.inputs[1 - side], [], 0
        for part in parts:
            rows = weights
            if len(parts) > 1:
                (axis,), (other,) = contracted_axes(dot)[side], contracted_axes(dot)[1 - side]
                rows = outside.add(partial(_narrow, other, start, start + part.shape[axis], weights.shape), weights)
                start += part.shape[axis]
            if self._is_step(part):
                every = _project(outside, dot, side, _all_steps(outside, part, self.trips), rows)
                terms.append(inside.reshape(inside.add(_entry, every, viewed(part, _STEP_VIEWS).inputs[1]), dot.shape))
            else:
                terms.append(inside.copy(dot, [rows, part] if side else [part, rows], dot.shape, dot))
        reduce(partial(inside.add, hlo.add), terms)
        self.before += outside.ops
        return inside.finish_as(dot)


def _parts(dot: Op, side: int) -> tuple[Op, ...]:
    """The operand, or its parts if it joins them along the summed axis, as some cells join input and state."""
    x = dot.inputs[side]
    is_joined = x.name == "concatenate" and contracted_axes(dot)[side] == [x.attribute("dimension").value]
    return x.inputs if is_joined and dot.dtype == F32 else (x,)  # A narrower type would round each part's sum.


def _all_steps(editor: Editor, step: Op, trips: int) -> Op:
    """The values that `step` has in all trips, along a new first axis."""
    if step.name == "dynamic_slice":
        return editor.reshape(step.inputs[0], (trips, *step.shape))
    x = editor.reshape(_all_steps(editor, step.inputs[0], trips), (trips, *step.shape))
    return editor.add(lambda value: hlo.convert(with_shape(step.types[0], x.shape), value), x)


def _project(editor: Editor, dot: Op, side: int, steps: Op, weights: Op) -> Op:
    """The dot's results for all steps, along a new first axis."""
    axes = [[axis + (position == side) for axis in each] for position, each in enumerate(contracted_axes(dot))]
    with dot.operation.context:
        numbers = hlo.DotDimensionNumbers.get([], [], axes[0], axes[1])
    place = len(weights.shape) - len(axes[0]) if side else 0
    shape = (*dot.shape[:place], steps.shape[0], *dot.shape[place:])
    operands = [weights, steps] if side else [steps, weights]
    product = editor.copy(dot, operands, shape, dot, dot_dimension_numbers=numbers)
    return editor.transpose(product, [place, *(axis for axis in range(len(shape)) if axis != place)])


def _narrow(axis: int, start: int, stop: int, shape: Shape, x: ir.Value) -> ir.Value:
    return hlo.slice(x, with_length((0,) * len(shape), axis, start), with_length(shape, axis, stop), [1] * len(shape))


def _entry(every: Any, index: Any) -> ir.Value:
    """Gathers the rows of one step. XLA would fuse a slice into the cell's arithmetic, and not vectorise that."""
    trips, *shape = every.type.shape
    rows, width = math.prod(shape[:-1]), math.prod(shape[-1:])
    # The index may be out of range, or of a type too narrow to number the rows. A slice of 0, 1, 2... mends both.
    steps = tensor_type([trips], I32)
    step, column = hlo.dynamic_slice(hlo.iota(steps, 0), [index], [1]), with_shape(steps, [rows, 1])
    places = hlo.concatenate([hlo.broadcast_in_dim(column, step, [1]), hlo.iota(column, 0)], 1)
    numbers = hlo.GatherDimensionNumbers.get([1], [0, 1], [], [], [0, 1], 1)
    return hlo.gather(hlo.reshape(with_shape(every.type, [trips, rows, width]), every), places, numbers, [1, 1, width])
