"""The batches that `quantize` was given. They are kept, since each new shape is a new region to calibrate."""

import itertools
import weakref
from collections import Counter
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from jax_npu.compiler.hlo.program import Op, Program
from jax_npu.compiler.hlo.signature import Signature
from jax_npu.compiler.ir.types import FLOATS
from jax_npu.runtime.arrays.tags import FIRST_CALIBRATION

_tags = itertools.count(FIRST_CALIBRATION)


class Calibration:
    by_tag: ClassVar[weakref.WeakValueDictionary[int, "Calibration"]] = weakref.WeakValueDictionary()

    def __init__(self, batches: list[list[np.ndarray]]) -> None:
        """Keeps the batches, each a list of leaves, under a new tag."""
        self.batches, self.tag = batches, next(_tags)
        self.known_ops: list[Counter[str]] = []
        self.by_tag[self.tag] = self

    def require_same_function(self, program: Program, signature: Signature) -> None:
        """Allows `jax.jit(quantized)`, but not `jax.jit(lambda x: quantized(2 * x))`, which the batches do not fit."""
        ops = Counter(op.name for op in program.main.all_ops() if op.dtype in FLOATS and op.name != "constant")
        if "listed_weights" in signature.groups:  # The quantised function itself names its first argument so.
            self.known_ops.append(ops)
        elif ops not in self.known_ops:
            raise RuntimeError(
                "a quantised function cannot be traced into a larger one: quantise the larger one. "
                "Under bucket, it must treat its examples apart."
            )

    def batches_for(self, free: Sequence[Op]) -> list[list[np.ndarray]]:
        """The data, regrouped along its first axis to fit the free arguments of a program."""
        wanted, given = [op.shape for op in free], [leaf.shape for leaf in self.batches[0]]
        if all([leaf.shape for leaf in batch] == wanted for batch in self.batches):
            return self.batches
        sizes = {shape[0] for shape in wanted if shape}
        if [shape[1:] for shape in wanted] != [shape[1:] for shape in given] or len(sizes) != 1:
            raise RuntimeError(
                f"it was calibrated on shapes {given}, and is called with {wanted}; only axis 0 may differ"
            )
        (size,) = sizes
        pools = [np.concatenate(leaves) if leaves[0].ndim else leaves[0] for leaves in zip(*self.batches, strict=True)]
        rows = max(len(pool) for pool in pools if pool.ndim)
        picks = (np.arange(start, start + size) for start in range(0, rows, size))
        return [[pool.take(pick, 0, mode="wrap") if pool.ndim else pool for pool in pools] for pick in picks]
