"""Picks each expert's weights in pieces that fit the NPU's own memory.

Intel's compiler cuts a larger Gather along the table's columns, and copies the whole table to do so. A piece of whole
rows goes from the table straight to the matmul, so only the chosen experts are read.
"""

import math

import numpy as np

from jax_npu.compiler.ir import builders, ops
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import I32
from jax_npu.compiler.passes.normalise.layout import moved_weights
from jax_npu.target import Target

_WEIGHTS_OF_A_PIECE = 1 << 18  # Half a megabyte in f16. With two tiles, a piece of twice that spills to main memory.


def in_pieces(node: Node, target: Target) -> Node | None:
    """Turns `x @ stack[experts]` into a matmul for each matrix of x, and for each run of its expert's outputs."""
    match node:
        case ops.Matmul(x, ops.Take(stack, experts, 0), (False, False)) if x.rank == stack.rank == 3:
            (count, inputs, outputs), (tiles, rows, _) = stack.shape, x.shape
        case _:
            return None
    if tiles != experts.size or not (by_rows := moved_weights(stack, (0, 2, 1))):
        return None
    if not target.gathers_in_place:
        return _from_all_products(x, by_rows, experts)
    table = builders.reshape(by_rows, (count * outputs, inputs))
    # The device looks the numbers of the rows up, since it does no arithmetic on integers.
    numbers = ops.Take(ops.Constant(np.arange(count * outputs, dtype=I32).reshape(count, outputs)), experts, 0)
    longest = max(1, _WEIGHTS_OF_A_PIECE // inputs // target.lanes) * target.lanes
    length = math.ceil(outputs / math.ceil(outputs / longest) / target.lanes) * target.lanes

    def product(tile: int) -> Node:
        own = builders.reshape(builders.narrow(x, 0, tile, tile + 1), (rows, inputs))
        runs = (range(start, min(start + length, outputs)) for start in range(0, outputs, length))
        positions = (builders.take_ranges(numbers, [range(tile, tile + 1), run]) for run in runs)
        pieces = (ops.Take(table, builders.reshape(each, (each.size,)), 0) for each in positions)
        return builders.concat([ops.Matmul(own, piece, (False, True), origin=node.origin) for piece in pieces], 1)

    return builders.reshape(builders.concat([product(tile) for tile in range(tiles)], 0), node.shape)


def _from_all_products(x: Node, by_rows: Node, experts: Node) -> Node:
    """Multiplies by every expert, and picks the results. That reads the table once, and a Gather would do no better."""
    (tiles, rows, inputs), (count, outputs, _) = x.shape, by_rows.shape
    is_constant = isinstance(by_rows, ops.Constant)  # The emitter takes a constant as (inputs, outputs).
    weights = builders.swap_last_axes(by_rows) if is_constant else by_rows
    products = ops.Matmul(builders.reshape(x, (1, tiles * rows, inputs)), weights, (False, not is_constant))
    places = ops.Take(ops.Constant(np.arange(count * tiles, dtype=I32).reshape(count, tiles)), experts, 0)
    diagonal = builders.narrow(builders.reshape(places, (tiles * tiles,)), 0, 0, tiles * tiles, tiles + 1)
    picked = ops.Take(builders.reshape(products, (count * tiles, rows * outputs)), diagonal, 0)
    return builders.reshape(picked, (tiles, rows, outputs))
