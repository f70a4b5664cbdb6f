"""Chooses which of a region's weights are compressed, and how, by the tags on their arrays."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jax_npu.compiler.hlo.dots import whole_operands
from jax_npu.compiler.hlo.program import Op
from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.compression import WIDEST, compression_of
from jax_npu.compiler.ir.copies import Compression, Copy
from jax_npu.compiler.ir.graph import walk
from jax_npu.compiler.ir.levels import bits_of
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.plan.region import Region
from jax_npu.runtime.arrays.tags import FORMAT_TAGS, is_calibration, is_quantised

_SMALLEST_WEIGHT = 1024
_MOST_RESULTS_A_WEIGHT = 4
_VOCABULARY = 16384  # A language model's last layer suffers most from int4, so a layer this wide gets int8.


def layer_tags(region: Region, tags: Mapping[Op, int], constants: set[Op], has_host: bool) -> dict[Node, int]:
    """The tag of each layer that is to be compressed: the highest of the arrays that its weights are made from."""
    found: dict[Node, int] = {}
    for node in region.nodes:
        match node:
            # Only an exported model's stack of experts is a constant. The layer's op reads it through a gather.
            case ops.Matmul() if not has_host and node.origin and _constant_of(node):
                sources = walk(constants.intersection(whole_operands(node.origin)), lambda op: op.inputs)
            case ops.Layer(_, ops.Constant(integers=None)) if node.origin:
                sources = walk(constants.intersection(node.origin.inputs), lambda op: op.inputs)
            case ops.Layer() if (weights := _resident_of(node)) and weights.has_floats:
                sources = walk([weights.source], lambda op: op.inputs)
            case _:
                continue
        tag = max((tags.get(op, 0) for op in sources), default=0)
        if is_calibration(tag) or (is_quantised(tag) and node.inputs[1].size >= _SMALLEST_WEIGHT):
            found[node] = tag
    return found


def _constant_of(layer: Node) -> ops.Constant | None:
    """The constant floats that are a dense layer's weights, or of which it picks some rows."""
    match layer:
        case ops.Matmul(_, ops.Constant(integers=None) as weights):
            return weights
        case ops.Matmul(_, ops.Take(ops.Constant(integers=None, rank=2) as weights, _, 0), (_, True)):
            return weights
    return None


def _resident_of(layer: Node) -> ops.Resident | None:
    """The resident weights of a dense layer, if integers would pay.

    The NPU would widen a convolution's integers again in each call. And it applies a dense layer's scales to the
    result, which costs more than the integers save if the result is much larger than the weights.
    """
    match layer:
        case ops.Matmul(_, (ops.Resident() as weights) | ops.Reshape(ops.Resident() as weights)):
            is_repeated_bias = not weights.strides[-1]
            return None if is_repeated_bias or layer.size > _MOST_RESULTS_A_WEIGHT * weights.size else weights
        case ops.Matmul(_, ops.Take((ops.Resident() as experts) | ops.Reshape(ops.Resident() as experts)), (_, True)):
            return experts
    return None


def compressions_of(layers: Mapping[Node, int], narrowest: str) -> dict[Node, Compression]:
    """How to compress the weights of layers with these tags, as `build_model` takes it, down to the given format."""
    names = {tag: name for name, tag in FORMAT_TAGS.items() if tag <= FORMAT_TAGS[narrowest]}
    found = {}
    for layer, tag in layers.items():
        weights, is_dense = layer.inputs[1], isinstance(layer, ops.Matmul)
        may_be_narrow = is_dense and layer.shape[-1] < _VOCABULARY and not is_calibration(tag)
        inputs = weights.size // weights.shape[0]
        if is_dense:  # A constant is (inputs, outputs), and a resident weight is (outputs, inputs).
            inputs = weights.shape[-2 if isinstance(weights, ops.Constant) else -1]
        name = names.get(tag, narrowest) if may_be_narrow else WIDEST
        # Intel's compiler takes NF4 for one matrix, but not for a stack, and the CPU device crashes on a Gather of it.
        if name == "nf4" and (weights.rank > 2 or isinstance(weights, ops.Take)):
            name = "int4"
        table = _constant_of(layer) if isinstance(weights, ops.Take) else None
        found[_resident_of(layer) or table or layer] = compression_of(inputs, name)
    return found


def describe(model: Any, copies: Iterable[Copy]) -> tuple[str, int]:
    """The format of a model's weights, and their bytes as the NPU holds them, where floats are f16."""
    from jax_npu.compiler.emit.openvino_groups import NO_WEIGHT  # These load OpenVINO.
    from jax_npu.compiler.emit.openvino_integers import LEVEL_TYPES

    sizes: Counter[str] = Counter()
    for copy in copies:
        sizes[_format_of(copy.integers)] += copy.nbytes
    for node in model.get_ordered_ops():
        if node.get_type_name() == "Constant" and NO_WEIGHT not in node.get_rt_info():
            kind = next((name for name, each in LEVEL_TYPES.items() if each == node.get_output_element_type(0)), None)
            sizes[_format_of(kind)] += int(np.prod(node.get_output_shape(0))) * (bits_of(kind) if kind else 16) // 8
    total = sizes.total()
    names = "+".join(sorted(name for name, size in sizes.items() if name != "f16" and size >= 0.01 * total))
    has_activations = any(node.get_type_name() == "FakeQuantize" for node in model.get_ordered_ops())
    return (names or "f16") + ", int8 activations" * has_activations, total


def _format_of(kind: str | None) -> str:
    return "f16" if not kind else "fp8" if kind.startswith("float8") else kind.removeprefix("u")
