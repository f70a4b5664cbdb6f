"""Computes only the rows that are read, such as a language model's logits for the last token of a prompt."""

from collections.abc import Callable

from jax_npu.compiler.ir import builders, ops
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import with_length
from jax_npu.compiler.passes.normalise.algebra import is_weights

_MOST_STEPS = 8  # A matmul is looked for this many ops before the rows are picked.

Pick = Callable[[Node, int], Node]  # Picks the rows from a value, along an axis.


def before_matmul(node: Node) -> Node | None:
    match node:
        case ops.Take(x, positions, axis) if node.size < x.size:
            return _narrowed(x, axis, lambda y, along: ops.Take(y, positions, along), _MOST_STEPS)
        case ops.Slice(x, ranges, cut_axes=[axis]):
            r = ranges[axis]
            return _narrowed(x, axis, lambda y, along: builders.narrow(y, along, r.start, r.stop, r.step), _MOST_STEPS)
    return None


def _narrowed(x: Node, axis: int, pick: Pick, steps: int) -> Node | None:
    """The picked rows of x, or None unless picking them earlier makes a layer smaller."""
    if x.users > 1 or not steps:
        return None
    match x:
        case ops.Matmul(rows, weights) if axis < x.rank - 1 and weights.rank == 2 and is_weights(weights):
            return x.on(pick(rows, axis), weights)
        case ops.Reshape(y):
            for old, new in builders.axis_groups(y.shape, x.shape):
                if new == [axis] and len(old) == 1 and (inner := _narrowed(y, old[0], pick, steps - 1)):
                    return builders.reshape(inner, with_length(x.shape, axis, inner.shape[old[0]]))
        case ops.Norm(y, axes) | ops.Softmax(y, axes) | ops.LogSoftmax(y, axes) if axis not in axes:
            return (inner := _narrowed(y, axis, pick, steps - 1)) and x.on(inner)
        case ops.Unary() | ops.Binary():
            found = {y: _narrowed(y, axis, pick, steps - 1) for y in x.inputs if y.shape[axis] > 1}
            if any(found.values()):
                return x.on(*(found[y] or pick(y, axis) if y in found else y for y in x.inputs))
    return None
