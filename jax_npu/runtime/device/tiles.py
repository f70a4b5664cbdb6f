"""Chooses how many tiles share each layer of a model, on the platforms where Intel's compiler leaves some unused.

Each further tile speeds up the arithmetic, and adds transfers of its own to every layer. So large layers gain by more
tiles, and small ones by fewer. docs/performance.md has the estimates that the bounds come from.
"""

import math
from statistics import mean
from typing import Any

from jax_npu import config
from jax_npu.target import TILES, Target

_FEW_TILES = 2
_FEW_RESULTS, _MANY_RESULTS = 40_000, 100_000
_FEW_WEIGHT_BYTES = 2e6
_SMALLEST_LAYER = 100_000  # A matmul with fewer weights, such as a rotary embedding's, says nothing of the model.
_USERS_CHOICES = {"NPU_TILES", "NPU_DPU_GROUPS", "PERFORMANCE_HINT"}  # Each decides the tiles.


def tiles_for(model: Any, target: Target, bytes_per_weight: int) -> int | None:
    """The number of tiles, by the size of the model's average layer. None leaves it to the compiler or the user."""
    default, most = TILES.get(target.platform, (0, 0))  # A newer chip than we know is left to the compiler.
    if default == most or _USERS_CHOICES & config.PROPERTIES.get().keys():
        return None
    layers = [(op, results) for op in model.get_ops() if (results := _results_of(op))]
    if not layers:
        return None
    average = mean(results for _, results in layers)
    if average >= _MANY_RESULTS and target.tiles > default:
        return min(target.tiles, most)
    if average > _FEW_RESULTS or any("Convolution" in op.get_type_name() for op, _ in layers):
        return None
    sizes = (math.prod(op.get_input_shape(1)) for op, _ in layers if op.get_type_name() == "MatMul")
    weights = sorted(size for size in sizes if size >= _SMALLEST_LAYER)
    # The largest layer is left out, since it is usually the one that scores the vocabulary.
    is_light = weights and bytes_per_weight * mean(weights[:-1] or weights) <= _FEW_WEIGHT_BYTES
    return _FEW_TILES if is_light and target.tiles >= _FEW_TILES else None


def _results_of(op: Any) -> int:
    """How many results the tiles can share out, if the op is a layer. Otherwise 0."""
    kind = op.get_type_name()
    if "Convolution" in kind:  # The compiler takes the images of a batch one by one.
        return math.prod(list(op.shape)[1:])
    if kind == "MatMul":  # A result that outgrows both operands waits on memory, so only the larger operand counts.
        return min(math.prod(op.shape), max(math.prod(op.get_input_shape(side)) for side in (0, 1)))
    if kind == "ScaledDotProductAttention":  # Its work is in its scores.
        return math.prod(list(op.shape)[:-1]) * list(op.get_input_shape(1))[-2]
    return 0
