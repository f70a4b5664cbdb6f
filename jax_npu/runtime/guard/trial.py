"""Runs a region's graph on the CPU, with a chosen part of its values rounded to half precision.

It runs one node at a time, in NumPy or else in OpenVINO. Layers repeat, so few kinds of node have to be compiled.
One model with a rounding switch on each value would have twenty times the region's ops, and take seconds to compile.
"""

from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jax_npu.compiler.crashes import falling_back_on_a_crash
from jax_npu.compiler.emit.openvino_import import opset, ov
from jax_npu.compiler.emit.openvino_ops import as_type, emit
from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import unviewed
from jax_npu.compiler.ir.graph import walk
from jax_npu.compiler.ir.levels import LEVELS, bits_of
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import F32, HALF_MAX, HALF_NORMAL, LEAST_LAYER_EPSILON
from jax_npu.compiler.plan.region import Region
from jax_npu.runtime.device.opening import UNFUSED_CPU_PROPERTIES
from jax_npu.runtime.guard.comparison import relative_error

_MOST_KEPT_BYTES = 1 << 28
_SAMPLES = 4099  # About this many elements of a value show its error.
_HALF_ROUNDING, _MUCH_GROWTH = 2.0**-11, 8
_ELEMENTS_WORTH_THREADS = 1 << 20  # On a smaller node, threads mostly wait for each other, and long on a busy machine.


