"""Answers the plugin when a weight has no device copy yet.

The plugin lays out weights that keep changing by itself, unless they must be derived, compressed, packed or picked.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from jax_npu import _plugin
from jax_npu.compiler.hlo.program import Program
from jax_npu.compiler.hlo.signature import Signature
from jax_npu.compiler.ir.copies import Copy
from jax_npu.log import warn_once
from jax_npu.runtime.arrays.arranging import arranged
from jax_npu.runtime.arrays.deriving import array_for
from jax_npu.runtime.arrays.handles import Values

_REPEATS_WORTH_A_WARNING = 2  # The plugin asks for only the first four of a weight's changing arrays.


class Copier:
    def __init__(self, program: Program, signature: Signature) -> None:
        self.program, self.signature = program, signature
        self._samples: dict[Copy, bytes] = {}
        self._repeats: Counter[Copy] = Counter()

    def contents(self, copies: Sequence[Copy], number: int, arrays: Sequence[_plugin.Array]) -> tuple[int, np.ndarray]:
        """The address of the values for one of a region's copies, and their owner. `arrays` are its `arguments`."""
        copy = copies[number]
        arguments = Values(dict(zip(copy.arguments, arrays, strict=True)), self.signature)
        if all(handle.transferred and not handle.tag for handle in arrays):
            self._notice_resent(copy, arguments.values())
        values = arranged(copy, array_for(copy, self.program, arguments))
        return values.ctypes.data, values

    def _notice_resent(self, copy: Copy, values: Iterable[np.ndarray]) -> None:
        """Warns of NumPy arrays, and arrays on the CPU device, which arrive as new buffers with the old contents."""
        sample = b"".join(value.reshape(-1)[:: value.size // 1000 | 1].tobytes() for value in values)
        self._repeats[copy] = self._repeats[copy] + 1 if self._samples.get(copy) == sample else 0
        self._samples[copy] = sample
        # Biases and gains may well be equal in different checkpoints, since they start as zeros and ones.
        if self._repeats[copy] == _REPEATS_WORTH_A_WARNING and len(copy.dims) > 1:
            name = next((name for name, leaves in self.signature.groups.items() if copy.argument in leaves), "weights")
            warn_once(
                f"{self.signature.name} gets a new copy of the same `{name}` on every call, so it cannot stay on the "
                "device. Put it on the NPU once, with jax.device_put(params, npu) or jax_npu.freeze(params)."
            )
