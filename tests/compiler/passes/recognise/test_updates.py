from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.types import I32
from jax_npu.compiler.passes.recognise import updates
from small_graphs import after, assert_prints, assert_unchanged, given


def cache():
    """A cache of 3 tokens and 4 features, with one new row."""
    return ops.SetRow(given(3, 4), given(1, 1, dtype=I32), given(1, 4), 0)


def test_a_new_key_gives_one_column_of_the_scores():
    assert_prints(
        after("read-old-caches", ops.Matmul(given(2, 4), ops.Transpose(cache(), (1, 0)))),
        """
        %0 = input : f32[2,4]
        %1 = input : f32[3,4]
        %2 = transpose %1 order=(1, 0) : f32[4,3]
        %3 = matmul %0 %2 : f32[2,3]
        %4 = constant 1 : f32[1,1]
        %5 = constant [0,1,2] : i32[1,3]
        %6 = input : i32[1,1]
        %7 = equal %5 %6 : bool[1,3]
        %8 = to_float %7 : f32[1,3]
        %9 = subtract %4 %8 : f32[1,3]
        %10 = for_host %9 : f32[1,3]
        %11 = multiply %3 %10 : f32[2,3]
        %12 = input : f32[1,4]
        %13 = reshape %12 : f32[4,1]
        %14 = matmul %0 %13 : f32[2,1]
        %15 = for_host %8 : f32[1,3]
        %16 = multiply %14 %15 : f32[2,3]
        %17 = add %11 %16 : f32[2,3]
        """,
    )


def test_a_new_value_is_weighted_apart_from_the_old_ones():
    assert_prints(
        after("read-old-caches", ops.Matmul(given(2, 3), cache())),
        """
        %0 = input : f32[2,3]
        %1 = constant 1 : f32[1,1]
        %2 = constant [0,1,2] : i32[1,3]
        %3 = input : i32[1,1]
        %4 = equal %2 %3 : bool[1,3]
        %5 = to_float %4 : f32[1,3]
        %6 = subtract %1 %5 : f32[1,3]
        %7 = for_host %6 : f32[1,3]
        %8 = multiply %0 %7 : f32[2,3]
        %9 = input : f32[3,4]
        %10 = matmul %8 %9 : f32[2,4]
        %11 = for_host %5 : f32[1,3]
        %12 = multiply %0 %11 : f32[2,3]
        %13 = reduce_sum %12 axes=(1,) : f32[2,1]
        %14 = input : f32[1,4]
        %15 = multiply %13 %14 : f32[2,4]
        %16 = add %10 %15 : f32[2,4]
        """,
    )


def test_a_cache_on_the_left_is_read_as_one_on_the_right_and_transposed():
    (y,) = after("read-old-caches", ops.Matmul(cache(), given(4, 2)))
    assert isinstance(y, ops.Transpose) and isinstance(y.x, ops.Add) and y.shape == (3, 2)


def test_a_cache_that_is_split_into_heads_is_still_read_before_its_update():
    by_head = ops.Transpose(ops.Reshape(cache(), (3, 2, 2)), (1, 0, 2))
    (y,) = after("read-old-caches", ops.Matmul(given(2, 1, 3), by_head))
    assert isinstance(y, ops.Add) and y.shape == (2, 1, 2)


def test_a_cache_times_its_scales_is_a_cache_only_if_both_get_the_same_rows():
    levels = cache()
    for position, is_cache in ((levels.position, True), (ops.Input((1, 1), "another", I32), False)):
        scales = ops.SetRow(given(3, 1), position, given(1, 1), 0)
        assert bool(updates.as_cache(ops.Multiply(levels, scales))) == is_cache


def test_an_update_stays_if_a_reshape_merges_its_axis():
    assert_unchanged(updates.out_of_dot, ops.Matmul(given(5, 6), ops.Reshape(cache(), (6, 2))))


def test_an_update_along_the_batch_stays():
    update = ops.SetRow(given(2, 3, 4), given(1, 1, 1, dtype=I32), given(1, 3, 4), 0)
    assert_unchanged(updates.out_of_dot, ops.Matmul(given(2, 5, 3), update))


def test_any_other_update_of_one_row_becomes_a_blend():
    assert_prints(
        after("blend-other-updates", cache()),
        """
        %0 = input : f32[3,4]
        %1 = constant 1 : f32[1,1]
        %2 = constant [0,1,2] : i32[3,1]
        %3 = input : i32[1,1]
        %4 = equal %2 %3 : bool[3,1]
        %5 = to_float %4 : f32[3,1]
        %6 = subtract %1 %5 : f32[3,1]
        %7 = for_host %6 : f32[3,1]
        %8 = multiply %0 %7 : f32[3,4]
        %9 = input : f32[1,4]
        %10 = for_host %5 : f32[3,1]
        %11 = multiply %9 %10 : f32[3,4]
        %12 = add %8 %11 : f32[3,4]
        """,
    )


def test_an_update_of_several_rows_is_not_blended():
    assert_unchanged(updates.as_blend, ops.Update(given(3, 4), given(2, dtype=I32), given(2, 4), 0))
