"""Turns `(prediction + bias) - target` into `prediction + (bias - target)`, and has the host subtract, in f32.

This is the residual in the gradient of a regression. The bias and the target share an offset, such as a mean of 300,
and in f16 that would leave few digits for their difference.
"""

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import add, for_host, subtract
from jax_npu.compiler.ir.graph import nodes_of
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.passes.normalise.algebra import is_known_beforehand


def subtract_on_host(node: Node) -> Node | None:
    if not isinstance(node, ops.Subtract):
        return None
    for total, target in (node.inputs, node.inputs[::-1]):
        if not isinstance(total, ops.Add) or not _is_exact_on_host(target):
            continue
        for prediction, bias in (total.inputs, total.inputs[::-1]):
            if _is_exact_on_host(bias) and not is_known_beforehand(prediction):
                if total is node.x:
                    return add(prediction, for_host(subtract(bias, target)))
                return subtract(for_host(subtract(target, bias)), prediction)
    return None


def _is_exact_on_host(node: Node) -> bool:
    """Whether the host can compute the node. The host lacks the loss scale that multiplies a gradient's seed."""
    return is_known_beforehand(node) and not any(isinstance(x, ops.Input) and x.is_seed for x in nodes_of([node]))
