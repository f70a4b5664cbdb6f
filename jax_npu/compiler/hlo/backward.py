"""Finds the ops of a backward pass, by the names that JAX's differentiation gives them."""

from collections.abc import Iterator, Sequence

from jax.extend.mlir import ir

from jax_npu.compiler.hlo.program import Op


def backward_ops(ops: Sequence[Op]) -> set[Op]:
    """Those of the ops that belong to a backward pass. Names are slow to read, so the dots' are tried first."""
    return set(filter(is_backward, ops)) if any(op.is_dot and is_backward(op) for op in ops) else set()


def is_backward(op: Op) -> bool:
    """Whether the op has a name such as "jit(step)/transpose(jvp())/mul", and is not a checkpoint's forward pass."""
    if op.operation is None:
        return False
    path = "/".join(name for location in (op.operation.location, *op.callers) for name in _names(location))
    return "transpose(" in path and "rematted_computation" not in path


def _names(location: ir.Location) -> Iterator[str]:
    if isinstance(location, ir.NameLoc):
        yield location.name_str
        yield from _names(location.child_loc)
