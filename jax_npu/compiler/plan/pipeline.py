"""The passes over a region's graph, in their order."""

from collections.abc import Callable, Collection
from functools import partial

from jax_npu import config
from jax_npu.compiler.crashes import falling_back_on_a_crash
from jax_npu.compiler.ir.graph import Rule, rewrite
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.ops import InUnits
from jax_npu.compiler.ir.printer import printed
from jax_npu.compiler.ir.verify import verify
from jax_npu.compiler.passes import meaning
from jax_npu.compiler.passes.fit import experts, long_attention, long_norms, shapes, wide_windows
from jax_npu.compiler.passes.fold import affine, tables, weights
from jax_npu.compiler.passes.normalise import caches, compounds, layout, narrowing, simplify, upsampling
from jax_npu.compiler.passes.precision import (
    cross_entropy,
    guards,
    masks,
    nan,
    offsets,
    ranges,
    residuals,
    row_scales,
    squares,
    zero_levels,
)
from jax_npu.compiler.passes.recognise import activations, appending, attention, heads, norms, rotary, softmax, updates
from jax_npu.compiler.passes.tune import images, levels, masks_and_projections, prompts, residents, vectors, windows
from jax_npu.compiler.plan.host_helpers import move_to_host
from jax_npu.target import Target

Pass = Callable[[list[Node]], list[Node]]

# A shorter model, which reads only the first rows of a KV cache, is made from the region's graph after this pass.
# The masks are inputs by then, so all the region's models take the same ones.
_FORK = "move-row-masks-to-host"


def passes(target: Target, normalised: Collection[int] = ()) -> list[tuple[str, Pass]]:
    def for_target(rule: Callable[[Node, Target], Node | None]) -> Rule:
        return lambda node: rule(node, target)

    return [
        # These two are first, since the next pass would answer the tests by which a softmax finds its empty rows.
        ("remove-guards-of-softmax", guards.remove),
        (
            "complete-softmax",
            with_simplify(attention.divide_softmax_before_values, softmax.from_logsumexp),
        ),
        ("assume-finite", nan.assume_finite),
        ("find-upsampling", with_simplify(*upsampling.RULES)),
        ("scale-after-caches", alone(updates.scale_after_dot)),
        # This runs before transposes sink, so that later ops take the layout of the matmul that it makes.
        ("cut-frames", alone(for_target(windows.frames_by_matmul))),
        # This runs after an einsum's transposes have merged, and before they sink.
        ("untranspose-scores", with_simplify(heads.transposed_scores)),
        ("sink-transposes", layout.sink_transposes),
        ("share-keys", with_simplify(layout.into_outer_product, heads.shared_keys)),
        ("sink-upsampling", with_simplify(upsampling.after_elementwise, upsampling.scale_after_reshape)),
        # Each softmax is still spelled out here, which is the form that the masks are found in.
        ("bring-masks-into-range", partial(masks.bring_into_range, limit=target.input_limit)),
        ("subtract-offsets-first", with_simplify(offsets.subtract_on_host)),
        ("move-masks-to-host", alone(move_to_host)),
        ("keep-row-scales-in-range", with_simplify(row_scales.scale_in_two_steps)),
        ("find-softmax-and-norms", with_simplify(*softmax.RULES, *norms.RULES)),
        ("keep-zero-levels", zero_levels.keep_before_norms),
        ("find-activations", alone(activations.recognise)),
        ("spell-out-compounds", with_simplify(compounds.spell_out, norms.variance_about_the_mean)),
        ("keep-squares-in-range", squares.keep_in_range),
        ("keep-cross-entropy-exact", with_simplify(*cross_entropy.RULES)),
        ("scale-rows-after-values", with_simplify(attention.scale_after_values)),
        ("arrange-heads", with_simplify(heads.split_groups, heads.softmax_by_head, heads.rows_after_values)),
        ("scale-queries", with_simplify(attention.scale_queries)),
        (
            "append-new-rows",
            with_simplify(partial(appending.append_new_rows, lowest=masks.lowest_mask(target.input_limit))),
        ),
        ("read-old-caches", with_simplify(updates.out_of_dot)),
        ("blend-other-updates", alone(updates.as_blend)),
        ("find-rotary", with_simplify(*rotary.RULES)),
        ("fold-into-rotary-tables", with_simplify(tables.scale_tables)),
        ("move-row-masks-to-host", alone(move_to_host)),
        # Scales are gathered before they fold, so that each weight is copied once.
        ("gather-scales", with_simplify(*affine.RULES)),
        ("fold-into-weights", with_simplify(*weights.RULES)),
        ("scale-down-residuals", partial(residuals.scale_down, normalised=normalised)),
        ("gather-residual-scales", with_simplify(*affine.RULES)),
        ("fold-residual-scales", with_simplify(*weights.RULES)),
        # This is after folding, since the attention op has no scale: 1 / sqrt(features) is in the weights by now.
        ("find-attention", with_simplify(attention.recognise, layout.transposed_product)),
        ("drop-unread-rows", with_simplify(narrowing.before_matmul)),
        ("block-false-norm-fusion", norms.block_false_fusion),
        ("check-ranges", ranges.require_half_precision_suffices),
        ("add-nan-checks", nan.add_nan_checks),
        ("tune-images", alone(*map(for_target, images.RULES))),
        # Once queries have a dense layer of their own, their scale can fold into its weights.
        ("split-projections", alone(masks_and_projections.split_projection, *affine.RULES, weights.scale_after)),
        ("mask-by-a-feature", alone(for_target(masks_and_projections.mask_as_channel))),
        ("fit-windows", with_simplify(for_target(wide_windows.as_matmul))),
        ("tune-windows", with_simplify(*windows.rules(target))),
        ("fit-norms-and-attention", with_simplify(*long_norms.RULES, long_attention.in_blocks)),
        ("pick-experts-in-pieces", alone(levels.of_experts, for_target(experts.in_pieces))),
        # This is late, since no other rule expects a matmul that swaps its operands.
        ("swap-matmul-operands", alone(layout.weights_by_rows, layout.into_matmul)),
        ("tune-residents", alone(levels.of_dense_layer, levels.scales_for_the_result, *residents.rules(target))),
        ("tune-vectors", partial(vectors.tune, target=target)),
        ("lay-out-caches", caches.lay_out),
        ("skip-hidden-keys", alone(for_target(prompts.skip_hidden_keys))),
        ("attend-group-by-group", alone(for_target(prompts.group_by_group))),
        ("keep-heads-together", alone(masks_and_projections.fence_queries)),
        # No pass may simplify after this one, since that would merge its reshapes away.
        ("fit-shapes", alone(*shapes.RULES)),
        ("keep-meaning", partial(meaning.keep, target=target)),
    ]


