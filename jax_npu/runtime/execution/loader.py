"""Makes the plugin's regions of a bundle. Cold and warm starts both come through here."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from jax_npu import _plugin
from jax_npu.profiler import profile
from jax_npu.profiler.counters import counts
from jax_npu.runtime.bundle import Bundle, Ranges
from jax_npu.runtime.device import loading
from jax_npu.runtime.execution.offload import Order
from jax_npu.runtime.guard.checker import Checker

# A variant also serves magnitudes within this factor of its first call's. Otherwise similar weights on both sides of
# a pass's threshold would each cost a compile.
_SIMILAR = 2


def cached_models(order: Order, bundle: Bundle) -> list[_plugin.CompiledModel] | None:
    """The model of each region, on the device. None if a blob has left the cache, or does not load now."""
    models = []
    for region in bundle.regions:
        if not (model := loading.load_cached(order.device, region.blob)):
            return None
        models.append(model)
    counts["cache_hits"] += len(models)
    return models


def regions_of(
    order: Order, bundle: Bundle, models: Sequence[_plugin.CompiledModel], is_new: bool
) -> list[_plugin.Region]:
    """If the models are new, what earlier processes have checked does not count."""
    device, offload, name = order.device, order.offload, order.source.signature.name
    # The request as the bundle was planned for it, from which a diagnosis can make the same plan.
    binding, refused = replace(order.binding, measures=bundle.measures), bundle.refused(order.source.program.ops)
    request = replace(order.request, binding=binding, excluded={**order.request.excluded, **refused})
    offload.history.add_refusals(order.exclusions, order.source, bundle.refusals, device)
    profile.device_names.add(device.name)
    if bundle.why_on_host:
        profile.reasons[name] = bundle.why_on_host
    regions = []
    for stored, model in zip(bundle.regions, models, strict=True):
        checker = Checker(request, bundle, stored, device, offload.history)
        verify = {"auto": device.is_half or bool(stored.quantised), "on": True, "off": False}[order.options.verify]
        arrange = partial(offload.copier.contents, stored.interface.weights)
        region = _plugin.create_region(
            model, stored.interface, device.is_half, request.target.input_limit, verify, arrange, checker
        )
        region.name = f"{name}/{stored.name}"
        if not is_new:
            checker.recall(region)
        regions.append(region)
    return regions


def terms_of(order: Order, ranges: Ranges, digest: str) -> _plugin.Terms:
    widened = {
        index: [
            (min(low, measure / _SIMILAR), math.inf if high is None else max(high, measure * _SIMILAR))
            for (low, high), measure in zip(limits, order.binding.measures[index], strict=True)
        ]
        for index, limits in ranges.items()
    }
    return _plugin.Terms(order.bound, widened, order.exclusions.lifetime, digest)
