"""Lets the dots of `jax.image.resize` run on the device. JAX marks them as highest precision, asked or not.

The yardstick is a TPU, which resizes in f32, but rounds the operands of an ordinary dot to bf16. So a resize may run in
f16 if only such operands come of it. It also may if it reads such a dot's result: bf16 has moved that by up to 2**-7
of the sum of its terms' magnitudes, and each rounding in the resize adds 2**-11 of that at most.
"""

from functools import partial
from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo as hlo

from jax_npu.compiler.hlo.axes import axis_in_result
from jax_npu.compiler.hlo.dots import asks_for_highest
from jax_npu.compiler.hlo.groups import EXCERPTS, RECASTS, REDUCTIONS, SUMS
from jax_npu.compiler.hlo.program import Op, Program, upstream, viewed
from jax_npu.compiler.hlo.types import reduced, with_shape
from jax_npu.compiler.ir.types import F32, FLOATS, long_axes
from jax_npu.compiler.rewrites.editing import Editor, is_zero, replace_ops

_LEAST_SUM = 1000 * 2.0**-23  # JAX normalises the weights of a pixel only if their sum is above this.
# If its first operand has a relative error, so has the result of one of these ops...
_KEEPING = EXCERPTS | {"divide", "negate", "reverse"}
# ...and of one of these, if all its float operands have, or are zero.
_JOINING = SUMS | REDUCTIONS | {"concatenate", "maximum", "pad", "select"}


def waive_precision_of_resizes(program: Program) -> None:
    ops = list(program.main.all_ops())
    marked = {op for op in ops if op.is_dot and asks_for_highest(op)}
    if not (resizes := {op for op in marked if sum(map(is_resampling_matrix, op.inputs)) == 1}):
        return
    ordinary = {op for op in ops if op.is_dot and op.dtype in FLOATS and op not in marked}
    exact = marked - resizes
    feeding = set(upstream(ordinary, exact.__contains__))
    seen = _seen_in_f32(program, ordinary, exact)
    rounded, biased = _results_of_layers(ops, ordinary, resizes)
    for op in resizes:
        # A value with a bias that feeds a later layer is a residual stream, which stays on the device.
        op.waives_precision = op in rounded or (op in feeding and (op in biased or op not in seen))
    still_exact = {op for op in resizes if not op.waives_precision}
    replace_ops(program, lambda op: _add_bias_afterwards(program, op, rounded) if op in still_exact else None)


def _seen_in_f32(program: Program, ordinary: set[Op], exact: set[Op]) -> set[Op]:
    """The ops that reach a result, an exact dot or a comparison, with no ordinary dot between."""
    ops = list(program.main.all_ops())
    operands = {viewed(x) for op in ordinary for x in op.inputs}
    # The gradient of a bias sums an operand of a dot, and counts as a dot with ones.
    ends = ordinary | {op for op in ops if op.name == "reduce" and viewed(op.inputs[0]) in operands}
    results = [x for block in program.blocks() for x in block.results]
    others = [op for op in ops if op.has_effect or op.blocks or op.dtype not in FLOATS]
    return set(upstream([*results, *exact, *others], ends.__contains__))


def _results_of_layers(ops: list[Op], ordinary: set[Op], resizes: set[Op]) -> tuple[set[Op], set[Op]]:
    """The ops whose relative error is as large as an ordinary dot's, and those for which that holds but for a bias.

    A bias has one number for each channel. It may be far larger than the dot's result, which f16 would then round away.
    In `relu(y + bias)` the bias counts as small: were it far larger than y, the ReLU would pass all or nothing.
    """
    rounded, biased = set(ordinary), set(ordinary)
    for op in (op for op in ops if op.dtype in FLOATS and not biased.isdisjoint(op.inputs)):
        terms = [x for x in op.inputs[: 1 if op.name.startswith("reduce") else None] if x.dtype in FLOATS]
        terms = [x for x in terms if not is_zero(viewed(x, RECASTS))]
        for found in (rounded, biased):
            if op in resizes or op.name == "multiply":
                is_kept = not found.isdisjoint(op.inputs)
            else:
                is_kept = op.inputs[0] in found if op.name in _KEEPING else op.name in _JOINING and found >= {*terms}
            if is_kept:
                found.add(op)
        if op.name in SUMS and all(x in biased or len(_varying_axes(x)) == 1 < len(x.shape) for x in op.inputs):
            biased.add(op)
        is_relu = op.name == "maximum" and len(terms) == 1
        if op in biased and (is_relu or op.dtype != F32):  # A narrow type has rounded the bias in already.
            rounded.add(op)
    return rounded, biased


