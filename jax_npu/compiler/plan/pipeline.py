"""The passes over a region's graph, in their order."""

from collections.abc import Callable, Collection
from dataclasses import replace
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
from jax_npu.compiler.passes.hostless import angles, conditions, fills, norm_gains, set_aside_for_host, whole_floats
from jax_npu.compiler.passes.hostless import caches as hostless_caches
from jax_npu.compiler.passes.hostless import nan as hostless_nan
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
from jax_npu.compiler.passes.tune import (
    exported,
    images,
    levels,
    masks_and_projections,
    prompts,
    residents,
    vectors,
    windows,
)
from jax_npu.compiler.plan.host_helpers import move_to_host
from jax_npu.target import Target

Pass = Callable[[list[Node]], list[Node]]

# A shorter model, which reads only the first rows of a KV cache, is made from the region's graph after this pass.
# The masks are inputs by then, so all the region's models take the same ones.
_FORK = "move-row-masks-to-host"
_SPARING_UPDATES = "append-new-rows", "read-old-caches"


def passes(target: Target, normalised: Collection[int] = ()) -> list[tuple[str, Pass]]:
    def for_target(rule: Callable[[Node, Target], Node | None]) -> Rule:
        return lambda node: rule(node, target)

    return [
        # These two are first, since the next pass would answer the tests by which a softmax finds its empty rows.
        ("remove-guards-of-softmax", guards.remove),
        (
            "complete-softmax",
            _with_simplify(attention.divide_softmax_before_values, softmax.from_logsumexp),
        ),
        ("assume-finite", nan.assume_finite),
        ("find-upsampling", _with_simplify(*upsampling.RULES)),
        ("scale-after-caches", _alone(updates.scale_after_dot)),
        # This runs before transposes sink, so that later ops take the layout of the matmul that it makes.
        ("cut-frames", _alone(for_target(windows.frames_by_matmul))),
        # This runs after an einsum's transposes have merged, and before they sink.
        ("untranspose-scores", _with_simplify(heads.transposed_scores)),
        ("sink-transposes", layout.sink_transposes),
        ("share-keys", _with_simplify(layout.into_outer_product, heads.shared_keys)),
        ("sink-upsampling", _with_simplify(upsampling.after_elementwise, upsampling.scale_after_reshape)),
        # Each softmax is still spelled out here, which is the form that the masks are found in.
        ("bring-masks-into-range", partial(masks.bring_into_range, limit=target.input_limit)),
        ("subtract-offsets-first", _with_simplify(offsets.subtract_on_host)),
        ("move-masks-to-host", _alone(move_to_host)),
        ("keep-row-scales-in-range", _with_simplify(row_scales.scale_in_two_steps)),
        ("find-softmax-and-norms", _with_simplify(*softmax.RULES, *norms.RULES)),
        ("keep-zero-levels", zero_levels.keep_before_norms),
        ("find-activations", _alone(activations.recognise)),
        ("spell-out-compounds", _with_simplify(compounds.spell_out, norms.variance_about_the_mean)),
        ("keep-squares-in-range", squares.keep_in_range),
        ("keep-cross-entropy-exact", _with_simplify(*cross_entropy.RULES)),
        ("scale-rows-after-values", _with_simplify(attention.scale_after_values)),
        ("arrange-heads", _with_simplify(heads.split_groups, heads.softmax_by_head, heads.rows_after_values)),
        ("scale-queries", _with_simplify(attention.scale_queries)),
        (
            "append-new-rows",
            _with_simplify(partial(appending.append_new_rows, lowest=masks.lowest_mask(target.input_limit))),
        ),
        ("read-old-caches", _with_simplify(updates.out_of_dot)),
        ("blend-other-updates", _alone(updates.as_blend)),
        ("find-rotary", _with_simplify(*rotary.RULES)),
        ("fold-into-rotary-tables", _with_simplify(tables.scale_tables)),
        ("move-row-masks-to-host", _alone(move_to_host)),
        # Scales are gathered before they fold, so that each weight is copied once.
        ("gather-scales", _with_simplify(*affine.RULES)),
        ("fold-into-weights", _with_simplify(*weights.RULES)),
        ("scale-down-residuals", partial(residuals.scale_down, normalised=normalised)),
        ("gather-residual-scales", _with_simplify(*affine.RULES)),
        ("fold-residual-scales", _with_simplify(*weights.RULES)),
        # This is after folding, since the attention op has no scale: 1 / sqrt(features) is in the weights by now.
        ("find-attention", _with_simplify(attention.recognise, layout.transposed_product)),
        ("drop-unread-rows", _with_simplify(narrowing.before_matmul)),
        ("block-false-norm-fusion", norms.block_false_fusion),
        ("check-ranges", ranges.require_half_precision_suffices),
        ("add-nan-checks", nan.add_nan_checks),
        ("tune-images", _alone(*map(for_target, images.RULES))),
        # Once queries have a dense layer of their own, their scale can fold into its weights.
        ("split-projections", _alone(masks_and_projections.split_projection, *affine.RULES, weights.scale_after)),
        ("mask-by-a-feature", _alone(for_target(masks_and_projections.mask_as_channel))),
        ("fit-windows", _with_simplify(for_target(wide_windows.as_matmul))),
        ("tune-windows", _with_simplify(*windows.rules(target))),
        ("fit-norms-and-attention", _with_simplify(*long_norms.RULES, long_attention.in_blocks)),
        ("pick-experts-in-pieces", _alone(levels.of_experts, for_target(experts.in_pieces))),
        # This is late, since no other rule expects a matmul that swaps its operands.
        ("swap-matmul-operands", _alone(layout.weights_by_rows, layout.into_matmul)),
        ("tune-residents", _alone(levels.of_dense_layer, levels.scales_for_the_result, *residents.rules(target))),
        ("tune-vectors", partial(vectors.tune, target=target)),
        ("lay-out-caches", caches.lay_out),
        ("skip-hidden-keys", _alone(for_target(prompts.skip_hidden_keys))),
        ("attend-group-by-group", _alone(for_target(prompts.group_by_group))),
        ("keep-heads-together", _alone(masks_and_projections.fence_queries)),
        # No pass may simplify after this one, since that would merge its reshapes away.
        ("fit-shapes", _alone(*shapes.RULES)),
        ("keep-meaning", partial(meaning.keep, target=target)),
    ]


