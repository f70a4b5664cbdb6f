"""Makes the request for a call, and finds the bundles in the cache that serve it."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from jax_npu.compiler.request import Binding, Request
from jax_npu.config import Options
from jax_npu.log import warn_once
from jax_npu.runtime.arrays.handles import Handles
from jax_npu.runtime.arrays.tags import FORMAT_TAGS, is_calibration, tags_in
from jax_npu.runtime.bundle import Bundle, Refusal
from jax_npu.runtime.execution import store
from jax_npu.runtime.execution.offload import Offload
from jax_npu.runtime.execution.recipe import Planned
from jax_npu.runtime.guard.history import History
from jax_npu.runtime.storage import cache

if TYPE_CHECKING:
    from jax_npu.runtime.device.opening import Device


class PendingVariant:
    """All that is needed to build one variant, even after the call has returned."""

    def __init__(
        self, offload: Offload, binding: Binding, options: Options, values: Mapping[int, np.ndarray], handles: Handles
    ) -> None:
        self.offload, self.source, self.binding, self.options = offload, offload.source, binding, options
        self.constants = {index: values[index] for index in binding.constants}
        self.handles = {index: handles[index] for index in binding.constants if index in handles}
        self.exclusions, serials = offload.history.exclusions_for(binding, handles)
        self.excluded, self.lifetime = self.exclusions.reasons, self.exclusions.lifetime  # Later calls may change them.
        # For each argument, the serial number of the one array that the variant will serve, or 0 for any.
        self.bound = [*(dict.fromkeys(range(len(self.source.signature.arguments)), 0) | dict(serials)).values()]

    @cached_property
    def device(self) -> "Device":
        from jax_npu.runtime.device.opening import current_device  # Loads OpenVINO.

        return current_device(self.options)

    @cached_property
    def request(self) -> Request:
        target, tags = self.device.target, tags_in(self.source.program, self.binding.tags)
        if FORMAT_TAGS["nf4"] in tags.values() and "nf4" not in target.level_types:
            warn_once(f"platform {target.platform} cannot have nf4 weights, so they fall back to int4")
        return Request(self.source, self.binding, target, self.options, self.excluded)

    def request_of(self, bundle: Bundle) -> Request:
        """The request as the bundle was planned for it, from which a diagnosis or a report can make the same plan."""
        binding, refused = replace(self.binding, measures=bundle.measures), bundle.refused(self.source.program.ops)
        return replace(self.request, binding=binding, excluded={**self.excluded, **refused})

    def recipe_of(self, bundle: Bundle) -> Planned:
        offloaded = frozenset(number for region in bundle.regions for number in region.original.ops)
        request, history = self.request_of(bundle), self.offload.history
        return Planned(request, self.handles, history, offloaded, bundle.why_on_host, bundle.refusals)

    def label(self) -> store.Label:
        """It hashes the constants as they are now."""
        return store.label_for(self.request, self.device.compatibility, self.constants)

    @property
    def uses_the_cache(self) -> bool:
        """A calibration's data would be in no key."""
        tags = tags_in(self.source.program, self.binding.tags)
        return bool(cache.capacity()) and not any(map(is_calibration, tags.values()))

    def add_refusal(self, refusal: Refusal) -> None:
        History.add_refusal(self.exclusions, self.source, self.device, refusal)
        self.lifetime = min(filter(None, (self.lifetime, self.exclusions.lifetime)), default=0)

    def cached(self, values: Mapping[int, np.ndarray], handles: Handles) -> Iterator[tuple["PendingVariant", Bundle]]:
        """The bundles in the cache that serve the call, each with the variant that it makes.

        A first call also takes a bundle with other constants. Which weights are constants depends on which shape came
        first, and another order of shapes must not cost a compile.
        """
        shelf = store.shelf_of(self.source) if self.uses_the_cache and not self.options.dump_dir else []
        choices = [list(each) for each in {tuple(label.constants) for label in shelf}]
        for constants in sorted(choices, key=lambda each: (each != self.binding.constants, -len(each), each)):
            if constants == self.binding.constants:
                pending = self
            elif self.offload.binder.first is None and {*constants} <= {*self.binding.weights}:
                pending = PendingVariant(
                    self.offload, replace(self.binding, constants=constants), self.options, values, handles
                )
            else:
                continue
            yield from ((pending, found) for found in store.find(pending.request, pending.label(), shelf))
