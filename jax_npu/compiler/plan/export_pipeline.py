"""The passes over an exported model's graph: those of a region, with a stand-in for each that leans on the host."""

from dataclasses import replace
from functools import partial

from jax_npu.compiler.passes import meaning
from jax_npu.compiler.passes.fold import norm_gains
from jax_npu.compiler.passes.hostless import angles, caches, cpu_device, integer_floats, nan, set_aside_for_host
from jax_npu.compiler.passes.hostless.masks import fills
from jax_npu.compiler.passes.normalise import simplify
from jax_npu.compiler.passes.precision import guards, masks, ranges
from jax_npu.compiler.passes.tune import booleans, exported
from jax_npu.compiler.plan.pipeline import Pass, alone, passes, with_simplify
from jax_npu.target import Target

_SPARING_UPDATES = "append-new-rows", "read-old-caches"
_WITH_EVERY_HAZARD = "5010"  # The model may run on any platform, so it gets the fences that this one needs.


def passes_without_a_host(target: Target, splice: Pass, is_quantised: bool) -> list[tuple[str, Pass]]:
    """`splice` joins the graph with the ops that the host would run."""
    usual = dict(passes(target))
    # Weights that are to be quantised stay as they are, so that they get the same integers as in the plugin.
    folds: list[tuple[str, Pass]] = [] if is_quantised else [("fold-norm-gains", norm_gains.fold)]
    sums, wide_head = (partial(rule, target=target) for rule in (exported.sum_as_image, exported.as_one_wide_head))
    changed: dict[str, list[tuple[str, Pass]]] = {
        "remove-guards-of-softmax": [("remove-guards-of-softmax", partial(guards.remove, respell=fills.row_totals))],
        "assume-finite": [
            ("drop-tests-of-softplus", with_simplify(nan.drop_test_of_softplus)),
            ("set-sines-aside", with_simplify(angles.set_sine_aside)),
        ],
        "bring-masks-into-range": [
            ("bring-masks-into-range", partial(masks.bring_into_range, limit=target.input_limit, shift=fills.shifted))
        ],
        "subtract-offsets-first": [("simplify-masks", with_simplify())],
        "move-masks-to-host": [("set-masks-aside", alone(set_aside_for_host))],
        **{name: [(name, partial(caches.unless_returned, usual[name]))] for name in _SPARING_UPDATES},
        "blend-other-updates": [("write-other-updates", alone(caches.as_select))],
        "move-row-masks-to-host": [("set-row-masks-aside", alone(set_aside_for_host))],
        "check-ranges": [
            ("check-ranges", partial(ranges.require_half_precision_suffices, has_host=False)),
            ("keep-divisors-above-zero", alone(ranges.keep_above_zero)),
        ],
        "add-nan-checks": [],
        "tune-vectors": [
            *folds,
            ("tune-vectors", usual["tune-vectors"]),
            ("tune-exported", alone(exported.flag_before_heads, wide_head, sums)),
        ],
        "fit-shapes": [
            ("splice", splice),
            ("reduce-angles", angles.reduce_angles),
            ("keep-floats-whole", alone(integer_floats.in_integers)),
            ("simplify-exact-ops", alone(*simplify.FOR_ANY_TYPE, *caches.RULES, *booleans.RULES)),
            ("keep-nan", nan.keep_after_last_layer),
            ("spell-out-tests", alone(nan.spell_out_test)),
            ("pool-by-matmul", alone(exported.pooling_as_matmul)),
            ("fit-shapes", usual["fit-shapes"]),
        ],
        "keep-meaning": [
            ("keep-meaning", partial(meaning.keep, target=replace(target, platform=_WITH_EVERY_HAZARD))),
            ("keep-transposes-apart", cpu_device.keep_transposes_apart),
        ],
    }
    assert changed.keys() <= usual.keys()
    return [step for name, run in usual.items() for step in changed.get(name, [(name, run)])]
