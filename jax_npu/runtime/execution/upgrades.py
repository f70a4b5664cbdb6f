"""Gives a busy region *upgrades*: faster models, which are loaded or compiled in the background.

A shorter model reads only the first rows of the region's KV caches. A region that starts as a chain of pieces can also
get them all as one model. The plugin asks for an upgrade by its rows, and goes on with what it has until that is ready.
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
from jax_npu.runtime.bundle import ALL_ROWS, Region, Upgrade
from jax_npu.runtime.device import loading
from jax_npu.runtime.device.opening import Device
from jax_npu.runtime.storage import cache, records

LAUNCHES_BEFORE_A_COMPILE = 32  # A launch counts only if some upgrade could serve it.


@dataclass(frozen=True)
class Upgrader:
    """The plugin's region owns this object. A strong reference to that region, or to an array, would leak both."""

    request: Request
    constants: Handles  # A handle does not keep its array alive.
    device: Device
    bundle_key: str
    stored: Region

    def offer_to(self, region: _plugin.Region) -> None:
        """A cached upgrade is loaded after the first call that could use it. One for all rows is loaded now."""
        upgrades = self.stored.upgrades
        assert upgrades
        waits = {rows: 0 if self._recall(rows) else LAUNCHES_BEFORE_A_COMPILE for rows in upgrades.rows}
        if ALL_ROWS in waits and self._load(region, ALL_ROWS):
            del waits[ALL_ROWS]
        region.offer_upgrades(upgrades.masks, waits, self._ask)

    def _ask(self, region: _plugin.Region, rows: int) -> None:
        with suppress(RuntimeError):  # No thread starts while the interpreter exits, but the call needs its answer.
            background.submit(partial(self._add, region, rows), gives_way=True)

    def _add(self, region: _plugin.Region, rows: int) -> None:
        if region.retired or self._load(region, rows):
            return
        try:
            with counters.in_the_background(self.request.source.signature.name):
                self._build(region, rows)
        except Unsupported as reason:  # Nothing is lost but speed, since the region's other models go on serving.
            what = "stays in pieces" if rows == ALL_ROWS else f"gets no model for {rows} rows of its cache"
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
        from jax_npu.runtime.building.upgrades import build  # Loads the planner.

        if (constants := self._constant_values()) is None:
            return
        # This gives Intel's compiler a low priority, and spares it the Ctrl-C that is meant for a call.
        device = replace(self.device, options=replace(self.device.options, background=True))
        model, made = build(self.request, constants, device, self.stored, rows)
        if self._constant_values() is None:  # A donation may have overwritten a constant while the planner read it.
            return
        region.add_model(model, rows, made.takes)
        if self.bundle_key:
            records.write(self._key(rows), made)

    def _constant_values(self) -> dict[int, np.ndarray] | None:
        """None if a constant has been freed. No call can then use the region again."""
        with suppress(RuntimeError):
            return dict(Values(self.constants, self.request.source.signature))
        return None

    def _recall(self, rows: int) -> Upgrade | None:
        return records.read(self._key(rows), Upgrade) if self.bundle_key else None

    def _key(self, rows: int) -> str:
        return cache.key_of(self.bundle_key, self.stored.name, self.stored.blob.key, f"{rows} rows")
