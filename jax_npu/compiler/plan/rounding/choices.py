"""Finds the discrete choices between a model's layers, such as that of an expert, and the dots that score them."""

from collections.abc import Collection, Sequence

from jax_npu.compiler.hlo.dots import flops_of
from jax_npu.compiler.hlo.program import Op, downstream
from jax_npu.compiler.ir.graph import walk

_RANKINGS = ("reduce", "sort")  # With a second result, these are argmax and argsort.
_MOST_WORK = 0.05  # The share of a block's FLOPs that its routers may bring to the host.


def choices_of(ops: Sequence[Op]) -> set[Op]:
    """Each `top_k`, and each argmax or argsort but a final one, as of a classifier."""
    rankings = [op for op in ops if op.name in _RANKINGS and len(op.types) > 1]
    return {op for op in ops if op.name == "top_k"} | {op for op in rankings if _steers_a_dot(op, ops)}


def routers_of(ops: Sequence[Op], choices: Collection[Op]) -> set[Op]:
    """The last dots before the choices between layers, if they are small enough for the host to compute in f32."""
    between = (op for op in choices if _steers_a_dot(op, ops))
    dots = {op for op in ops if op.is_dot}
    routers = dots.intersection(walk(between, lambda op: () if op.is_dot else op.inputs))
    return routers if sum(map(flops_of, routers)) <= _MOST_WORK * sum(map(flops_of, dots)) else set()


def _steers_a_dot(choice: Op, ops: Sequence[Op]) -> bool:
    """Whether the choice feeds a dot, or is combined with the result of a dot that it does not depend on."""
    before = set(walk([choice], lambda op: op.inputs))
    others = downstream(ops, (op for op in ops if op.is_dot and op not in before))
    return not others.isdisjoint(downstream(ops, [choice]))
