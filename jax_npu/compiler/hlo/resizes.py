"""Lets the dots of `jax.image.resize` run on the device. JAX marks them as highest precision, unasked."""

from jax_npu.compiler.hlo.dots import asks_for_highest
from jax_npu.compiler.hlo.program import Op, Program, downstream, viewed
from jax_npu.compiler.ir.graph import walk

_LEAST_SUM = 1000 * 2.0**-23  # JAX normalises the weights of a pixel only if their sum is above this.


def waive_precision_of_resizes(program: Program) -> None:
    """Lets a resize run in f16 if its result feeds or joins an ordinary dot, and so is rounded anyway."""
    ops = list(program.main.all_ops())
    marked = {op for op in ops if op.is_dot and asks_for_highest(op)}
    if not (resizes := {op for op in marked if any(map(_is_resampling_matrix, op.inputs))}):
        return
    exact = marked - resizes
    rounded = downstream((op for op in ops if op not in exact), (op for op in ops if op.is_dot and op not in marked))
    for op in resizes.intersection(walk(rounded, lambda op: () if op in exact else op.inputs)):
        op.waives_precision = True


def _is_resampling_matrix(op: Op) -> bool:
    """Whether JAX has made the op as `where(abs(sums) > _LEAST_SUM, weights / sums, 0)`, perhaps masked once more."""
    select = viewed(op, ("convert", "reshape", "transpose"))
    if select.is_dot:  # For a tiny image, JAX multiplies the matrices of its two axes first.
        return all(map(_is_resampling_matrix, select.inputs))
    if select.name != "select" or len(select.shape) != 2:
        return False
    test, chosen = viewed(select.inputs[0]), select.inputs[1]
    if test.name == "compare" and chosen.name == "divide":
        threshold = viewed(test.inputs[1]).literal()
        return threshold is not None and bool((threshold == _LEAST_SUM).all())
    return _is_resampling_matrix(chosen)
