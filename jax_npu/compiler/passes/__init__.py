"""Rewrites of a region's graph. They serve the device only: the host always runs the original ops."""

from jax_npu.compiler.graph import Node, Rule, faults_left_to_the_host, rewrite
from jax_npu.compiler.host_helpers import move_to_host
from jax_npu.compiler.passes import (
    activations,
    affine,
    attention,
    compounds,
    cross_entropy,
    heads,
    layout,
    masks,
    nan,
    norms,
    ranges,
    simplify,
    softmax,
    squares,
    streams,
    updates,
    upsampling,
    weights,
)


@faults_left_to_the_host()
def optimise(outputs: list[Node], limit: float) -> list[Node]:
    """The same outputs, followed by any witnesses. Raises Unsupported if the device cannot hold a constant."""
    outputs = _normalise(nan.assume_finite(outputs))
    outputs = rewrite(masks.bring_into_range(outputs, limit), move_to_host)  # While each softmax is still spelled out.
    outputs = _recognise_functions(outputs)
    outputs = _arrange_attention(outputs)
    outputs = _fold_into_weights(streams.scale_down(_fold_into_weights(outputs)))
    outputs = _apply(outputs, attention.recognise, layout.transposed_product)  # Once the queries' scale has folded.
    outputs = norms.hide_near_misses(outputs)
    ranges.require_half_precision_suffices(outputs)
    # Last, since no other rule expects a matmul that swaps its operands.
    return rewrite(nan.add_witnesses(outputs), layout.into_matmul)


def _apply(outputs: list[Node], *rules: Rule) -> list[Node]:
    return rewrite(outputs, *simplify.RULES, *rules)


def _normalise(outputs: list[Node]) -> list[Node]:
    outputs = _apply(outputs, *upsampling.RULES)
    outputs = _apply(outputs, heads.transposed_scores)  # After an einsum's transposes have merged; before they sink.
    outputs = _apply(layout.sink_transposes(outputs), layout.into_outer_product, heads.shared_keys)
    return _apply(outputs, upsampling.after_elementwise, upsampling.scale_after_reshape)


def _recognise_functions(outputs: list[Node]) -> list[Node]:
    outputs = _apply(outputs, *softmax.RULES, *norms.RULES)
    outputs = rewrite(outputs, activations.recognise)
    outputs = _apply(outputs, compounds.spell_out, norms.variance_about_the_mean)  # What was no part of the above.
    return _apply(squares.keep_in_range(outputs), *cross_entropy.RULES)


def _arrange_attention(outputs: list[Node]) -> list[Node]:
    outputs = _apply(outputs, heads.softmax_by_head, heads.rows_after_values)
    outputs = _apply(_apply(outputs, attention.scale_queries), updates.out_of_dot)
    return rewrite(rewrite(outputs, updates.as_blend), move_to_host)


def _fold_into_weights(outputs: list[Node]) -> list[Node]:
    """Scales are gathered first, so that each weight is copied once."""
    return _apply(_apply(outputs, *affine.RULES), *weights.RULES)
