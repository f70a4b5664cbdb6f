from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import narrow
from small_graphs import after, assert_prints, assert_unchanged, given


def by_head(cache):
    return ops.Tanh(ops.Transpose(cache, (0, 2, 1, 3)))


def test_each_layer_of_a_stack_is_read_as_it_lies():
    stack = given(2, 5, 3, 4, is_state=True)
    assert_prints(
        after("lay-out-caches", *(by_head(narrow(stack, 0, layer, layer + 1)) for layer in range(2))),
        """
        %0 = input : f32[2,3,5,4]
        %1 = slice %0 ranges=(range(0, 1), range(0, 3), range(0, 5), range(0, 4)) : f32[1,3,5,4]
        %2 = tanh %1 : f32[1,3,5,4]
        %3 = slice %0 ranges=(range(1, 2), range(0, 3), range(0, 5), range(0, 4)) : f32[1,3,5,4]
        %4 = tanh %3 : f32[1,3,5,4]
        """,
    )


def test_a_second_reader_that_wants_the_old_layout_gets_a_transpose():
    cache = given(2, 5, 3, 4, is_state=True)
    first, second = after("lay-out-caches", by_head(cache), ops.Exp(cache))
    assert isinstance(second.x, ops.Transpose) and second.x.x is first.x and second.shape == cache.shape


def test_an_input_without_a_device_copy_keeps_its_transpose():
    assert_unchanged("lay-out-caches", by_head(given(2, 5, 3, 4)))
