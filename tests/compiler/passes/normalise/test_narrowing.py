from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import narrow
from small_graphs import after, assert_prints, assert_unchanged, given, resident_weights


def layer():
    return ops.Matmul(given(5, 4), resident_weights(4, 6))


def test_the_last_row_is_picked_before_the_layer():
    assert_prints(
        after("drop-unread-rows", narrow(ops.Tanh(layer()), 0, 4, 5)),
        """
        %0 = input : f32[5,4]
        %1 = slice %0 ranges=(range(4, 5), range(0, 4)) : f32[1,4]
        %2 = resident strides=(6, 1) : f32[4,6]
        %3 = matmul %1 %2 : f32[1,6]
        %4 = tanh %3 : f32[1,6]
        """,
    )


def test_rows_that_a_softmax_mixes_or_that_are_read_elsewhere_stay():
    assert_unchanged("drop-unread-rows", narrow(ops.Softmax(layer(), (0,)), 0, 4, 5))
    assert_unchanged("drop-unread-rows", narrow(whole := layer(), 0, 4, 5), whole)
