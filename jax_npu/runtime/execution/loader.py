"""Makes the plugin's regions of a bundle. Cold and warm starts both come through here."""

import math
from collections.abc import Sequence
from functools import partial

from jax_npu import _plugin
from jax_npu.profiler import variants
from jax_npu.profiler.counters import counts
from jax_npu.runtime.bundle import Bundle, Ranges
from jax_npu.runtime.device import loading
from jax_npu.runtime.execution.pending import PendingVariant
from jax_npu.runtime.execution.upgrades import Upgrader
from jax_npu.runtime.guard.checker import Checker

# A variant also serves magnitudes within this factor of its first call's. Otherwise similar weights on both sides of
# a pass's threshold would each cost a compile.
_SIMILAR = 2


def cached_models(pending: PendingVariant, bundle: Bundle) -> list[_plugin.CompiledModel] | None:
    """The model of each region, on the device. None if a blob has left the cache, or does not load now."""
    models = []
    for region in bundle.regions:
        if not (model := loading.load_cached(pending.device, region.blob)):
            return None
        models.append(model)
    counts["cache_hits"] += len(models)
    for refusal in bundle.refusals:
        pending.add_refusal(refusal)
    return models


def regions_of(
    pending: PendingVariant, bundle: Bundle, models: Sequence[_plugin.CompiledModel], is_new: bool
) -> list[_plugin.Region]:
    """If the models are new, what earlier processes have checked does not count."""
    device, offload, name = pending.device, pending.offload, pending.source.signature.name
    request = pending.request_of(bundle)
    variants.device_names.add(device.name)
    regions = []
    for stored, model in zip(bundle.regions, models, strict=True):
        checker = Checker(request, bundle, stored, device, offload.history)
        verify = {"auto": device.is_half or bool(stored.quantised), "on": True, "off": False}[pending.options.verify]
        arrange = partial(offload.copier.contents, stored.interface.weights)
        region = _plugin.create_region(
            model, stored.interface, device.is_half, request.target.input_limit, verify, arrange, checker
        )
        region.name = f"{name}/{stored.name}"
        if is_new:
            checker.forget()
        else:
            checker.recall(region)
        if stored.upgrades:
            Upgrader(request, pending.handles, device, bundle.key, stored).offer_to(region)
        regions.append(region)
    return regions


def terms_of(pending: PendingVariant, ranges: Ranges, digest: str) -> _plugin.Terms:
    widened = {
        index: [
            (min(low, measure / _SIMILAR), math.inf if high is None else max(high, measure * _SIMILAR))
            for (low, high), measure in zip(limits, pending.binding.measures[index], strict=True)
        ]
        for index, limits in ranges.items()
    }
    return _plugin.Terms(pending.bound, widened, pending.lifetime, digest)
