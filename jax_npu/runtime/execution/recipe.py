"""What it takes to make a variant's plan again, when a profile is asked for its report. None of it holds an array."""

from dataclasses import dataclass

from jax.extend.mlir import ir

from jax_npu.compiler.request import Request
from jax_npu.config import Options
from jax_npu.runtime.arrays.handles import Handles
from jax_npu.runtime.bundle import Refusal
from jax_npu.runtime.guard.history import History


@dataclass(frozen=True)
class Planned:
    """A variant that was loaded from a bundle."""

    request: Request
    handles: Handles  # Of the constants. They are weak.
    history: History
    offloaded: frozenset[int]  # The numbers of the ops in its regions.
    why_on_host: str | None
    refusals: list[Refusal]


@dataclass(frozen=True)
class Unplanned:
    """A variant that runs the whole module on the host, and for which no plan was made."""

    module: ir.Module | bytes  # Only its code, if the function keeps no more.
    options: Options
    reason: str


Recipe = Planned | Unplanned