def passes_without_a_host(target: Target, splice: Pass, is_quantised: bool) -> list[tuple[str, Pass]]:
    """The passes of an exported model. `splice` joins the graph with the ops that the host would run."""
    usual = dict(passes(target))
    # Weights that are to be quantised stay as they are, so that they get the same integers as in the plugin.
    folds: list[tuple[str, Pass]] = [] if is_quantised else [("fold-norm-gains", norm_gains.fold)]
    sums, heads_as_rows = (partial(rule, target=target) for rule in (exported.sum_as_image, exported.heads_as_rows))
    changed: dict[str, list[tuple[str, Pass]]] = {
        "remove-guards-of-softmax": [("remove-guards-of-softmax", partial(guards.remove, respell=fills.row_totals))],
        "assume-finite": [
            ("drop-tests-of-softplus", _with_simplify(hostless_nan.drop_test_of_softplus)),
            ("set-sines-aside", _with_simplify(angles.set_sine_aside)),
        ],
        "bring-masks-into-range": [
            ("bring-masks-into-range", partial(masks.bring_into_range, limit=target.input_limit, shift=fills.shifted))
        ],
        "subtract-offsets-first": [("simplify-masks", _with_simplify())],
        "move-masks-to-host": [("set-masks-aside", _alone(set_aside_for_host))],
        **{name: [(name, partial(hostless_caches.unless_returned, usual[name]))] for name in _SPARING_UPDATES},
        "blend-other-updates": [("write-other-updates", _alone(hostless_caches.as_select))],
        "move-row-masks-to-host": [("set-row-masks-aside", _alone(set_aside_for_host))],
        "check-ranges": [
            ("check-ranges", partial(ranges.require_half_precision_suffices, has_host=False)),
            ("keep-divisors-above-zero", _alone(ranges.keep_above_zero)),
        ],
        "add-nan-checks": [],
        "tune-vectors": [
            *folds,
            ("tune-vectors", usual["tune-vectors"]),
            ("tune-exported", _alone(exported.flag_before_heads, heads_as_rows, sums)),
        ],
        "fit-shapes": [
            ("splice", splice),
            ("reduce-angles", angles.reduce_angles),
            ("keep-floats-whole", _alone(whole_floats.in_integers)),
            ("simplify-exact-ops", _alone(*simplify.FOR_ANY_TYPE, *hostless_caches.RULES, *conditions.RULES)),
            ("keep-nan", hostless_nan.keep_after_last_layer),
            ("spell-out-tests", _alone(hostless_nan.spell_out_test)),
            ("pool-by-matmul", _alone(exported.pooling_as_matmul)),
            ("fit-shapes", usual["fit-shapes"]),
        ],
        # The model may run on any platform, so it gets the fences of one that has all the hazards.
        "keep-meaning": [("keep-meaning", partial(meaning.keep, target=replace(target, platform="5010")))],
    }
    return [step for name, run in usual.items() for step in changed.get(name, [(name, run)])]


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


def _alone(*rules: Rule) -> Pass:
    return lambda outputs: rewrite(outputs, *rules)


def _with_simplify(*rules: Rule) -> Pass:
    return _alone(*simplify.RULES, *rules)
