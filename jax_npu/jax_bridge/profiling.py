"""Tells when `jax.profiler` starts and stops a trace.

PJRT has an extension for this, but jaxlib crashes unless its table has exactly the size of that release's.
"""

from collections.abc import Callable
from typing import Any

from jax._src import profiler


def watch(on_change: Callable[[bool], None]) -> None:
    state = profiler._profile_state
    session = "profile_session" if hasattr(state, "profile_session") else "session"  # JAX 0.10 and 0.12 differ.

    class Watched(type(state)):  # type: ignore[misc]
        def __setattr__(self, name: str, value: Any) -> None:
            super().__setattr__(name, value)
            on_change(getattr(self, session) is not None)

    state.__class__ = Watched
    on_change(getattr(state, session) is not None)
