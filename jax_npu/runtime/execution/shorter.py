"""Gives a busy region shorter models, which read only the first rows of its KV caches.

The plugin asks for a length, goes on with the shortest model that it has, and takes the new one when that is ready.
A region that was compiled in pieces gets its whole in the same way.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from jax_npu import _plugin
from jax_npu.compiler.ir.graph import Unsupported
from jax_npu.compiler.request import Request
from jax_npu.log import logger
from jax_npu.profiler import counters
from jax_npu.runtime import background
from jax_npu.runtime.arrays.handles import Handles, Values
from jax_npu.runtime.bundle import WHOLE, Region, Shorter
from jax_npu.runtime.device import loading
from jax_npu.runtime.device.opening import Device
from jax_npu.runtime.storage import cache, records

LAUNCHES_BEFORE_A_COMPILE = 32  # Only those count that a shorter model could have served.


@dataclass(frozen=True)
class ShorterModels:
    """The plugin's region owns this, so it holds neither that region nor an array."""

    request: Request
    constants: Handles  # They are weak.
    device: Device
    bundle_key: str
    stored: Region

    def offer_to(self, region: _plugin.Region) -> None:
        """A model that is in the cache is loaded as soon as one call could have used it, and the whole at once."""
        lengths = self.stored.lengths
        assert lengths
        waits = {rows: 0 if self._recall(rows) else LAUNCHES_BEFORE_A_COMPILE for rows in lengths.rows}
        if WHOLE in waits and self._load(region, WHOLE):
            del waits[WHOLE]
        region.offer_lengths(lengths.masks, waits, self._ask)

    def _ask(self, region: _plugin.Region, rows: int) -> None:
        background.submit(partial(self._add, region, rows), gives_way=True)

    def _add(self, region: _plugin.Region, rows: int) -> None:
        if region.retired or self._load(region, rows):
            return
        try:
            with counters.in_the_background(self.request.source.signature.name):
                self._build(region, rows)
        except Unsupported as reason:  # Nothing is lost but speed, since a longer model goes on serving.
            what = "stays in pieces" if rows == WHOLE else f"gets no model for {rows} rows of its cache"
            logger.info("jax-npu: %s %s: %s", region.name, what, reason)
        _plugin.trim_heap()

    def _load(self, region: _plugin.Region, rows: int) -> bool:
        """Gives the region the model if the cache has it, and says whether it has."""
        if (known := self._recall(rows)) and (model := loading.load_cached(self.device, known.blob)):
            counters.counts["cache_hits"] += 1
            region.add_model(model, rows, known.takes)
            return True
        return False

    def _build(self, region: _plugin.Region, rows: int) -> None:
        from jax_npu.runtime.building.shortening import build  # Loads the planner.

        if (constants := self._values()) is None:
            return
        # This gives Intel's compiler a low priority, and spares it the Ctrl-C that is meant for a call.
        device = replace(self.device, options=replace(self.device.options, background=True))
        model, made = build(self.request, constants, device, self.stored, rows)
        if self._values() is None:  # A constant may have been donated, and so overwritten while it was planned with.
            return
        region.add_model(model, rows, made.takes)
        if self.bundle_key:
            records.write(self._key(rows), made)

    def _values(self) -> dict[int, np.ndarray] | None:
        """None once a constant is gone, and with it the variant."""
        with suppress(RuntimeError):
            return dict(Values(self.constants, self.request.source.signature))
        return None

    def _recall(self, rows: int) -> Shorter | None:
        return records.read(self._key(rows), Shorter) if self.bundle_key else None

    def _key(self, rows: int) -> str:
        return cache.key_of(self.bundle_key, self.stored.name, self.stored.blob.key, f"{rows} rows")
