"""Chooses, among equal forms, the one that Intel's schedule for the platform runs soonest.

docs/performance.md gives each form's estimates.
"""

from collections.abc import Callable
from functools import partial

from jax_npu.compiler.ir.graph import Rule, rewrite
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.passes.fold import affine, weights
from jax_npu.compiler.passes.tune import attention, images
from jax_npu.target import Target


def passes(target: Target) -> list[tuple[str, Callable[[list[Node]], list[Node]]]]:
    rules: list[Rule] = [
        images.pixels_as_channels,
        attention.split_projection,
        *affine.RULES,  # These two fold the scale of the queries into the weights that have been split off.
        weights.scale_after,
        partial(attention.mask_as_channel, fewest_tokens=512 if target.platform == "4000" else 128),
    ]
    if target.platform == "3720":
        rules.append(images.mean_by_axis)
    return [("tune-for-the-platform", lambda outputs: rewrite(outputs, *rules))]
