"""Says how the pieces of a region pass values on.

A *value* is an index into this list: the region's inputs and weights, the constants that differ between the launches of
a piece, and then the outputs of each launch in turn.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Launch:
    model: int  # The number of the piece that it runs.
    reads: list[tuple[int, int, int]]  # One for each port. (7, 3, 30) is part 3 of value 7's 30 equal parts.


@dataclass(frozen=True)
class Wiring:
    sizes: list[int]  # The number of elements in each of the region's inputs.
    launches: list[Launch]
    outputs: list[int]  # The value that is each output of the region.
