from dataclasses import dataclass, replace

import numpy as np
import pytest

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import add, constant, divide, elementwise, subtract
from jax_npu.compiler.ir.graph import Unsupported, nodes_of
from jax_npu.compiler.ir.types import BOOL, F32
from small_graphs import after, assert_prints, assert_unchanged, given

PASS = "bring-masks-into-range"


@dataclass(frozen=True)
class Origin:
    dtype: np.dtype = F32
    is_dot: bool = False


def scores():
    """A value that only the device can compute."""
    return ops.Tanh(given(1, 2))


def shifted_exp(x):
    return ops.Exp(subtract(x, ops.ReduceMax(x, (1,))))


def select(*operands):
    return elementwise(ops.Select, *operands)


def test_the_host_shifts_and_clamps_a_mask_and_flags_the_rows_that_keep_their_scores():
    # %5 is the mask, %10 is 0 in a row that absorbs its scores, and %15 is the mask in range.
    assert_prints(
        after(PASS, shifted_exp(add(scores(), given(1, 2)))),
        """
        %0 = input : f32[1,2]
        %1 = tanh %0 : f32[1,2]
        %2 = constant 3.35544e+07 : f32[1,1]
        %3 = constant 0 : f32[1,1]
        %4 = input : f32[1,2]
        %5 = add %3 %4 : f32[1,2]
        %6 = reduce_max %5 axes=(1,) : f32[1,1]
        %7 = abs %6 : f32[1,1]
        %8 = greater %2 %7 : bool[1,1]
        %9 = to_float %8 : f32[1,1]
        %10 = for_host %9 : f32[1,1]
        %11 = multiply %1 %10 : f32[1,2]
        %12 = subtract %5 %6 : f32[1,2]
        %13 = constant -58953.6 : f32[1,1]
        %14 = maximum %12 %13 : f32[1,2]
        %15 = for_host %14 : f32[1,2]
        %16 = add %11 %15 is_mask=True : f32[1,2]
        %17 = reduce_max %16 axes=(1,) : f32[1,1]
        %18 = subtract %16 %17 : f32[1,2]
        %19 = exp %18 : f32[1,2]
        """,
    )


def test_a_select_with_a_very_low_fill_becomes_a_mask_that_is_added():
    assert_prints(
        after(PASS, shifted_exp(select(constant([[True, False]], BOOL), scores(), -1e9))),
        """
        %0 = input : f32[1,2]
        %1 = tanh %0 : f32[1,2]
        %2 = constant 1 : f32[1,1]
        %3 = multiply %1 %2 : f32[1,2]
        %4 = constant [0,-1e+09] : f32[1,2]
        %5 = add %3 %4 is_mask=True : f32[1,2]
        %6 = reduce_max %5 axes=(1,) : f32[1,1]
        %7 = subtract %5 %6 : f32[1,2]
        %8 = exp %7 : f32[1,2]
        """,
    )


def test_scores_from_the_host_are_shifted_and_clamped_there():
    assert_prints(
        after(PASS, shifted_exp(given(1, 2))),
        """
        %0 = input : f32[1,2]
        %1 = reduce_max %0 axes=(1,) : f32[1,1]
        %2 = subtract %0 %1 : f32[1,2]
        %3 = constant -58953.6 : f32[1,1]
        %4 = maximum %2 %3 : f32[1,2]
        %5 = for_host %4 : f32[1,2]
        %6 = reduce_max %5 axes=(1,) : f32[1,1]
        %7 = subtract %5 %6 : f32[1,2]
        %8 = exp %7 : f32[1,2]
        """,
    )


def test_a_small_bias_is_not_a_mask():
    assert_unchanged(PASS, shifted_exp(add(scores(), constant([[0, -63]]))))


def test_a_select_with_a_small_fill_is_not_a_mask():
    assert_unchanged(PASS, shifted_exp(select(given(1, 2, dtype=BOOL), scores(), -63)))


def test_a_row_whose_peak_has_another_user_stays():
    power = shifted_exp(add(scores(), given(1, 2)))
    assert_unchanged(PASS, power, power.x.y)


def test_a_mask_that_cannot_be_brought_into_range_goes_to_the_host():
    masked = replace(add(scores(), given(1, 2, lowest_fill=-1e9)), origin=Origin())
    with pytest.raises(Unsupported, match="a mask's large values") as refusal:
        after(PASS, masked)
    assert list(refusal.value.culprits) == [masked.origin]


def test_a_large_bias_with_many_values_may_leave_the_region():
    assert_unchanged(PASS, replace(add(ops.Tanh(given(3)), constant([-2000, 0, 1])), origin=Origin()))


@pytest.mark.parametrize("is_discarded", [True, False])
def test_a_softmax_with_where_sums_all_its_terms_only_if_its_empty_rows_are_discarded(is_discarded):
    where = given(1, 2, dtype=BOOL)
    power = shifted_exp(select(where, scores(), -np.inf))
    weights = divide(power, ops.ReduceSum(select(where, power, 0), (1,)))
    outputs = after(PASS, select(where, weights, 0) if is_discarded else weights)
    (terms,) = (node.x for node in nodes_of(outputs) if isinstance(node, ops.ReduceSum))
    assert isinstance(terms, ops.Exp if is_discarded else ops.Select)
