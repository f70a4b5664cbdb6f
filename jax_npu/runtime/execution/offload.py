"""What a function's calls have shown, and the request that its next variant is made from."""

import weakref
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from jax_npu.compiler.hlo.locations import source_line
from jax_npu.compiler.request import Binding, Request, Source
from jax_npu.config import Options
from jax_npu.runtime.arrays.copying import Copier
from jax_npu.runtime.arrays.handles import Handles
from jax_npu.runtime.arrays.tags import is_calibration, tags_in
from jax_npu.runtime.bundle import Bundle
from jax_npu.runtime.execution import store
from jax_npu.runtime.execution.binding import Binder
from jax_npu.runtime.guard.history import History
from jax_npu.runtime.storage import cache

if TYPE_CHECKING:
    from jax_npu.runtime.device.opening import Device


class Offload:
    """A function that may have regions."""

    _compiled: ClassVar[weakref.WeakKeyDictionary["Offload", None]] = weakref.WeakKeyDictionary()

    def __init__(self, source: Source) -> None:
        self.source, self.history = source, History(source.signature.name)
        self.binder, self.copier = Binder(source.program, source.signature), Copier(source.signature)

    def remembered(self) -> "Offload":
        self._compiled[self] = None
        return self

    def as_last_run(self) -> "Offload":
        """An equal function that this process has compiled, or else self, so that a report shows what was learnt."""
        others = (reference() for reference in reversed(self._compiled.keyrefs()))
        return next((other for other in others if other and _are_equal(other.source, self.source)), self)


class Order:
    """The wish for one variant. It holds all that it needs of the call, so it can be met after that has ended."""

    def __init__(
        self, offload: Offload, binding: Binding, options: Options, values: Mapping[int, np.ndarray], handles: Handles
    ) -> None:
        self.offload, self.source, self.binding, self.options = offload, offload.source, binding, options
        self.constants = {index: values[index] for index in binding.constants}
        self.exclusions, serials = offload.history.exclusions_for(binding, handles)
        # For each argument, the serial number of the one array that the variant will serve, or 0 for any.
        self.bound = [*(dict.fromkeys(range(len(self.source.signature.arguments)), 0) | dict(serials)).values()]

    @cached_property
    def device(self) -> "Device":
        from jax_npu.runtime.device.opening import current_device  # Loads OpenVINO.

        return current_device(self.options)

    @cached_property
    def request(self) -> Request:
        return Request(self.source, self.binding, self.device.target, self.options, self.exclusions.reasons)

    def label(self) -> store.Label:
        """It hashes the constants as they are now."""
        return store.label_for(self.request, self.device.setting, self.constants)

    @property
    def uses_the_cache(self) -> bool:
        """A calibration's data would be in no key."""
        tags = tags_in(self.source.program, self.binding.tags)
        return bool(cache.capacity()) and not any(map(is_calibration, tags.values()))

    def cached(self, values: Mapping[int, np.ndarray], handles: Handles) -> Iterator[tuple["Order", Bundle]]:
        """The bundles in the cache that serve the call, each with the order that it meets.

        A first call also takes a bundle with other constants. Which weights are constants depends on which shape came
        first, and another order of shapes must not cost a compile.
        """
        shelf = store.shelf_of(self.source) if self.uses_the_cache and not self.options.dump_dir else []
        choices = sorted({tuple(label.constants) for label in shelf}, key=len, reverse=True)
        for constants in sorted(map(list, choices), key=self.binding.constants.__ne__):
            if constants == self.binding.constants:
                order = self
            elif self.offload.binder.first is None and {*constants} <= {*self.binding.weights}:
                order = Order(self.offload, replace(self.binding, constants=constants), self.options, values, handles)
            else:
                continue
            yield from ((order, found) for found in store.find(order.request, order.label(), shelf))


def _are_equal(one: Source, other: Source) -> bool:
    def lines(source: Source) -> list[str]:
        return [source_line(op) for op in source.program.ops if op.is_dot]

    return one.signature == other.signature and one.digest == other.digest and lines(one) == lines(other)
