"""What the integer tag on an array means. `freeze` and `quantize` set it, and 0 means no tag.

A tag offers its array as a model's weight, unless the call donates the array. Tags above FROZEN also ask for a format.
Where a layer's weights are made from several arrays, the highest tag counts.
"""

from collections.abc import Mapping

from jax_npu.compiler.hlo.program import Op, Program
from jax_npu.compiler.ir.compression import FORMATS
from jax_npu.jax_bridge.constants import TAG_ATTRIBUTE

FROZEN = 1
FORMAT_TAGS = {name: tag for tag, name in enumerate(FORMATS, FROZEN + 1)}  # A narrower format has a higher tag.
FIRST_CALIBRATION = max(FORMAT_TAGS.values()) + 1


def is_calibration(tag: int) -> bool:
    """Whether the tag names a Calibration, and so asks for int8 activations as well as weights."""
    return tag >= FIRST_CALIBRATION


def is_quantised(tag: int) -> bool:
    return tag > FROZEN


def tags_in(program: Program, argument_tags: Mapping[int, int]) -> dict[Op, int]:
    """The tags of the arguments, and those of the arrays that JAX has written into the module as constants."""
    tags = {program.main.arguments[index]: tag for index, tag in argument_tags.items()}
    literals = (op for op in program.main.all_ops() if op.name == "constant")
    return tags | {op: tag.value for op in literals if (tag := op.attribute(TAG_ATTRIBUTE)) is not None}
