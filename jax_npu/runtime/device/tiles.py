"""Chooses how many tiles share each layer of a model, on the platforms where Intel's compiler leaves some unused.

Each further tile speeds up the arithmetic, and adds transfers of its own to every layer. So large layers gain by more
tiles, and small ones by fewer. docs/performance.md has the estimates that the bounds come from.
"""

import math
from statistics import mean
from typing import Any

from jax_npu import config
from jax_npu.target import TILES, Target

_FEW_TILES, _SOME_TILES = 2, 4
_FEW_RESULTS, _MANY_RESULTS = 40_000, 100_000
_FEW_WEIGHT_BYTES = 2e6
_SMALLEST_LAYER = 100_000  # A matmul with fewer weights, such as a rotary embedding's, says nothing of the model.
_USERS_CHOICES = {"NPU_TILES", "NPU_DPU_GROUPS", "PERFORMANCE_HINT"}  # Each decides the tiles.


def choices_of(target: Target) -> list[int]:
    """The numbers of tiles for small, medium and large layers, such as 2, 4 and 6. Empty if there is no choice."""
    default, most = TILES.get(target.platform, (0, 0))  # A chip that is newer than this table is left to the compiler.
    return [min(tiles, target.tiles) for tiles in (_FEW_TILES, _SOME_TILES, most)] if default < most else []


def tiles_for(model: Any, target: Target, bytes_per_weight: int) -> int | None:
    """The number of tiles, by the size of the model's average layer. None leaves it to the compiler or the user."""
    if not (choices := choices_of(target)) or _USERS_CHOICES & config.PROPERTIES.get().keys():
        return None
    if not (layers := {op: results for op in model.get_ops() if (results := _results_of(op))}):
        return None
    (few, some, many), average = choices, mean(layers.values())
    is_small = average <= _FEW_RESULTS and _has_few_weights([*layers], bytes_per_weight)
    tiles = few if is_small else many if average >= _MANY_RESULTS else some
    return None if tiles == min(TILES[target.platform].default, target.tiles) else tiles


def _has_few_weights(layers: list[Any], bytes_per_weight: int) -> bool:
    if any("Convolution" in op.get_type_name() for op in layers):
        return False
    sizes = (math.prod(op.get_input_shape(1)) for op in layers if op.get_type_name() == "MatMul")
    weights = sorted(size for size in sizes if size >= _SMALLEST_LAYER)
    # The largest layer is left out, since it is usually the one that scores the vocabulary.
    return bool(weights) and bytes_per_weight * mean(weights[:-1] or weights) <= _FEW_WEIGHT_BYTES


def _results_of(op: Any) -> int:
    """How many results the tiles can share out, if the op is a layer. Otherwise 0."""
    kind = op.get_type_name()
    if op.get_input_size() and op.input_value(0).get_node().get_type_name() == "Broadcast":  # It only repeats a bias.
        return 0
    if "Convolution" in kind:  # The compiler takes the images of a batch one by one.
        return math.prod(list(op.shape)[1:])
    if kind == "MatMul":  # A result that outgrows both operands waits on memory, so only the larger operand counts.
        return min(math.prod(op.shape), max(math.prod(op.get_input_shape(side)) for side in (0, 1)))
    if kind == "ScaledDotProductAttention":  # Its work is in its scores.
        return math.prod(list(op.shape)[:-1]) * list(op.get_input_shape(1))[-2]
    return 0
