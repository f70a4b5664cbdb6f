"""Decides which of a region's tensors may vary widely without a new comparison with the host.

The scale of a user's data can change what goes on inside a region, so a small change in it is checked. What comes from
token ids or is written into a cache varies from call to call in a healthy model, and checking that would run the whole
model on the host for every few tokens. A count such as the `mask.sum()` in `total / mask.sum()` is checked although it
comes from ids, since `total` grows with it.
"""

from collections.abc import Collection

from jax_npu.compiler.hlo.caches.writes import can_be_cache, update_of
from jax_npu.compiler.hlo.groups import EXCERPTS, WRITES
from jax_npu.compiler.hlo.program import Op, Program, after_dots, downstream, upstream, viewed, with_sources
from jax_npu.compiler.ir.graph import walk
from jax_npu.compiler.ir.types import FLOATS
from jax_npu.compiler.plan.region import Region


class Margins:
    def __init__(self, program: Program, constants: Collection[Op], replaced: Collection[int]) -> None:
        ops = list(program.main.all_ops())
        after_a_dot = after_dots(ops)
        writes = (op for op in ops if op.name in WRITES and not after_a_dot.isdisjoint(op.inputs[1:]))
        written = (x for op in writes for x in (op.inputs[0], update_of(op)) if can_be_cache(x))
        # Both the cache and the row of each `cache.at[i].set(row)` whose row comes from a dot.
        self.stored = set(walk(written, lambda op: op.inputs[:1] if op.name in EXCERPTS else ()))

        arguments = [op for op in program.main.arguments if op.index not in replaced]
        arguments += program.carries()
        floats = [op for op in arguments if op.dtype in FLOATS and op not in constants and op not in self.stored]
        # Bytes, and integers with over two axes, are taken for images or counts; others for ids, masks or positions.
        integers = (op for op in arguments if op.dtype and op.dtype.kind in "iu" and op not in constants)
        counts = [op for op in integers if (len(op.shape) > 2 or op.dtype.itemsize == 1) and op not in self.stored]
        self.data = downstream(ops, [*floats, *counts, *(op for op in ops if op.blocks)])
        divisors = (op.inputs[1] for op in ops if op.name == "divide")
        near_divisors = upstream(divisors, lambda op: op.name == "reduce" or op in after_a_dot)
        totals = (op for op in near_divisors if op.name == "reduce" and op not in constants and _is_whole(op.inputs[0]))
        self.counted = downstream((op for op in ops if not op.is_dot), totals)

    def are_wide(self, region: Region) -> list[bool]:
        """Whether each input of the region, and then each result, may vary widely without a new comparison.

        Seeds and gradients may, since the loss scale keeps them in range.
        """
        has_data = any(not self.data.isdisjoint(with_sources(op)) for op in region.inputs if op not in region.scaled)
        narrow = self.data | self.counted
        inputs = [op in region.scaled or narrow.isdisjoint(with_sources(op)) for op in region.inputs]
        return inputs + [not has_data or op in self.stored or op in region.scaled for op in region.results]


def _is_whole(op: Op) -> bool:
    """Whether the op shows booleans or integers, such as a mask."""
    return viewed(op, EXCERPTS).dtype not in FLOATS
