"""Says how the pieces of a region pass values on. plugin/chain.h numbers the values."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Launch:
    model: int  # The number of the piece that it runs.
    reads: list[tuple[int, int, int]]  # For each port: a value, the part of it to read, and its number of parts.


@dataclass(frozen=True)
class Wiring:
    sizes: list[int]  # The number of elements in each of the region's inputs.
    launches: list[Launch]
    outputs: list[int]  # The value that is each output of the region.
