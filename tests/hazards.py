"""Pairs of graphs that differ in meaning, and that some release of Intel's compiler turns into the same blob.

The first of a pair is the one that it gets wrong. Each is named after the rule in passes/meaning that mends it.
"""

import numpy as np

from jax_npu.compiler.ir import integer_builders, ops
from jax_npu.compiler.ir.builders import (
    add,
    concat,
    divide,
    elementwise,
    multiply,
    narrow,
    pad,
    reshape,
    take_ranges,
    transpose,
)
from jax_npu.compiler.ir.hostless_ops import FromInteger
from jax_npu.compiler.ir.types import I32
from small_graphs import given
from support import normal

NO_PADS, BORDER = ((0, 0), (0, 0)), ((1, 1), (1, 1))


def weights(*shape, seed=0):
    return ops.Constant(normal(*shape, seed=seed, scale=0.25))


def conv(x, kernel, groups=1):
    return ops.Convolution(x, kernel, groups, tuple((n // 2, n // 2) for n in kernel.shape[2:]), (1, 1), (1, 1))


def layer(channels=16):
    return conv(given(1, channels, 8, 8), weights(channels, channels, 1, 1))


def both_orders(first, second, x):
    return second(first(x)), first(second(x))


def clamp(x):
    return ops.Clamp(x, -1.0, 0.7)


def shift(x):
    return add(x, weights(1, 16, 1, 1))


def with_border(x):
    return pad(x, [*NO_PADS, *BORDER])


def divisors(shape, root=lambda x: x, before=ops.Tanh):
    a, b = ops.Tanh(given(1, 64, 64)), multiply(before(given(*shape)), 2e-4)
    return divide(a, root(b)), divide(a, root(ops.Clamp(b, 1e-4, 65504.0)))


def near_norms(variant):
    x, other = given(1, 8, 64), given(1, 8, 1)
    total = add(ops.ReduceSum(multiply(x, x), (2,)), 1e-5)
    if variant == "order":
        return divide(ops.Sqrt(total), x), divide(x, ops.Sqrt(total))
    if variant == "sum":
        return tuple(divide(x, ops.Sqrt(add(total, f(other)))) for f in (ops.Exp, ops.Sigmoid))
    return tuple(divide(x, ops.Sqrt(add(ops.ReduceMean(elementwise(ops.Power, x, n), (2,)), 1e-5))) for n in (4, 6))


def powers():
    x = add(ops.Sigmoid(given(8, 64)), 0.5)
    return tuple(elementwise(ops.Power, x, n) for n in (-2, -3))


def long_sums():
    total = reshape(ops.ReduceSum(ops.Tanh(given(1, 16, 256, 256)), (2, 3)), (1, 16))
    return tuple(ops.Matmul(total, ops.Constant(factor * weights(16, 16).value / 64)) for factor in (1, 2))


def counted_sums():
    total = reshape(ops.ReduceSum(multiply(given(1, 16, 128, 128), 2**-10), (2, 3)), (1, 16))
    return tuple(ops.Matmul(total, ops.Constant(factor * np.sign(weights(16, 16).value))) for factor in (8, 16))


def whole_norms():
    x = given(512)
    return tuple(ops.RmsNorm(x, (0,), epsilon) for epsilon in (0.5, 1e-6))


def running_maxima():
    x = given(1, 16, 1, 32)
    zeros_first = concat([ops.Constant(np.zeros((1, 16, 1, 1), np.float32)), x], 3)
    return tuple(ops.MaxPool(y, (1, 4), (1, 1), ((0, 0), (low, 0))) for y, low in ((x, 3), (zeros_first, 2)))


def lone_windows():
    x = given(1, 16, 1, 3)
    return tuple(ops.MaxPool(x, (1, window), (1, 2), NO_PADS) for window in (2, 3))


def constant_channels(count):
    y, ones = narrow(layer(32), 1, 0, 32 - count), ops.Constant(np.ones((1, count, 8, 8), np.float32))
    return tuple(conv(concat(parts, 1), weights(32, 32, 1, 1)) for parts in ([ones, y], [y, ones]))


def padded_channels():
    y = conv(given(1, 32, 8, 8), weights(24, 32, 1, 1))
    return tuple(conv(pad(y, [(0, 0), both, *NO_PADS]), weights(32, 32, 1, 1)) for both in ((8, 0), (0, 8)))


def rotations(variant):
    q, cos, sin = ops.Tanh(given(1, 4, 32, 16)), given(1, 1, 32, 16), given(1, 1, 32, 16)

    def turned(factor=-1, start=8):
        return multiply(concat([multiply(narrow(q, 3, start, start + 8), factor), narrow(q, 3, 0, 8)], 3), sin)

    if variant == "cosine":
        return tuple(add(multiply(f(cos), q), turned()) for f in (ops.Cos, ops.Tanh))
    return add(multiply(q, cos), turned(2) if variant == "factor" else turned(start=4)), add(multiply(q, cos), turned())


def rotations_of_pairs():
    q, cos, sin = ops.Tanh(given(1, 4, 32, 16)), given(1, 1, 32, 16), given(1, 1, 32, 16)

    def turned(factor):
        halves = multiply(narrow(q, 3, 1, 16, 2), factor), narrow(q, 3, 0, 15, 2)
        return multiply(reshape(concat([reshape(x, (*x.shape, 1)) for x in halves], 4), q.shape), sin)

    return tuple(add(multiply(q, cos), turned(factor)) for factor in (2, -1))


def nested_concats():
    inner, last = transpose(concat([layer(), given(1, 16, 8, 8)], 1), (0, 1, 3, 2)), given(1, 32, 8, 8)
    return ops.Relu(concat([inner, last], 2)), concat([ops.Relu(inner), last], 2)


def reshaped_biases():
    x = reshape(ops.Sigmoid(given(1, 16, 4, 4)), (1, 1, 16, 16))
    return tuple(add(x, reshape(weights(16), shape)) for shape in ((1, 1, 1, 16), (1, 1, 16, 1)))


def inverses():
    x, w = add(ops.Sigmoid(given(64, 64)), 1), weights(64, 16)
    return ops.Matmul(divide(1, x), w), divide(1, ops.Matmul(x, w))


def softmax_axes():
    queries, keys, values = (given(1, 4, 32, 16) for _ in range(3))
    scores = ops.Matmul(queries, keys, (False, True))
    return tuple(ops.Matmul(ops.Softmax(scores, (axis,)), values) for axis in (2, 3))


def pooled_zeros():
    x = given(1, 16, 8, 8)
    return ops.MaxPool(with_border(x), (3, 3), (1, 1), NO_PADS), ops.MaxPool(x, (3, 3), (1, 1), BORDER)


def repeats():
    x = ops.Tanh(given(4, 16))
    return narrow(ops.Upsample(x, (12, 16)), 0, 0, 8), ops.Upsample(x, (8, 16))


def shared_weights():
    a, b, w = given(4, 16), given(4, 16), given(32, 16)

    def dense(x):
        return ops.Matmul(x, w, (False, True))

    return concat([dense(a), dense(b)], 1), reshape(dense(concat([a, b], 0)), (4, 64))


def stacked_rows():
    x = ops.Tanh(given(4, 32))
    last = take_ranges(x, [range(1), range(16)])
    return tuple(concat([take_ranges(x, [range(1, 2), range(i, i + 16)]), last], 0) for i in (0, 16))


def strided_channels():
    x = given(1, 4, 16, 16)

    def part(channel, row):
        return take_ranges(x, [range(1), range(channel, channel + 2), range(row, 16, 2), range(16)])

    return tuple(concat([part(0, 0), part(channel, 1)], 1) for channel in (2, 0))


def depthwise_branches():
    x = ops.Tanh(given(1, 16, 8, 8))

    def branch(kernel, bias):
        return add(conv(x, weights(16, 1, 3, 3, seed=kernel), 16), weights(1, 16, 1, 1, seed=bias))

    return tuple(concat([branch(0, bias), branch(1, 2)], 1) for bias in (0, 1))


def converted_sums():
    ids = integer_builders.bitwise_xor(given(1, 16, 8, 8, dtype=I32), 30000)
    return tuple(ops.Tanh(FromInteger(integer_builders.add(ids, n))) for n in (-30001, -30002))


PAIRS = {
    "unclamp_divisor": divisors((1, 64, 64)),
    "unclamp_divisor-of-rows": divisors((1, 64, 1)),
    "unclamp_divisor-under-a-root": divisors((1, 64, 1), ops.Sqrt, ops.Abs),
    **{f"unclamp_divisor-near-a-norm-{variant}": near_norms(variant) for variant in ("order", "sum", "power")},
    "unclamp_divisor-of-a-power": divisors((1, 64, 64), lambda x: elementwise(ops.Power, x, -0.25), ops.Abs),
    "positive_power": powers(),
    "long_sum_by_rows": long_sums(),
    "whole_norm_as_row": whole_norms(),
    "pad_before_max_pool": running_maxima(),
    "drop_unpooled_tail": lone_windows(),
    "unalign_constant_channels": constant_channels(8),
    "unalign_constant_channels-one": constant_channels(1),
    "unalign_constant_channels-pad": padded_channels(),
    "queries_first": rotations("cosine"),
    "activation_after_clamp": both_orders(clamp, ops.Exp, layer()),
    "activation_after_clamp-leaky": both_orders(clamp, lambda x: ops.LeakyRelu(x, 0.1), layer()),
    "activation_after_clamp-of-a-sum": both_orders(clamp, ops.Sigmoid, add(given(1, 16, 8, 8), given(1, 16, 8, 8))),
    "shift_after_relu": both_orders(ops.Relu, shift, layer()),
    "shift_after_relu-of-a-matmul": both_orders(
        ops.Relu, lambda x: add(x, 0.5), ops.Matmul(given(32, 64), weights(64, 48))
    ),
    "shift_after_relu-clamp": both_orders(clamp, shift, layer()),
    "shift_after_table": both_orders(ops.Tanh, shift, layer()),
    "activation_after_joining": nested_concats(),
    "activation_after_joining-pad": both_orders(with_border, lambda x: ops.Clamp(x, 1.0, 2.0), given(1, 64, 8, 8)),
    "shift_after_reshape": reshaped_biases(),
    "number_before_matmul": inverses(),
    "count_before_layer": counted_sums(),
    "unusual_attention": softmax_axes(),
    "inexact_rotation-factor": rotations("factor"),
    "inexact_rotation-slice": rotations("slice"),
    "inexact_rotation-pairs": rotations_of_pairs(),
    "zeros_before_max_pool": pooled_zeros(),
    "slice_of_repeat": repeats(),
    "joined_products": shared_weights(),
    "stacked_rows": stacked_rows(),
    "strided_channels": strided_channels(),
    "joined_channel_scales": depthwise_branches(),
    "arithmetic_before_conversion": converted_sums(),
}