def _varying_axes(op: Op) -> set[int]:
    if op.name == "broadcast_in_dim":
        return {op.ints("broadcast_dimensions")[axis] for axis in _varying_axes(op.inputs[0])}
    return set().union(*map(_varying_axes, op.inputs)) if op.name == "multiply" else set(long_axes(op.shape))


def _add_bias_afterwards(program: Program, dot: Op, rounded: set[Op]) -> list[Op]:
    """Turns `(y + bias) @ matrix` into `y @ matrix + bias * sum(matrix)`, so that the host can add the bias in f32.

    Returns the ops that take the dot's place, or none if it has no such form.
    """
    side = int(is_resampling_matrix(dot.inputs[0]))
    total, matrix = dot.inputs[side], dot.inputs[1 - side]
    if total.name != "add" or rounded.isdisjoint(total.inputs):
        return []
    y, bias = total.inputs if total.inputs[0] in rounded else total.inputs[::-1]
    if any(axis_in_result(dot, side, axis) is None for axis in _varying_axes(bias)):
        return []

    def spread(position: int, reduce: Any, x: Any) -> ir.Value:
        """Removes an operand's contracted axes, and broadcasts the rest to the dot's shape."""
        places = [axis_in_result(dot, position, axis) for axis in range(x.type.rank)]
        kept = [axis for axis, place in enumerate(places) if place is not None]
        return hlo.broadcast_in_dim(dot.types[0], reduce(x, kept), [at for at in places if at is not None])

    editor = Editor(program, dot)
    product = editor.copy(dot, [matrix, y] if side else [y, matrix], dot.shape, dot)
    product.waives_precision = True
    rounded.add(product)
    varying = _varying_axes(bias)
    biases = editor.add(partial(spread, side, lambda x, kept: _first(x, kept, varying)), bias)
    editor.add(hlo.add, product, editor.add(hlo.multiply, biases, editor.add(partial(spread, 1 - side, _sum), matrix)))
    return editor.finish_as(dot)


def _first(x: Any, kept: list[int], varying: set[int]) -> ir.Value:
    """The `kept` axes of x, with only one element along each that is not `varying`."""
    lengths = [n if axis in varying else 1 for axis, n in enumerate(x.type.shape)]
    first = hlo.slice(x, [0] * len(lengths), lengths, [1] * len(lengths))
    return hlo.reshape(with_shape(x.type, [lengths[axis] for axis in kept]), first)


def _sum(x: Any, kept: list[int]) -> ir.Value:
    return reduced(x, [axis for axis in range(x.type.rank) if axis not in kept], hlo.add, 0)


def is_resampling_matrix(op: Op) -> bool:
    """Whether JAX has made the op as `where(abs(sums) > _LEAST_SUM, weights / sums, 0)`, perhaps masked once more."""
    select = viewed(op, ("convert", "reshape", "transpose"))
    if select.is_dot:  # For a tiny image, JAX multiplies the matrices of its two axes first.
        return all(map(is_resampling_matrix, select.inputs))
    if select.name != "select" or len(select.shape) != 2:
        return False
    test, chosen = viewed(select.inputs[0]), select.inputs[1]
    if test.name == "compare" and chosen.name == "divide":
        threshold = viewed(test.inputs[1]).literal()
        return threshold is not None and bool((threshold == _LEAST_SUM).all())
    return is_resampling_matrix(chosen)
