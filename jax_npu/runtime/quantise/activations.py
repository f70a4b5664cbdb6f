"""Has NNCF give a region int8 weights and activations, from samples of the region's inputs."""

import contextlib
import logging
import os
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from jax_npu.compiler.emit.openvino_model import build_named_model, renumber
from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.graph import Unsupported, walk
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.plan.region import Region
from jax_npu.runtime.quantise.exact import as_inputs

_console_lock = threading.RLock()


def calibrated(region: Region, samples: Sequence[Sequence[np.ndarray]], has_host: bool) -> Any:
    nncf = import_nncf()
    model, names = build_named_model(region, {})
    dataset = nncf.Dataset([as_inputs(model, sample) for sample in samples])
    is_transformer = any(isinstance(node, ops.Attention | ops.Norm) for node in region.nodes)
    options = {"model_type": nncf.ModelType.TRANSFORMER} if is_transformer else {}
    # NNCF's overflow fix costs the first layer's weights one bit, to avoid a fault that only CPUs have.
    options["advanced_parameters"] = nncf.AdvancedQuantizationParameters(overflow_fix=nncf.OverflowFix.DISABLE)
    if not has_host:
        options["ignored_scope"] = nncf.IgnoredScope(_outside_the_layers(model, region, names), validate=False)
    with _running_nncf():
        model = nncf.quantize(model, dataset, subset_size=len(samples), **options)
    renumber(model)
    return model


def _outside_the_layers(model: Any, region: Region, names: Mapping[Node, str]) -> list[str]:
    """The ops of an exported model that the host would run exactly: look-ups, masks, and what follows the last layer.

    Int8 would round a position, and in a sum with a mask it would leave nothing of the scores.
    """
    products = (node for node in region.nodes if isinstance(node, ops.Layer | ops.Attention))
    layers = {names[node] for node in products if not node.origin or node.origin.is_dot}  # Pooling is a matmul too.
    masked = {names[node] for node in region.nodes if isinstance(node, ops.Add) and node.is_mask}
    order = model.get_ordered_ops()
    starts = [op for op in order if op.get_friendly_name() in layers]
    before = walk(starts, lambda op: [x.get_node() for x in op.input_values()])
    after = walk(starts, lambda op: [x.get_node() for port in op.outputs() for x in port.get_target_inputs()])
    between = set(before).intersection(after)
    computed = (op for op in order if op.get_type_name() not in ("Constant", "Parameter", "Result"))
    return [*masked, *(op.get_friendly_name() for op in computed if op not in between)]


@contextlib.contextmanager
def _running_nncf() -> Iterator[None]:
    """Sends NNCF's progress bars to stderr by swapping rich's console. Swapping stdout would affect every thread."""
    import rich.console  # It comes with NNCF.

    console = rich.get_console()
    with _console_lock:
        before = console.__dict__
        # If rich took the file for a terminal, it would swap `sys.stdout` itself.
        console.__dict__ = rich.console.Console(file=sys.stderr, force_terminal=False, force_jupyter=False).__dict__
        try:
            yield
        except Exception as error:  # NNCF's errors share no base class.
            raise Unsupported(f"NNCF failed: {error}") from error
        finally:
            console.__dict__ = before


@cache
def import_nncf() -> Any:
    """Imports Intel's quantiser so that it sends no telemetry. This file's imports have done the same for OpenVINO."""
    was_set = "NNCF_CI" in os.environ
    os.environ.setdefault("NNCF_CI", "1")  # NNCF then replaces its sender with a stub.
    try:
        import nncf
    finally:
        if not was_set:
            del os.environ["NNCF_CI"]
    nncf.set_log_level(logging.ERROR)
    return nncf
