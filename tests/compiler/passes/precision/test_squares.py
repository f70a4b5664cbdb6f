from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import add, divide, multiply
from jax_npu.compiler.ir.printer import printed
from small_graphs import after, assert_prints, assert_unchanged, given


def mean_square(x):
    return ops.ReduceMean(multiply(x, x), (1,))


def test_a_root_mean_square_is_computed_without_a_square():
    # %10 is the root mean square, %12 the unit, and %14 the root in that unit.
    assert_prints(
        after("keep-squares-in-range", ops.Sqrt(mean_square(given(2, 4)))),
        """
        %0 = input : f32[2,4]
        %1 = abs %0 : f32[2,4]
        %2 = reduce_max %1 axes=(1,) : f32[2,1]
        %3 = constant 6.10352e-05 : f32[1,1]
        %4 = maximum %2 %3 : f32[2,1]
        %5 = divide %0 %4 : f32[2,4]
        %6 = rms_norm %5 axes=(1,) epsilon=1e-37 : f32[2,4]
        %7 = multiply %5 %6 : f32[2,4]
        %8 = reduce_mean %7 axes=(1,) : f32[2,1]
        %9 = abs %8 : f32[2,1]
        %10 = multiply %9 %4 : f32[2,1]
        %11 = constant 6.10352e-05 : f32[1,1]
        %12 = maximum %10 %11 may_round=True : f32[2,1]
        %13 = divide %10 %12 : f32[2,1]
        %14 = abs %13 : f32[2,1]
        %15 = multiply %14 %12 : f32[2,1]
        """,
    )


def test_the_units_of_a_quotient_cancel_and_the_root_of_its_epsilon_is_their_floor():
    x = given(2, 4)
    lines = printed(after("keep-squares-in-range", divide(x, ops.Sqrt(add(mean_square(x), 0.01)))))
    assert lines[11:] == [  # %10 is the root mean square, as above.
        "%11 = constant 0.1 : f32[1,1]",
        "%12 = maximum %10 %11 may_round=True : f32[2,1]",
        "%13 = divide %0 %12 : f32[2,4]",
        "%14 = divide %10 %12 : f32[2,1]",
        "%15 = multiply %14 %14 : f32[2,1]",
        "%16 = constant 0.1 : f32[1,1]",
        "%17 = divide %16 %12 : f32[2,1]",
        "%18 = multiply %17 %17 : f32[2,1]",
        "%19 = add %15 %18 : f32[2,1]",
        "%20 = sqrt %19 : f32[2,1]",
        "%21 = divide %13 %20 : f32[2,4]",
    ]


def test_a_mean_square_under_no_root_stays():
    assert_unchanged("keep-squares-in-range", mean_square(given(2, 4)))


def test_the_root_of_a_mean_of_other_products_stays():
    assert_unchanged("keep-squares-in-range", ops.Sqrt(ops.ReduceMean(multiply(given(2, 4), given(2, 4)), (1,))))
