"""What the integer tag on an array means. The plugin only carries it, and 0 means no tag.

Every tag makes its array a weight. Where a layer is made from several arrays, the highest tag counts.
"""

import itertools
from collections.abc import Mapping

from jax_npu.compiler.hlo.program import Op, Program
from jax_npu.jax_bridge.constants import TAG_ATTRIBUTE

FROZEN, INT8, INT4 = 1, 2, 3
FORMATS = {"int8": INT8, "int4": INT4}
_calibrations = itertools.count(INT4 + 1)


def new_calibration() -> int:
    return next(_calibrations)


def is_calibration(tag: int) -> bool:
    """Whether the tag names a Calibration, and so asks for int8 activations as well as weights."""
    return tag > INT4


def is_quantised(tag: int) -> bool:
    return tag in FORMATS.values() or is_calibration(tag)


def tags_in(program: Program, argument_tags: Mapping[int, int]) -> dict[Op, int]:
    """The tags of the arguments, and those of the arrays that JAX has written into the module as constants."""
    tags = {program.main.arguments[index]: tag for index, tag in argument_tags.items()}
    literals = (op for op in program.main.all_ops() if op.name == "constant")
    return tags | {op: tag.value for op in literals if (tag := op.attribute(TAG_ATTRIBUTE)) is not None}
