"""Notes which variant of a function each call took, so that a profile can say why it ran where it did."""

import threading
import weakref
from dataclasses import dataclass

from jax_npu import _plugin

COMPILING = "its regions are compiling in the background"
NO_DOT = "it has no dot or convolution"

device_names: set[str] = set()  # The devices that regions have been compiled for.


@dataclass
class Reason:
    """Why a variant launches nothing. The variants of one function that have regions share one, which faults update."""

    text: str = "its regions are in a loop or a branch that did not run"


@dataclass(eq=False)
class Record:
    """What is known of one variant. The plugin holds it for as long as the variant lives."""

    name: str
    tally: _plugin.Tally
    reason: Reason
    recipe: object  # A runtime.execution.recipe.Recipe, or None if the function has no dot.
    holds_weights: bool  # Whether the recipe's program has arrays written into it.


class Sighting:
    """A variant as one profile has seen it. It outlasts the variant, and keeps no weights alive."""

    def __init__(self, record: Record, keeps_recipe: bool) -> None:
        self.name, self.reason = record.name, record.reason
        self._tally, self._record = record.tally, weakref.ref(record)
        self._recipe = record.recipe if keeps_recipe and not record.holds_weights else None
        self._start = record.tally.calls
        self._end: int | None = None

    @property
    def calls(self) -> int:
        return (self._tally.calls if self._end is None else self._end) - self._start

    @property
    def recipe(self) -> object:
        """None if it has gone with its variant."""
        return record.recipe if (record := self._record()) else self._recipe

    def stop(self) -> None:
        self._end = self._tally.calls


class Watch:
    """Collects the variants that are called from now on."""

    def __init__(self, keeps_recipes: bool) -> None:
        self.keeps_recipes = keeps_recipes
        with _lock:
            self.sightings = [Sighting(record, keeps_recipes) for record in _alive]
            _watches.add(self)

    def called(self) -> list[Sighting]:
        """Those with the most calls come first, and of equals the newest. Stopgaps come last."""
        called = (each for each in self.sightings[::-1] if each.calls)
        return sorted(called, key=lambda each: (each.reason.text == COMPILING, -each.calls))

    def stop(self) -> None:
        with _lock:
            _watches.discard(self)
        for each in self.sightings:
            each.stop()
        self.sightings = [each for each in self.sightings if each.calls]


_lock = threading.Lock()
_alive: weakref.WeakKeyDictionary[Record, None] = weakref.WeakKeyDictionary()  # In order of age.
_watches: weakref.WeakSet[Watch] = weakref.WeakSet()


def announce(record: Record) -> Record:
    """Makes a new variant known to profiles, before its first call."""
    if record.recipe is not None:  # Eager code makes thousands of functions without a dot.
        with _lock:
            _alive[record] = None
            for watch in _watches:
                watch.sightings.append(Sighting(record, watch.keeps_recipes))
    return record
