"""Decides which arguments are weights, to be compiled in as constants."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence

import numpy as np

from jax_npu import _plugin, config
from jax_npu.compiler.signature import Signature
from jax_npu.log import warn_once

_OBSERVED_CALLS = 4  # Later calls change nothing, so a warm server never stalls.
_SETS_OF_WEIGHTS = 3  # An argument that brings more than this stays free for good.
_WORTH_A_WARNING_BYTES = 1 << 20


class Binder:
    """Follows the calls of one executable."""

    def __init__(self, signature: Signature, leaves_work: Callable[[Collection[int]], bool]) -> None:
        """`leaves_work` says whether the dots would still depend on a free argument, were these bound."""
        self.signature, self.leaves_work = signature, leaves_work
        self.named = self._largest_tree()
        self.steady: set[int] = set()
        self.volatile: set[int] = set()
        self.calls = 0
        self.first: list[int] = []
        self.unchanged: set[int] = set()
        self.compiled: dict[int, int] = {}  # The serial number that each argument was last compiled with.
        self.sets: Counter[int] = Counter()
        self.samples: list[bytes] = []

    @property
    def observing(self) -> bool:
        return self.calls < _OBSERVED_CALLS

    def weights(self, marked: Iterable[int]) -> set[int]:
        ports = self.signature.arguments
        marked = {index for index in marked if not ports[index].donated}
        certain = marked | {index for index, port in enumerate(ports) if port.closed_over}
        if marked or config.BIND.get() == "frozen":
            return certain
        return certain | ((self.named | self.steady) - self.volatile)

    def observe(self, arguments: Sequence[_plugin.Array]) -> None:
        """Looks for arguments that stay the same while another changes."""
        if not self.observing:
            return
        self.calls += 1
        serials = [argument.serial for argument in arguments]
        if self.calls == 1:
            self.first, self.unchanged = serials, set(range(len(serials)))
        self.unchanged = {index for index in self.unchanged if serials[index] == self.first[index]}
        self._notice_resent_weights(arguments)
        if self.steady or len(self.unchanged) == len(serials):
            return
        # Beside a named tree, a lone steady array is more likely a mask or a prompt than a weight.
        groups = [
            self._bindable(leaves) for leaves in self.signature.groups.values() if len(leaves) > 1 or not self.named
        ]
        candidates = sorted((group & self.unchanged for group in groups), key=self._bytes, reverse=True)
        for group in (set().union(*candidates), *candidates):
            if not group <= self.steady and self.leaves_work(self.named | self.steady | group):
                self.steady |= group

    def weights_to_compile(self, arguments: Sequence[_plugin.Array]) -> set[int]:
        """For a call that no variant serves. An argument that keeps changing is given up."""
        marked = [index for index, argument in enumerate(arguments) if argument.mark]
        for index in self.weights(marked):
            self.sets[index] += self.compiled.get(index) != arguments[index].serial
            self.compiled[index] = arguments[index].serial
            if self.sets[index] > (_SETS_OF_WEIGHTS if index in self.named else 1):
                self.volatile.add(index)
        return self.weights(marked)

    def _largest_tree(self) -> set[int]:
        groups = list(self.signature.groups.values())
        trees = [self._bindable(leaves) for leaves in groups if len(leaves) > 1 and len(groups) > 1]
        return next(
            (tree for tree in sorted(trees, key=self._bytes, reverse=True)[:1] if self.leaves_work(tree)), set()
        )

    def _bindable(self, leaves: Iterable[int]) -> set[int]:
        """Not state, and not such things as token ids, counters and random keys. Narrow integers may be weights."""
        ports = self.signature.arguments
        exact = {i for i in leaves if ports[i].dtype.kind in "iu" and ports[i].dtype.itemsize > 1}
        return set(leaves) - exact - self.signature.state

    def _bytes(self, leaves: Iterable[int]) -> int:
        return sum(
            math.prod(self.signature.arguments[i].shape) * self.signature.arguments[i].dtype.itemsize for i in leaves
        )

    def _notice_resent_weights(self, arguments: Sequence[_plugin.Array]) -> None:
        """NumPy arrays, and arrays on the CPU device, arrive as new buffers with the old contents."""
        groups = {name: self._bindable(leaves) for name, leaves in self.signature.groups.items()}
        name = max(groups, key=lambda name: (groups[name] == self.named, self._bytes(groups[name])), default="")
        leaves = groups.get(name)
        if not leaves or len(groups) < 2 or not (self.named or self._bytes(leaves) >= _WORTH_A_WARNING_BYTES):
            return
        resent = all(arguments[index].transferred and index not in self.unchanged for index in leaves)
        self.samples.append(b"".join(_sample(arguments[index].bytes()) for index in leaves))
        # A lone array that is no matrix may as well be the one image of a benchmark.
        may_be_weights = self.named or any(len(self.signature.arguments[index].shape) == 2 for index in leaves)
        is_frozen = any(arguments[index].mark for index in leaves)
        if resent and not is_frozen and may_be_weights and self.samples[-3:].count(self.samples[-1]) == 3:
            self.volatile |= leaves
            warn_once(
                f"{self.signature.name} gets a new copy of the same `{name}` on every call, so it cannot be compiled "
                "in. Put it on the NPU once, with jax.device_put(params, npu) or jax_npu.freeze(params)."
            )


def _sample(data: np.ndarray) -> bytes:
    return data[:: len(data) // 1000 | 1].tobytes()
