"""Decides which arguments are weights, to be compiled in as constants."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence

import numpy as np

from jax_npu import _plugin, config
from jax_npu.compiler.hlo.signature import Signature
from jax_npu.log import warn_once

_OBSERVED_CALLS = 4  # Only the first calls are watched for steady arguments, so a warm server never stalls.
_SETS_OF_WEIGHTS = 3  # The largest tree is no longer bound once it has had more values than this.
_WORTH_A_WARNING_BYTES = 1 << 20


class Binder:
    """Follows the calls of one executable."""

    def __init__(self, signature: Signature, leaves_work: Callable[[Collection[int]], bool]) -> None:
        """`leaves_work` says whether enough dots would still run in each call if the given arguments were bound."""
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

    def weights(self, tagged: Iterable[int]) -> set[int]:
        ports = self.signature.arguments
        tagged = {index for index in tagged if not ports[index].donated}
        certain = tagged | {index for index, port in enumerate(ports) if port.closed_over}
        if tagged or config.BIND.get() == "frozen":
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
        # If there is already a tree of weights, a lone steady array is more likely a mask or a prompt than a weight.
        groups = [
            self._bindable(leaves) for leaves in self.signature.groups.values() if len(leaves) > 1 or not self.named
        ]
        candidates = sorted((group & self.unchanged for group in groups), key=self._bytes, reverse=True)
        for group in (set().union(*candidates), *candidates):
            if not group <= self.steady and self.leaves_work(self.named | self.steady | group):
                self.steady |= group

    def weights_to_compile(self, arguments: Sequence[_plugin.Array]) -> set[int]:
        """The arguments to bind for a new variant. It stops binding an argument whose value keeps changing."""
        tagged = [index for index, argument in enumerate(arguments) if argument.tag]
        for index in self.weights(tagged):
            self.sets[index] += self.compiled.get(index) != arguments[index].serial
            self.compiled[index] = arguments[index].serial
            if self.sets[index] > (_SETS_OF_WEIGHTS if index in self.named else 1):
                self.volatile.add(index)
        return self.weights(tagged)

    def _largest_tree(self) -> set[int]:
        groups = list(self.signature.groups.values())
        trees = [self._bindable(leaves) for leaves in groups if len(leaves) > 1 and len(groups) > 1]
        return next(
            (tree for tree in sorted(trees, key=self._bytes, reverse=True)[:1] if self.leaves_work(tree)), set()
        )

    def _bindable(self, leaves: Iterable[int]) -> set[int]:
        """The leaves that may be weights: all but state, and wide integers such as token ids, counters and keys."""
        ports = self.signature.arguments
        exact = {i for i in leaves if ports[i].dtype.kind in "iu" and ports[i].dtype.itemsize > 1}
        return set(leaves) - exact - self.signature.state

    def _bytes(self, leaves: Iterable[int]) -> int:
        return sum(
            math.prod(self.signature.arguments[i].shape) * self.signature.arguments[i].dtype.itemsize for i in leaves
        )

    def _notice_resent_weights(self, arguments: Sequence[_plugin.Array]) -> None:
        """Warns of weights that are copied anew in each call, as NumPy and CPU arrays are, and stops binding them."""
        groups = {name: self._bindable(leaves) for name, leaves in self.signature.groups.items()}
        name = max(groups, key=lambda name: (groups[name] == self.named, self._bytes(groups[name])), default="")
        leaves = groups.get(name)
        if not leaves or len(groups) < 2 or not (self.named or self._bytes(leaves) >= _WORTH_A_WARNING_BYTES):
            return
        resent = all(arguments[index].transferred and index not in self.unchanged for index in leaves)
        self.samples.append(b"".join(_sample(arguments[index].bytes()) for index in leaves))
        # A lone array that is not a matrix may just be the one image that a benchmark sends again and again.
        may_be_weights = self.named or any(len(self.signature.arguments[index].shape) == 2 for index in leaves)
        is_frozen = any(arguments[index].tag for index in leaves)
        if resent and not is_frozen and may_be_weights and self.samples[-3:].count(self.samples[-1]) == 3:
            self.volatile |= leaves
            warn_once(
                f"{self.signature.name} gets a new copy of the same `{name}` on every call, so it cannot be compiled "
                "in. Put it on the NPU once, with jax.device_put(params, npu) or jax_npu.freeze(params)."
            )


def _sample(data: np.ndarray) -> bytes:
    return data[:: len(data) // 1000 | 1].tobytes()
