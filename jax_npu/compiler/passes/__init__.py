"""Rewrites of a region's graph. They serve the device only: the host always runs the original ops."""

from jax_npu.compiler.graph import Node, rewrite
from jax_npu.compiler.passes import activations, affine, layout, nan, norms, ranges, simplify, softmax, weights


def optimise(outputs: list[Node]) -> list[Node]:
    """The same outputs, followed by any witnesses. Raises Unsupported if the device cannot hold a constant."""
    outputs = nan.assume_finite(outputs)
    outputs = rewrite(outputs, *simplify.RULES)
    outputs = layout.sink_transposes(outputs)
    outputs = rewrite(outputs, *simplify.RULES, *softmax.RULES, *norms.RULES)
    outputs = rewrite(outputs, activations.recognise)
    outputs = rewrite(outputs, *simplify.RULES, simplify.spell_out)
    outputs = rewrite(outputs, *simplify.RULES, *affine.RULES)
    outputs = rewrite(outputs, *simplify.RULES, *weights.RULES)
    ranges.require_half_constants(outputs)
    return nan.add_witnesses(outputs)
