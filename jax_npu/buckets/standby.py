"""With JAX_NPU_BACKGROUND, lets a larger bucket that is ready answer while the right one compiles."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

import jax

from jax_npu.buckets.programs import Program
from jax_npu.config import Options
from jax_npu.runtime import background


class Standby:
    """Knows which programs have been compiled.

    A program's first call queues its compile. Background jobs run in order, so a job queued after that marks it ready.
    """

    def __init__(self) -> None:
        self.ready: set[Program] = set()
        self._started: set[Program] = set()

    def substitute_for(self, program: Program, sizes: Mapping[str, int]) -> Program | None:
        # After a substitute, `start` calls the right program too, which would repeat its prints and callbacks.
        if not Options().background or (program.trace.jaxpr.effects and program not in self._started):
            return None
        ready = (other for other in program.others_for(sizes) if other in self.ready)
        return min(ready, key=lambda other: math.prod(other.bucket.limits.values()), default=None)

    def start(self, program: Program, call: Callable[[], object]) -> None:
        """Makes the program's first call in the background, unless it has had one."""
        if program not in self._started:
            self._started.add(program)
            background.submit(partial(self._call, program, call, jax.default_device.value))

    def note_call(self, program: Program) -> None:
        if not Options().background:
            self.ready.add(program)
        elif program not in self._started:
            self._started.add(program)
            background.submit(partial(self.ready.add, program))

    def _call(self, program: Program, call: Callable[[], object], device: object) -> None:
        with suppress(Exception), jax.default_device(device):  # The user's own next call meets any error that lasts.
            call()
        background.submit(partial(self.ready.add, program))
