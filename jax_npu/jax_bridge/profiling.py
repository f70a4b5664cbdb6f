"""Tells when `jax.profiler` starts and stops a trace.

PJRT has an extension for this, but jaxlib crashes unless its table has exactly the size of that release's.
"""

from collections.abc import Callable
from typing import Any

from jax._src import profiler


def watch(on_change: Callable[[bool], None]) -> None:
    state = profiler._profile_state

    class Watched(type(state)):  # type: ignore[misc]
        def __setattr__(self, name: str, value: Any) -> None:
            super().__setattr__(name, value)
            on_change(self.profile_session is not None)

    state.__class__ = Watched
    on_change(state.profile_session is not None)
