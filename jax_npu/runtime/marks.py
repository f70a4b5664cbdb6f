"""What the integer on an array means. The plugin only carries it, and 0 is no mark.

Every mark makes its array a weight. Where a layer is made from several arrays, the highest mark counts.
"""

import itertools

FROZEN, INT8, INT4 = 1, 2, 3
FORMATS = {"int8": INT8, "int4": INT4}
_calibrations = itertools.count(INT4 + 1)


def new_calibration() -> int:
    return next(_calibrations)


def is_calibration(mark: int) -> bool:
    """It names a Calibration, and so asks for int8 activations as well as weights."""
    return mark > INT4


def is_quantised(mark: int) -> bool:
    return mark in FORMATS.values() or is_calibration(mark)
