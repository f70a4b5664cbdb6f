"""Has NNCF quantise a region, as far as the tags on its weights ask."""

import contextlib
import io
import sys
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TextIO

import numpy as np

from jax_npu.compiler.emit.openvino_model import build_model, build_named_model, renumber
from jax_npu.compiler.hlo.program import Op
from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.copies import Compression, Copy, compression_of
from jax_npu.compiler.ir.graph import Unsupported, walk
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.plan.region import Region
from jax_npu.profiler.progress import progress
from jax_npu.runtime.arrays.tags import INT4, is_calibration, is_quantised
from jax_npu.runtime.quantise.exact import as_inputs
from jax_npu.runtime.quantise.nncf_import import import_nncf

Samples = Sequence[Sequence[np.ndarray]]  # The region's inputs, in each batch of a calibration.

_console_lock = threading.RLock()

_SMALLEST_WEIGHT = 1024
_MOST_RESULTS_A_WEIGHT = 4
_INT4_GROUP = 128
_VOCABULARY = 16384  # A language model's last layer suffers most from int4, so a layer this wide gets int8.


def layer_tags(region: Region, tags: Mapping[Op, int], constants: set[Op]) -> dict[Node, int]:
    """The tag of each layer that is to be compressed: the highest of the arrays that its weights are made from."""
    found: dict[Node, int] = {}
    for node in region.nodes:
        match node:
            case ops.Layer(_, ops.Constant(integers=None)) if node.origin:
                sources = walk(constants.intersection(node.origin.inputs), lambda op: op.inputs)
            case ops.Layer() if (weights := _resident_of(node)) and weights.has_floats:
                sources = [weights.source]
            case _:
                continue
        tag = max((tags.get(op, 0) for op in sources), default=0)
        if is_calibration(tag) or (is_quantised(tag) and node.inputs[1].size >= _SMALLEST_WEIGHT):
            found[node] = tag
    return found


def _resident_of(layer: Node) -> ops.Resident | None:
    """The resident weights of a dense layer, if integers would pay.

    The NPU would widen a convolution's integers again in each call. And it applies a dense layer's scales to the
    result, which costs more than the integers save if the result is much larger than the weights.
    """
    match layer:
        case ops.Matmul(_, (ops.Resident() as weights) | ops.Reshape(ops.Resident() as weights)):
            is_repeated_bias = not weights.strides[-1]
            return None if is_repeated_bias or layer.size > _MOST_RESULTS_A_WEIGHT * weights.size else weights
    return None


def resident_compressions(layers: Iterable[Node], int4: set[Node]) -> dict[Node, Compression]:
    """How the device copies of these layers' weights are compressed. NNCF compresses only constants."""
    found: dict[Node, Compression] = {}
    for layer in layers:
        if weights := _resident_of(layer):
            found[weights] = compression_of(layer.inputs[1].shape[-1], layer in int4)
    return found


def int4_layers(layers: Mapping[Node, int]) -> set[Node]:
    return {x for x, tag in layers.items() if tag == INT4 and isinstance(x, ops.Matmul) and x.shape[-1] < _VOCABULARY}


def compressed(region: Region, int4: set[Node], int8: set[Node], residents: Mapping[Node, Compression]) -> Any:
    model, names = build_named_model(region, residents)
    int4, int8 = ({layer for layer in layers if not _resident_of(layer)} for layers in (int4, int8))
    if not int4 and not int8:
        return model
    nncf = import_nncf()

    def only(chosen: set[Node]) -> Any:
        others = [name for node, name in names.items() if isinstance(node, ops.Layer | ops.Take) and node not in chosen]
        return nncf.IgnoredScope(names=others, validate=False)

    with progress("compressing weights"), _running_nncf(io.StringIO()):
        if int4:
            smaller_groups = nncf.AdvancedCompressionParameters(
                group_size_fallback_mode=nncf.GroupSizeFallbackMode.ADJUST
            )
            options = {"group_size": _INT4_GROUP, "all_layers": True, "advanced_parameters": smaller_groups}
            model = nncf.compress_weights(
                model, mode=nncf.CompressWeightsMode.INT4_SYM, ignored_scope=only(int4), **options
            )
        if int8:
            model = nncf.compress_weights(model, mode=nncf.CompressWeightsMode.INT8_SYM, ignored_scope=only(int8))
    renumber(model)
    return model


def calibrated(region: Region, samples: Samples) -> Any:
    nncf = import_nncf()
    model = build_model(region)
    dataset = nncf.Dataset([as_inputs(model, sample) for sample in samples])
    is_transformer = any(isinstance(node, ops.Attention | ops.Norm) for node in region.nodes)
    options = {"model_type": nncf.ModelType.TRANSFORMER} if is_transformer else {}
    # NNCF's overflow fix costs the first layer's weights one bit, to avoid a fault that only CPUs have.
    options["advanced_parameters"] = nncf.AdvancedQuantizationParameters(overflow_fix=nncf.OverflowFix.DISABLE)
    with _running_nncf(sys.stderr):  # NNCF draws its progress bars there.
        model = nncf.quantize(model, dataset, subset_size=len(samples), **options)
    renumber(model)
    return model


@contextlib.contextmanager
def _running_nncf(output: TextIO) -> Iterator[None]:
    """Sends NNCF's progress bars to `output` by swapping rich's console. Swapping stdout would affect every thread."""
    import rich.console  # It comes with NNCF.

    console = rich.get_console()
    with _console_lock:
        before = console.__dict__
        # If rich took the file for a terminal, it would swap `sys.stdout` itself.
        console.__dict__ = rich.console.Console(file=output, force_terminal=False, force_jupyter=False).__dict__
        try:
            yield
        except Exception as error:  # NNCF's errors share no base class.
            raise Unsupported(f"NNCF failed: {error}") from error
        finally:
            console.__dict__ = before


def describe(model: Any, copies: Iterable[Copy]) -> tuple[str, int]:
    """The format of a model's weights, and their bytes as the NPU holds them, where floats are f16."""
    sizes: Counter[str] = Counter()
    for copy in copies:
        sizes[(copy.integers or "f16").removeprefix("u")] += copy.nbytes
    for node in model.get_ordered_ops():
        if node.get_type_name() == "Constant":
            kind = node.get_output_element_type(0)
            name, bits = (
                (f"int{kind.bitwidth}", kind.bitwidth)
                if kind.bitwidth in (4, 8) and not kind.is_real()
                else ("f16", 16)
            )
            sizes[name] += int(np.prod(node.get_output_shape(0))) * bits // 8
    names = "+".join(
        sorted(name for name, size in sizes.items() if name != "f16" and size >= 0.01 * sum(sizes.values()))
    )
    has_activations = any(node.get_type_name() == "FakeQuantize" for node in model.get_ordered_ops())
    return (names or "f16") + ", int8 activations" * has_activations, sum(sizes.values())