def optimise(
    outputs: list[Node], target: Target, normalised: Collection[int], from_the_fork: bool = False
) -> tuple[list[Node], list[str], list[Node]]:
    """Returns the outputs and any NaN checks, the text after each pass if that is dumped, and the graph at the fork.

    `normalised` numbers the outputs that a norm on the host reads. A graph `from_the_fork` skips the passes before it.
    Raises Unsupported if the device cannot hold some value.
    """
    steps = passes(target, normalised)
    return run_passes(steps[[name for name, _ in steps].index(_FORK) + 1 :] if from_the_fork else steps, outputs)


def run_passes(steps: list[tuple[str, Pass]], outputs: list[Node]) -> tuple[list[Node], list[str], list[Node]]:
    is_debugged = config.DEBUG.get()
    history, text, fork = list[str](), list[str](), outputs
    steps = [("lower", list), *steps]
    for name, run in steps:
        with falling_back_on_a_crash(f"the pass {name}", graph=text):
            outputs = run(outputs)
            if is_debugged:
                verify(outputs, is_final=name == steps[-1][0])
        if is_debugged and config.DUMP_DIR.get():
            before, text = text, printed(outputs)
            history += [f"# after {name}", *(["unchanged"] if text == before else text), ""]
        fork = outputs if name == _FORK else fork
    return outputs, history, fork


def without_units(outputs: list[Node], results: int) -> tuple[list[Node], list[float]]:
    """Takes off each InUnits note. Also returns the units of the first `results` outputs; the rest are NaN checks."""
    units = [x.unit if isinstance(x, InUnits) else 1.0 for x in outputs[:results]]
    return [x.x if isinstance(x, InUnits) else x for x in outputs], units


def alone(*rules: Rule) -> Pass:
    return lambda outputs: rewrite(outputs, *rules)


def with_simplify(*rules: Rule) -> Pass:
    return alone(*simplify.RULES, *rules)
