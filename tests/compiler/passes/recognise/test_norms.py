from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import add, divide, elementwise, multiply, reshape, subtract
from jax_npu.compiler.ir.graph import nodes_of
from jax_npu.compiler.passes.recognise import norms
from small_graphs import after, assert_prints, assert_unchanged, given


def mean(x, axis=1):
    return ops.ReduceMean(x, (axis,))


def square(x):
    return multiply(x, x)


def root(variance):
    return ops.Sqrt(add(variance, 0.001))


def flax_group_norm(x, repeat):
    """Normalises x of shape (1, 6) in two groups. `repeat` spreads a statistic of each group over the channels."""
    groups = reshape(x, (2, 3))
    deviation = root(mean(square(subtract(groups, mean(groups)))))
    return divide(subtract(x, repeat(mean(groups))), repeat(deviation))


def test_a_value_over_its_root_mean_square_becomes_an_rms_norm():
    x = given(2, 8)
    assert_prints(
        after("find-softmax-and-norms", divide(x, root(mean(square(x))))),
        """
        %0 = input : f32[2,8]
        %1 = rms_norm %0 axes=(1,) epsilon=0.001 : f32[2,8]
        """,
    )


def test_a_centred_value_over_its_deviation_becomes_a_layer_norm_however_the_variance_is_spelled():
    x = given(2, 8)
    centred = subtract(x, mean(x))
    for variance in (mean(square(centred)), subtract(mean(square(x)), square(mean(x)))):
        assert_prints(
            after("find-softmax-and-norms", divide(centred, root(variance))),
            """
            %0 = input : f32[2,8]
            %1 = layer_norm %0 axes=(1,) epsilon=0.001 : f32[2,8]
            """,
        )


def test_an_epsilon_outside_the_root_is_not_given_to_the_devices_norm():
    x = given(2, 8)
    centred = subtract(x, mean(x))
    outputs = after("find-softmax-and-norms", divide(centred, add(ops.Sqrt(mean(square(centred))), 0.001)))
    assert [node.epsilon for node in nodes_of(outputs) if isinstance(node, ops.Norm)] == [1e-37]


def test_a_unit_vector_with_a_tiny_floor_becomes_a_scaled_rms_norm():
    x = given(2, 4)
    length = ops.Sqrt(ops.ReduceSum(square(x), (1,)))
    assert_prints(
        after(norms.norm, divide(x, elementwise(ops.Maximum, length, 1e-12))),
        """
        %0 = input : f32[2,4]
        %1 = rms_norm %0 axes=(1,) epsilon=2.5e-25 : f32[2,4]
        %2 = constant 0.5 : f32[1,1]
        %3 = multiply %1 %2 : f32[2,4]
        """,
    )


def test_a_norm_without_an_epsilon_still_gives_nan_for_a_row_of_zeros():
    x = given(2, 8)
    assert_prints(
        after("find-softmax-and-norms", divide(x, ops.Sqrt(mean(square(x))))),
        """
        %0 = input : f32[2,8]
        %1 = abs %0 : f32[2,8]
        %2 = reduce_max %1 axes=(1,) : f32[2,1]
        %3 = constant 6.10352e-05 : f32[1,1]
        %4 = maximum %2 %3 : f32[2,1]
        %5 = divide %0 %4 : f32[2,8]
        %6 = rms_norm %5 axes=(1,) epsilon=1e-37 : f32[2,8]
        %7 = divide %2 %2 : f32[2,1]
        %8 = multiply %6 %7 : f32[2,8]
        """,
    )


def test_a_value_over_the_root_mean_square_of_another_stays():
    assert_unchanged(norms.norm, divide(given(2, 8), root(mean(square(given(2, 8))))))


def test_a_norm_with_two_epsilons_stays():
    x = given(2, 8)
    assert_unchanged(norms.norm, divide(x, add(root(mean(square(x))), 0.001)))


def test_a_mean_that_is_folded_into_the_bias_is_subtracted_first():
    x, scale, bias = given(2, 8), given(2, 1), given(1, 8)
    assert_prints(
        after(norms.centre_first, add(multiply(x, scale), subtract(bias, multiply(mean(x), scale)))),
        """
        %0 = input : f32[2,8]
        %1 = reduce_mean %0 axes=(1,) : f32[2,1]
        %2 = subtract %0 %1 : f32[2,8]
        %3 = input : f32[2,1]
        %4 = multiply %2 %3 : f32[2,8]
        %5 = input : f32[1,8]
        %6 = add %4 %5 : f32[2,8]
        """,
    )


def test_a_mean_with_a_scale_of_its_own_stays():
    x = given(2, 8)
    assert_unchanged(norms.centre_first, subtract(multiply(x, given(2, 1)), multiply(mean(x), given(2, 1))))


def test_statistics_that_are_repeated_for_their_groups_become_a_layer_norm_of_each_group():
    y = flax_group_norm(given(1, 6), lambda statistic: ops.Upsample(reshape(statistic, (1, 2)), (1, 6)))
    assert_prints(
        after("find-softmax-and-norms", y),
        """
        %0 = input : f32[1,6]
        %1 = reshape %0 : f32[1,2,3]
        %2 = layer_norm %1 axes=(2,) epsilon=0.001 : f32[1,2,3]
        %3 = reshape %2 : f32[1,6]
        """,
    )


def test_statistics_that_are_repeated_for_other_channels_stay():
    def alternating(statistic):
        return reshape(ops.Transpose(ops.Upsample(statistic, (2, 3)), (1, 0)), (1, 6))

    assert_unchanged(norms.group_norm, flax_group_norm(given(1, 6), alternating))


def test_a_variance_that_cancels_is_taken_about_the_mean():
    x = given(2, 8)
    assert_prints(
        after("spell-out-compounds", subtract(mean(square(x)), square(mean(x)))),
        """
        %0 = input : f32[2,8]
        %1 = reduce_mean %0 axes=(1,) : f32[2,1]
        %2 = subtract %0 %1 : f32[2,8]
        %3 = multiply %2 %2 : f32[2,8]
        %4 = reduce_mean %3 axes=(1,) : f32[2,1]
        """,
    )


def test_a_difference_of_means_along_different_axes_stays():
    x = given(2, 8)
    assert_unchanged(norms.variance_about_the_mean, subtract(mean(square(x)), square(mean(x, axis=0))))


def test_a_value_with_two_means_is_centred_the_other_way_round():
    x = given(2, 8)
    assert_prints(
        after("block-false-norm-fusion", subtract(x, mean(x)), mean(x, axis=0)),
        """
        %0 = input : f32[2,8]
        %1 = reduce_mean %0 axes=(1,) : f32[2,1]
        %2 = subtract %1 %0 : f32[2,8]
        %3 = constant -1 : f32[1,1]
        %4 = multiply %2 %3 : f32[2,8]
        %5 = reduce_mean %0 axes=(0,) : f32[1,8]
        """,
    )


def test_a_value_with_one_mean_is_centred_as_written():
    x = given(2, 8)
    assert_unchanged("block-false-norm-fusion", subtract(x, mean(x)))
