from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import add, elementwise, multiply
from jax_npu.compiler.passes.precision import cross_entropy
from small_graphs import after, assert_prints, assert_unchanged, given


def sign_handling(total, threshold=0):
    is_positive = elementwise(ops.GreaterEqual, total, threshold)
    return ops.Abs(total), ops.Select(is_positive, given(2, 1), given(2, 1))


def gradient(weight, labels):
    return add(multiply(ops.Softmax(given(2, 8), (1,)), weight), labels)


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


def test_the_likeliest_class_gets_what_the_others_leave():
    assert_prints(
        after(cross_entropy.subtract_labels_first, gradient(given(2, 1, is_seed=True), given(2, 8, is_seed=True))),
        """
        %0 = input : f32[2,8]
        %1 = log_softmax %0 axes=(1,) : f32[2,8]
        %2 = constant -0.5 : f32[1,1]
        %3 = greater %1 %2 : bool[2,8]
        %4 = input : f32[2,8]
        %5 = constant 1 : f32[1,1]
        %6 = input : f32[2,1]
        %7 = multiply %5 %6 : f32[2,1]
        %8 = add %4 %7 : f32[2,8]
        %9 = constant 0 : f32[1,1]
        %10 = constant 0.5 : f32[1,1]
        %11 = multiply %1 %10 : f32[2,8]
        %12 = exp %11 : f32[2,8]
        %13 = multiply %12 %7 : f32[2,8]
        %14 = multiply %13 %12 : f32[2,8]
        %15 = select %3 %9 %14 : f32[2,8]
        %16 = reduce_sum %15 axes=(1,) : f32[2,1]
        %17 = subtract %8 %16 : f32[2,8]
        %18 = add %4 %15 : f32[2,8]
        %19 = select %3 %17 %18 : f32[2,8]
        """,
    )


def test_a_sum_with_a_softmax_that_is_no_gradient_of_a_loss_stays():
    rule, seed = cross_entropy.subtract_labels_first, given(2, 1, is_seed=True)
    assert_unchanged(rule, gradient(given(2, 1), given(2, 8)))
    assert_unchanged(rule, gradient(given(2, 8, is_seed=True), given(2, 8)))  # The weight varies along the row.
    assert_unchanged(rule, gradient(seed, ops.Matmul(given(2, 4), given(4, 8))))  # As in attention's gradient.
