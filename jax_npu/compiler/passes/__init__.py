"""Rewrites of a region's graph. They serve the device only: the host always runs the original ops."""

from jax_npu.compiler.graph import Node, rewrite
from jax_npu.compiler.host_helpers import move_to_host
from jax_npu.compiler.passes import (
    activations,
    affine,
    attention,
    compounds,
    heads,
    layout,
    masks,
    nan,
    norms,
    ranges,
    simplify,
    softmax,
    streams,
    updates,
    upsampling,
    weights,
)


def optimise(outputs: list[Node], limit: float) -> list[Node]:
    """The same outputs, followed by any witnesses. Raises Unsupported if the device cannot hold a constant."""
    outputs = nan.assume_finite(outputs)
    outputs = rewrite(outputs, *simplify.RULES, *upsampling.RULES)
    outputs = rewrite(outputs, *simplify.RULES, heads.transposed_scores)
    outputs = layout.sink_transposes(outputs)
    outputs = rewrite(outputs, *simplify.RULES, layout.into_outer_product, heads.shared_keys)
    outputs = rewrite(outputs, *simplify.RULES, upsampling.after_elementwise, upsampling.scale_after_reshape)
    outputs = rewrite(masks.bring_into_range(outputs, limit), move_to_host)
    outputs = rewrite(outputs, *simplify.RULES, *softmax.RULES, *norms.RULES)
    outputs = compounds.erfc_beside_gelu(rewrite(outputs, activations.recognise))
    outputs = rewrite(outputs, *simplify.RULES, compounds.spell_out, norms.length_without_squares)
    outputs = rewrite(outputs, *simplify.RULES, heads.softmax_by_head, heads.weights_as_they_are)
    outputs = rewrite(outputs, *simplify.RULES, attention.scale_queries)
    outputs = rewrite(outputs, *simplify.RULES, updates.out_of_dot)
    outputs = rewrite(rewrite(outputs, updates.as_blend), move_to_host)
    outputs = _fold_into_weights(outputs)
    outputs = _fold_into_weights(streams.scale_down(outputs))
    outputs = rewrite(outputs, *simplify.RULES, attention.recognise, simplify.transposed_product)
    outputs = rewrite(outputs, layout.into_matmul)
    outputs = norms.hide_near_misses(outputs)
    ranges.require_half_precision_suffices(outputs)
    return nan.add_witnesses(outputs)


def _fold_into_weights(outputs: list[Node]) -> list[Node]:
    """Scales are gathered first, so that each weight is copied once."""
    return rewrite(rewrite(outputs, *simplify.RULES, *affine.RULES), *simplify.RULES, *weights.RULES)