class Trial:
    def __init__(self, region: Region, inputs: Sequence[np.ndarray], saturate: bool) -> None:
        """`inputs` has the value of each port of the region's model."""
        self._nodes, self._saturate = region.nodes, saturate
        self.values = [x for x in self._nodes if x.dtype == F32 and not isinstance(x, ops.Movement)]
        self.readers: dict[Node, list[Node]] = defaultdict(list)
        for node in self._nodes:
            for x in node.inputs:
                self.readers[unmoved(x)].append(node)
        self._last_reader = {x: node for node in self._nodes for x in node.inputs}
        self.ports: dict[Any, np.ndarray] = dict(zip([*region.orders, *region.residents], inputs, strict=True))
        self._rounded_leaves: dict[Node, np.ndarray] = {}

        self._core, self._requests = ov.Core(), dict[object, Any]()
        # If all values fit in memory, a run recomputes only those that its choice of rounding changes.
        self._keeps_values = sum(4 * x.size for x in self._nodes) <= _MOST_KEPT_BYTES
        self._kept: dict[Node, np.ndarray] = {}
        self._rounded: set[Node] = set()

        # Each node's largest magnitude in f32, which is NaN if it holds one.
        self.largest = {node: float(np.abs(value).max(initial=0)) for node, value in self._run(rounded=set())}
        self._results = region.outputs[: len(region.results)]
        # A check that fails in f32 too says nothing about rounding.
        self._nan_checks = [x for x in region.outputs[len(region.results) :] if np.isfinite(self.largest[x])]

    def results(self, unrounded: Container[Node]) -> list[np.ndarray]:
        """The results with all values but these rounded. They are all NaN if one of the region's NaN checks fails."""
        wanted, rounded = {*self._results, *self._nan_checks}, {x for x in self.values if x not in unrounded}
        return self._checked({node: value for node, value in self._run(rounded) if node in wanted})

    def magnifier_of(self, rounded: Sequence[Node]) -> Node | None:
        """The node at which the relative error grows most if only these values are rounded, if it grows much at any."""

        def samples(chosen: set[Node]) -> dict[Node, np.ndarray]:
            runs = self._run(chosen)
            return {x: value.flat[:: 1 + x.size // _SAMPLES] for x, value in runs if x.dtype == F32}

        exact, errors = samples(set()), defaultdict[Node, float](lambda: _HALF_ROUNDING)
        for node, value in samples(set(rounded)).items():
            is_judged = np.abs(exact[node]) < HALF_MAX
            if is_judged.any():
                errors[node] = np.clip(relative_error(value[is_judged], exact[node][is_judged]), _HALF_ROUNDING, 1)
        growth = {node: errors[node] / max(errors[x] for x in node.inputs) for node in self.values if node.inputs}
        return max((node for node in growth if growth[node] > _MUCH_GROWTH), key=growth.__getitem__, default=None)

    def results_from(self, given: Mapping[Node, np.ndarray]) -> list[np.ndarray]:
        """Like `results`, but some nodes have the given values, and no other is rounded."""
        return self._checked(self.values_of([*self._results, *self._nan_checks], given))

    def values_of(self, wanted: Sequence[Node], given: Mapping[Node, np.ndarray]) -> dict[Node, np.ndarray]:
        """The values that follow, in f32, from the ports and from the given values of some nodes."""
        nodes = [node for node in walk(wanted, lambda x: () if x in given else x.inputs) if node not in given]
        values, reads = dict(given), Counter([*wanted, *(x for node in nodes for x in node.inputs)])
        for node in nodes:
            values[node] = self._compute(node, values)
            for x in node.inputs:
                reads[x] -= 1
                if not reads[x]:
                    del values[x]
        return {node: values[node] for node in wanted}

    def _checked(self, found: Mapping[Node, np.ndarray]) -> list[np.ndarray]:
        # A check that has saturated stands for an infinity.
        is_finite = all(np.isfinite(found[x]) and abs(found[x]) != HALF_MAX for x in self._nan_checks)
        return [found[x] if is_finite else np.full_like(found[x], np.nan) for x in self._results]

    def _run(self, rounded: set[Node]) -> Iterator[tuple[Node, np.ndarray]]:
        values, changed = self._kept, rounded ^ self._rounded
        self._rounded = rounded
        for node in self._nodes:
            if node not in values or node in changed or not changed.isdisjoint(node.inputs):
                changed.add(node)
                values[node] = self._compute_in_half(node, values) if node in rounded else self._compute(node, values)
            yield node, values[node]
            for x in set(node.inputs):
                if not self._keeps_values and self._last_reader[x] is node:
                    del values[x]

    def _compute_in_half(self, node: Node, values: Mapping[Node, np.ndarray]) -> np.ndarray:
        if isinstance(node, ops.LayerNorm):  # Intel's compiler raises its epsilon.
            node = replace(node, epsilon=max(node.epsilon, LEAST_LAYER_EPSILON))
        if node.inputs:
            return _to_half(self._compute(node, values), self._saturate)
        if node not in self._rounded_leaves:  # Intel's compiler clamps constants.
            self._rounded_leaves[node] = _to_half(self._leaf(node), self._saturate or isinstance(node, ops.Constant))
        return self._rounded_leaves[node]

    def _compute(self, node: Node, values: Mapping[Node, np.ndarray]) -> np.ndarray:
        operands = [values[x] for x in node.inputs]
        match node:
            case ops.Input() | ops.Stored():
                return self._leaf(node)
            case ops.Reshape():
                return operands[0].reshape(node.shape)
            case ops.Transpose(_, order):
                return operands[0].transpose(order)
        if fold := type(node).fold:
            with np.errstate(all="ignore"):
                return np.asarray(fold(*operands), node.dtype)
        attributes = (getattr(node, name) for name in node.attribute_fields)
        kind = type(node), *attributes, *((x.shape, x.dtype) for x in node.inputs)
        if kind not in self._requests:
            is_small = sum(x.size for x in node.inputs) < _ELEMENTS_WORTH_THREADS
            properties = UNFUSED_CPU_PROPERTIES | ({"INFERENCE_NUM_THREADS": "1"} if is_small else {})
            self._requests[kind] = self._core.compile_model(_model_of(node), "CPU", properties).create_infer_request()
        return self._requests[kind].infer(operands, share_inputs=True)[0]

    def _leaf(self, node: Node) -> np.ndarray:
        match node:
            case ops.Constant(value):
                pass
            case ops.Input(source=source):
                value = self.ports[source]
            case ops.Resident(stored=stored):
                value = self.ports[node]
                if stored in LEVELS and bits_of(stored) == 4:  # Its port has two codes in each byte.
                    value = np.stack([value & 15, value >> 4], -1).reshape(-1)[: node.size]
                value = LEVELS[stored][value] if stored in LEVELS else value
        return np.asarray(value, node.dtype, order="C").reshape(node.shape)


def unmoved(node: Node) -> Node:
    """The value that the node only moves or repeats. A concatenation counts as a value of its own."""
    return unviewed(node, ops.ToShape | ops.Reordering | ops.Slice | ops.Opaque)


@falling_back_on_a_crash("writing the model")
def _model_of(node: Node) -> Any:
    """The node alone, with a port for each operand, so that it serves the other layers too."""
    ports = [opset.parameter(list(x.shape), x.dtype) for x in node.inputs]
    value = emit(node.on(*(ops.Input(x.shape, x, x.dtype) for x in node.inputs)), *ports)
    return ov.Model([opset.result(as_type(value, node.shape, node.dtype))], ports)


def _to_half(x: np.ndarray, saturate: bool) -> np.ndarray:
    """Adds and subtracts a number whose last f32 bit is worth x's last f16 bit, which is faster than NumPy's cast."""
    with np.errstate(all="ignore"):
        step = np.abs(x).clip(1.5 * HALF_NORMAL, HALF_MAX) * 2**13
        near = x + step - step
        if np.abs(near).max(initial=0) <= HALF_MAX:
            return near
        return np.where(np.abs(near) > HALF_MAX, np.copysign(HALF_MAX if saturate else np.inf, x), near)
