"""Answers the calls that a region hands back, by running its original ops on the host."""

import ctypes
from collections.abc import Mapping
from functools import cached_property

import numpy as np

from jax_npu import _plugin
from jax_npu.compiler.outline import part_module
from jax_npu.compiler.program import Op, Program
from jax_npu.compiler.region import Region
from jax_npu.jax_bridge.host import HostExecutable


class Referee:
    def __init__(self, program: Program, region: Region, weights: Mapping[int, _plugin.Array]) -> None:
        # Not the region itself: its graph holds copies of the weights.
        self.program, self.operands, self.results = program, region.operands, region.results
        self.weights = {op: weights[op.index] for op in region.weights}

    @cached_property
    def original(self) -> HostExecutable:
        arguments = [*self.operands, *self.weights]
        return HostExecutable(part_module(self.program, arguments, self.results), arguments, self.results)

    def __call__(
        self, region: _plugin.Region, doubt: _plugin.Doubt, error: str, operands: list[int], results: list[int]
    ) -> bool:
        arguments = [*map(_array_at, operands, self.operands), *(handle.bytes() for handle in self.weights.values())]
        for target, value in zip(map(_array_at, results, self.results), self.original(arguments), strict=True):
            target[...] = value
        return False


def _array_at(address: int, op: Op) -> np.ndarray:
    return np.asarray((ctypes.c_byte * op.nbytes).from_address(address)).view(op.dtype).reshape(op.shape)
