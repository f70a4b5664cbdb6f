"""Chooses the properties that Intel's compiler gets for a region, above all how many tiles share each layer.

Each further tile speeds up the arithmetic, and adds transfers of its own to every layer. So large layers gain by more
tiles, and small ones by fewer. docs/performance.md has the estimates that the bounds come from.
"""

import math
from collections.abc import Collection, Sequence
from statistics import mean

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import unviewed
from jax_npu.compiler.ir.copies import Copy
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.passes.recognise.attention import steps_to
from jax_npu.compiler.plan.region import Region
from jax_npu.target import TILES, Target

_FEW_TILES, _SOME_TILES = 2, 4
_FEW_RESULTS, _MANY_RESULTS = 40_000, 100_000
_FEW_WEIGHT_BYTES = 2e6
_SMALLEST_LAYER = 100_000  # A matmul with fewer weights, such as a rotary embedding's, says nothing of the model.
_USERS_CHOICES = {"NPU_TILES", "NPU_DPU_GROUPS", "PERFORMANCE_HINT"}  # Each decides the tiles.


def properties_of(region: Region, copies: Sequence[Copy], users: Collection[str]) -> dict[str, str]:
    """`copies` are the region's resident weights, and `users` the names of the properties that the user has set."""
    has_integers = any(copy.integers for copy in copies)
    # Without this property, the compiler widens the integer weights that a model takes as inputs.
    properties = {"NPU_COMPILER_DYNAMIC_QUANTIZATION": "YES"} if has_integers else {}
    if _USERS_CHOICES.isdisjoint(users) and (tiles := _tiles_for(region, bytes_per_weight=1 if has_integers else 2)):
        properties["NPU_TILES"] = str(tiles)
    return properties


def choices_of(target: Target) -> list[int]:
    """The numbers of tiles for small, medium and large layers, such as 2, 4 and 6. Empty if there is no choice."""
    default, most = TILES.get(target.platform, (0, 0))  # A chip that is newer than this table is left to the compiler.
    return [min(tiles, target.tiles) for tiles in (_FEW_TILES, _SOME_TILES, most)] if default < most else []


def _tiles_for(region: Region, bytes_per_weight: int) -> int | None:
    """The number of tiles, by the size of the region's average layer. None leaves it to the compiler."""
    target, layers = region.target, _layers_of(region)
    if not layers or not (choices := choices_of(target)):
        return None
    (few, some, many), average = choices, mean(layers.values())
    is_small = average <= _FEW_RESULTS and _has_few_weights([*layers], bytes_per_weight)
    tiles = few if is_small else many if average >= _MANY_RESULTS else some
    return None if tiles == min(TILES[target.platform].default, target.tiles) else tiles


def _layers_of(region: Region) -> dict[Node, int]:
    """The number of results of each layer. Attention that goes group by group counts as one, with all its scores."""
    layers = {node: results for node in region.nodes if (results := _results_of(node))}
    for node in region.nodes:
        if isinstance(node, ops.Concat) and all(isinstance(part, ops.Matmul) for part in node.parts):
            scores = [found[0] for part in node.parts if (found := steps_to(unviewed(part.inputs[0])))]
            if len(scores) == len(node.parts):
                layers = {x: results for x, results in layers.items() if x not in (*scores, *node.parts)}
                layers[node] = sum(x.size for x in scores)
    return layers


def _has_few_weights(layers: list[Node], bytes_per_weight: int) -> bool:
    if any(isinstance(node, ops.Convolving) for node in layers):
        return False
    weights = sorted(x.y.size for x in layers if isinstance(x, ops.Matmul) and x.y.size >= _SMALLEST_LAYER)
    # The largest layer is left out, since it is usually the one that scores the vocabulary.
    return bool(weights) and bytes_per_weight * mean(weights[:-1] or weights) <= _FEW_WEIGHT_BYTES


def _results_of(node: Node) -> int:
    """How many results the tiles can share out, if the node is a layer. Otherwise 0."""
    match node:
        case ops.Layer(ops.Broadcast()):  # It only repeats a bias.
            return 0
        case ops.Convolving():  # The compiler takes the images of a batch one by one.
            return math.prod(node.shape[1:])
        case ops.Matmul(x, y):  # A result that outgrows both operands waits on memory, so only the larger one counts.
            return min(node.size, max(x.size, y.size))
        case ops.Attention(_, keys):  # Its work is in its scores.
            return math.prod(node.shape[:-1]) * keys.shape[-2]
    return 0
