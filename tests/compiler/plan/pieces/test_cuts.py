import numpy as np

from jax_npu.compiler.ir import ops
from jax_npu.compiler.plan.pieces.cuts import segments_of


def dense(x):
    return ops.Matmul(x, ops.Constant(np.ones((8, 8), np.float32)))


def block(x, shared):
    return ops.Add(x, dense(ops.Add(dense(ops.Relu(x)), shared)))


def test_neither_a_mask_of_a_few_layers_nor_an_encoders_output_prevents_a_cut():
    x, mask, ends = ops.Input((4, 8)), ops.Input((4, 8)), []
    for _ in range(3):
        ends.append(x := block(x, mask))
    encoded = x
    ends.append(x := dense(encoded))
    for _ in range(9):
        ends.append(x := block(x, encoded))
    assert [segment[-1] for segment in segments_of([x])] == ends


def test_a_side_output_stays_in_the_segment_that_makes_its_operand():
    x, rows = ops.Input((4, 8)), []
    for _ in range(6):
        rows.append(ops.Tanh(keys := dense(x)))
        x = ops.Add(x, dense(keys))
    segments = segments_of([x, *rows])
    assert [[row for row in rows if row in segment] for segment in segments] == [[row] for row in rows]
