from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import add, elementwise, multiply
from jax_npu.compiler.passes.precision import cross_entropy
from small_graphs import after, assert_prints, assert_unchanged, given


def sign_handling(total, threshold=0):
    is_positive = elementwise(ops.GreaterEqual, total, threshold)
    return ops.Abs(total), ops.Select(is_positive, given(2, 1), given(2, 1))


def gradient_times_weights(classes, axis=1):
    probabilities = ops.Softmax(given(2, classes), (axis,))
    return ops.Matmul(add(multiply(probabilities, given(2, 1)), given(2, classes)), given(classes, 4))


def test_a_sum_of_exponentials_is_taken_to_be_positive():
    magnitude, choice = sign_handling(ops.ReduceSum(ops.Exp(given(2, 8)), (1,)))
    outputs = after(cross_entropy.drop_sign_of_total, magnitude, choice)
    assert_prints(
        outputs,
        """
        %0 = input : f32[2,8]
        %1 = exp %0 : f32[2,8]
        %2 = reduce_sum %1 axes=(1,) : f32[2,1]
        %3 = input : f32[2,1]
        """,
    )
    assert outputs[1].source == choice.on_true.source


def test_another_sum_keeps_its_sign():
    assert_unchanged(cross_entropy.drop_sign_of_total, *sign_handling(ops.ReduceSum(given(2, 8), (1,))))


def test_a_comparison_of_the_sum_with_another_number_stays():
    _, choice = sign_handling(ops.ReduceSum(ops.Exp(given(2, 8)), (1,)), threshold=1)
    assert_unchanged(cross_entropy.drop_sign_of_total, choice)


def test_a_gradient_over_many_classes_is_enlarged_before_the_dot_and_shrunk_after_it():
    # The gain is %13. It meets each row's factor in %14, before the probabilities do.
    assert_prints(
        after("enlarge-cross-entropy", gradient_times_weights(classes=1024)),
        """
        %0 = input : f32[2,1024]
        %1 = softmax %0 axes=(1,) : f32[2,1024]
        %2 = constant 256 : f32[1,1]
        %3 = input : f32[2,1]
        %4 = multiply %1 %3 : f32[2,1024]
        %5 = abs %4 : f32[2,1024]
        %6 = reduce_sum %5 axes=(1,) : f32[2,1]
        %7 = input : f32[2,1024]
        %8 = abs %7 : f32[2,1024]
        %9 = reduce_sum %8 axes=(1,) : f32[2,1]
        %10 = add %6 %9 : f32[2,1]
        %11 = constant 0.015625 : f32[1,1]
        %12 = maximum %10 %11 : f32[2,1]
        %13 = divide %2 %12 : f32[2,1]
        %14 = multiply %13 %3 : f32[2,1]
        %15 = multiply %1 %14 : f32[2,1024]
        %16 = multiply %7 %13 : f32[2,1024]
        %17 = add %15 %16 : f32[2,1024]
        %18 = input : f32[1024,4]
        %19 = matmul %17 %18 is_enlarged=True : f32[2,4]
        %20 = divide %19 %13 : f32[2,4]
        """,
    )


def test_a_gradient_over_few_classes_stays():
    assert_unchanged("enlarge-cross-entropy", gradient_times_weights(classes=1023))


def test_probabilities_along_another_axis_stay():
    assert_unchanged("enlarge-cross-entropy", gradient_times_weights(classes=1024, axis=0))
