"""Turns a jaxpr with symbolic sizes into an ordinary function of padded arrays and true sizes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.extend import core, source_info_util

from jax_npu import source_lines
from jax_npu.buckets.padding import Bucket, Padding, resized
from jax_npu.buckets.rules import RULES, Op, Unpaddable, merging, reductions, softmax
from jax_npu.buckets.sizes import Size, is_symbolic
from jax_npu.source_lines import JAX_FOLDER

# These primitives only call the jaxpr in this parameter. Nothing differentiates the padded function, so it can drop
# their custom derivatives: those of a gradient inside the function have been applied already.
_CALLS = {
    **dict.fromkeys(("jit", "remat2", "composite"), "jaxpr"),
    **dict.fromkeys(("closed_call", "eval_jaxpr", "custom_jvp_call", "custom_vjp_call"), "call_jaxpr"),
    "custom_vmap_call": "call",
}


def lengths_in(jaxpr: Any) -> set[Size]:
    """The symbolic lengths of all the arrays that the jaxpr computes."""
    return {size for op in _ops_in(jaxpr) for shape in op.results for size in shape if is_symbolic(size)}


def lengths_with_extremes(jaxpr: Any) -> set[Size]:
    """The symbolic lengths along which the jaxpr takes a maximum or a minimum, which an empty axis does not have."""
    ops = (op for op in _ops_in(jaxpr) if op.name in ("reduce_max", "reduce_min", "argmax", "argmin"))
    return {size for op in ops for axis in op.params["axes"] if is_symbolic(size := op.shapes[0][axis])}


def bucket_for(jaxpr: Any, limits: Mapping[str, int]) -> Bucket:
    """Decides which merged axes, such as `b * t`, keep padding between their real entries, as a reshape leaves it.

    An argument's axis may not, and neither may one along which an op goes by position, as a slice or a cumsum does.
    """
    ops, bucket = list(_ops_in(jaxpr)), Bucket(limits)
    contiguous = {size for each in jaxpr.invars for size in each.aval.shape}
    contiguous.update(size for op in ops if op.name in RULES for size in RULES[op.name].along(op))
    for op in ops:
        for size, factors in merging.merges_of(op, bucket):
            if size not in contiguous:
                bucket.merged.setdefault(size, factors)
        reductions.note_masks_and_means(op, bucket)
    return bucket


def run(jaxpr: Any, padding: Padding, arguments: Sequence[Any], caller: Any = None, consts: Any = None) -> list[Any]:
    """Traces the padded function. If a `caller` is given, its traceback stands for those of the jaxpr's equations."""
    consts = consts or getattr(jaxpr, "consts", ())
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *arguments], strict=True))

    def read(variables: Sequence[Any]) -> list[Any]:
        return [x.val if isinstance(x, core.Literal) else values[x] for x in variables]

    in_a_softmax = softmax.shifts_in(jaxpr) | softmax.normalisations_in(jaxpr)
    for equation in jaxpr.eqns:
        traceback = caller or equation.source_info.traceback
        names = source_info_util.current_name_stack() + equation.source_info.name_stack
        op = Op(equation, is_in_a_softmax=not in_a_softmax.isdisjoint(equation.outvars))
        with source_info_util.user_context(traceback, name_stack=names), equation.ctx.manager:
            results = _write(op, padding, read(equation.invars), traceback)
        values.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _write(op: Op, padding: Padding, operands: list[Any], traceback: Any) -> Sequence[Any]:
    def run_inner(jaxpr: Any, padding: Padding, arguments: Sequence[Any]) -> list[Any]:
        # JAX traces its own functions once, so their equations have the lines of whichever call came first.
        is_jax = (getattr(jaxpr, "jaxpr", jaxpr).debug_info.func_filename or JAX_FOLDER).startswith(JAX_FOLDER)
        return run(jaxpr, padding, arguments, traceback if is_jax and op.name in _CALLS else None)

    if op.name in _CALLS:
        return run_inner(op.params[_CALLS[op.name]], padding, operands)
    # The division that ends a mean may have no varying axis left.
    if op.name != "div" and not any(inner.is_symbolic for inner in (op, *_ops_under(op))):
        return op.as_list(op.equation.primitive.bind(*operands, **op.params))
    op.padding, op.run = padding, run_inner
    try:
        rule = RULES.get(op.name)
        if not rule or (not rule.write and any(map(is_symbolic, rule.along(op)))):
            raise Unpaddable("padding could change its result")
        operands = [jax.numpy.asarray(x) if isinstance(x, int | float | complex) else x for x in operands]
        results = op.as_list(softmax.written(op, operands, rule.write or Op.bind))
    except Unpaddable as reason:
        shapes = ", ".join(map(str, op.shapes or op.results))
        frames = ((frame.file_name, frame.line_num) for frame in traceback.frames) if traceback else ()
        raise ValueError(
            f"bucket cannot pad {op.name} of {shapes}, at {source_lines.describe(frames)}: {reason}. "
            "Move that line out of the bucketed function, or keep that axis fixed."
        ) from None
    return [resized(x, padding.bucket.capacities(shape)) for x, shape in zip(results, op.results, strict=True)]


def _ops_in(jaxpr: Any) -> Iterator[Op]:
    for op in map(Op, jaxpr.eqns):
        yield op
        yield from _ops_under(op)


def _ops_under(op: Op) -> Iterator[Op]:
    for jaxpr in core.jaxprs_in_params(op.params):
        yield from _ops_in(jaxpr)
