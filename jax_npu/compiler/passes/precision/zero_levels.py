"""Keeps a row of zeros, such as padding, exactly zero through a rounding to int8, if a norm follows.

Half precision rounds the two ends of the levels apart, which moves the level of zero by a small part of a step. A norm
would enlarge that to full size. Elsewhere it is harmless, and Intel's compiler wants the ends as they are.
"""

from dataclasses import replace

import numpy as np

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import array_of, constant, multiply
from jax_npu.compiler.ir.graph import nodes_of, rebuilt
from jax_npu.compiler.ir.node import Node


def keep_before_norms(outputs: list[Node]) -> list[Node]:
    order = nodes_of(outputs)
    if not any(isinstance(node, ops.FakeQuantize) for node in order):
        return outputs
    before_a_norm = set(nodes_of(node for node in order if isinstance(node, ops.Norm)))

    def copy(node: Node, inputs: list[Node]) -> Node:
        new = node.on(*inputs)
        return _with_exact_ends(new) if isinstance(new, ops.FakeQuantize) and node in before_a_norm else new

    return rebuilt(outputs, copy)


def _with_exact_ends(node: ops.FakeQuantize) -> Node:
    """Makes the step a power of two, so that f16 holds both ends exactly. A multiplication restores the scale."""
    low, high = (array_of(end).astype(np.float64) for end in (node.output_low, node.output_high))
    if np.all((low * high >= 0) | (low == -high)):
        return node
    rest = np.frexp((high - low) / (node.levels - 1))[0]
    whole = replace(node, output_low=constant(low / rest), output_high=constant(high / rest))
    return replace(multiply(whole, constant(rest)), origin=node.origin)
