"""Decides which of a region's tensors may vary widely without a new comparison with the host.

The scale of a user's data can change what goes on inside a region, so a small change in it is checked. What comes from
token ids or is kept in a cache varies from call to call in a healthy model, and checking that would run the whole
model on the host for every few tokens.
"""

from collections.abc import Collection

from jax_npu.compiler.program import Op, Program, walk, with_sources
from jax_npu.compiler.region import Region
from jax_npu.compiler.types import FLOATS

_WRITES = ("dynamic_update_slice", "scatter")
_VIEWS = ("broadcast_in_dim", "convert", "dynamic_slice", "reshape", "slice", "transpose")


class Margins:
    def __init__(self, program: Program, fixed: Collection[Op], state: Collection[int]) -> None:
        ops = list(program.main.all_ops())
        written = [x for op in ops if op.name in _WRITES for x in op.inputs if x.dtype in FLOATS]
        self.cached = set(walk(written, lambda op: op.inputs[:1] if op.name in _VIEWS else ()))
        arguments = [op for op in program.main.arguments if op.index not in state]
        arguments += [x for op in ops for block in op.blocks for x in block.arguments]
        self.data = {op for op in arguments if op.dtype in FLOATS and op not in fixed and op not in self.cached}
        for op in ops:
            if op.blocks or (op.name != "gather" and not self.data.isdisjoint(op.inputs)):
                self.data.add(op)
            elif op.name == "gather" and op.inputs[0] in self.data and op.inputs[0].name != "argument":
                self.data.add(op)  # An argument that is only looked up in is a table of embeddings.

    def are_wide(self, region: Region) -> list[bool]:
        """For each input, and then each result."""
        inputs = [self.data.isdisjoint(with_sources(op)) for op in region.inputs]
        return inputs + [all(inputs) or op in self.cached for op in region.results]
