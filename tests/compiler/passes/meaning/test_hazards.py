"""What needs no compiler. tests/conformance/meaning.py gives the same graphs to Intel's."""

import numpy as np
import pytest

from hazards import PAIRS, conv, layer, rotations, weights, with_border
from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import add, concat, multiply, take_ranges
from jax_npu.compiler.ir.graph import nodes_of
from jax_npu.compiler.ir.printer import printed
from jax_npu.compiler.ir.verify import verify
from jax_npu.compiler.passes import meaning
from jax_npu.compiler.passes.meaning import fences, forms
from jax_npu.target import Target
from small_graphs import assert_unchanged, given, leaves_of, values_of


@pytest.mark.parametrize("name", PAIRS)
def test_a_hazard_is_rewritten_exactly(name):
    graph, rival = PAIRS[name]
    verify(kept := meaning.keep([graph], Target("5010")), is_final=True)
    assert printed(kept) != printed([graph])
    leaves = leaves_of([graph, rival])
    (expected,), (actual,), (other,) = (values_of(outputs, leaves) for outputs in ([graph], kept, [rival]))
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5 * np.abs(expected).max())
    assert np.abs(other - expected).max() > 0.01 * np.abs(expected).max()


def test_each_rule_has_a_pair():
    rules = {
        rule.__name__
        for rule in (*forms.RULES, forms.unalign_constant_channels, *fences.HAZARDS, fences.shift_after_table)
    }
    # Reordered factors mean the same but for their range, so no pair can show them.
    assert rules - {name.partition("-")[0] for name in PAIRS} == {"two_small_factors"}


def count_fences(graph, platform="4000"):
    return sum(isinstance(x, ops.Fence) for x in nodes_of(meaning.keep([graph], Target(platform))))


def test_factors_that_keep_a_product_in_range_stay_in_their_order():
    x, root, number = given(8, 256), given(8, 1), given(1, 1)
    assert count_fences(multiply(multiply(x, root), root)) == 1
    assert count_fences(ops.Matmul(multiply(x, number), weights(256, 16))) == 1
    assert count_fences(ops.Matmul(multiply(x, 2**-10), weights(256, 16))) == 1


def test_only_platforms_with_tables_fence_a_shift_after_tanh():
    graph, _ = PAIRS["shift_after_table"]
    assert [count_fences(graph, platform) for platform in ("3720", "4000", "5010", "6010")] == [0, 0, 1, 1]


def space_to_depth(x):
    return concat(
        [take_ranges(x, [range(1), range(3), range(i, 8, 2), range(j, 8, 2)]) for i, j in np.ndindex(2, 2)], 1
    )


ORDINARY = {
    "a batch norm after a biased ReLU": add(multiply(ops.Relu(add(layer(), weights(1, 16, 1, 1))), 2), 1),
    "zeros between a ReLU and a max pool": ops.MaxPool(with_border(ops.Relu(layer())), (3, 3), (2, 2), ((0, 0),) * 2),
    "an exact rotary embedding": rotations("factor")[1],
    "a norm's two factors": multiply(multiply(given(8, 64), given(8, 1)), weights(1, 64)),
    "a scale of queries": ops.Matmul(multiply(given(8, 64), 0.125), given(64, 8)),
    "space to depth": conv(space_to_depth(given(1, 3, 8, 8)), weights(16, 12, 1, 1)),
    "joined branches": ops.Relu(concat([layer(), layer()], 1)),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_form_is_left_alone(name):
    assert_unchanged("keep-meaning", ORDINARY[name])
