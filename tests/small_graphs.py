"""What the tests of passes share."""

import itertools
import textwrap

import numpy as np

from jax_npu.compiler.emit.openvino_import import opset, ov
from jax_npu.compiler.emit.openvino_model import renumber
from jax_npu.compiler.emit.openvino_ops import as_type, emit, operands_of
from jax_npu.compiler.ir.builders import resident
from jax_npu.compiler.ir.graph import nodes_of, rewrite, walk
from jax_npu.compiler.ir.ops import Input, Magnitude, Magnitudes, Resident
from jax_npu.compiler.ir.printer import printed
from jax_npu.compiler.ir.types import F32
from jax_npu.compiler.ir.verify import verify
from jax_npu.compiler.plan.pipeline import passes
from jax_npu.runtime.device.opening import UNFUSED_CPU_PROPERTIES
from jax_npu.target import Target

PASSES = dict(passes(Target()))
_serials = itertools.count(1)


def given(*shape, dtype=F32, **known):
    """A new input, which no rewrite takes for another of the same type."""
    return Input(shape, next(_serials), dtype, **known)


def resident_weights(*shape):
    return resident(given(*shape), shape, Magnitudes(Magnitude(0.25), Magnitude(1)))


def after(step, *outputs):
    """Runs one rule, or the pass of this name, and verifies the graph before and after."""
    verify(outputs)
    counted = rewrite(list(outputs))  # Equal nodes merge, and each gets its number of users.
    result = PASSES[step](counted) if isinstance(step, str) else rewrite(counted, step)
    verify(result)
    return result


def assert_prints(outputs, text):
    assert printed(outputs) == textwrap.dedent(text).strip().splitlines()


def assert_unchanged(step, *outputs):
    assert _described(after(step, *outputs)) == _described(rewrite(list(outputs)))


def _described(outputs):
    """The printed graph, and what that leaves out: which input is which, and which nodes are the outputs."""
    nodes = nodes_of(outputs)
    return printed(outputs), [x.source for x in nodes if isinstance(x, Input)], [*map(nodes.index, outputs)]


def leaves_of(outputs):
    return [x for x in nodes_of(outputs) if isinstance(x, Input | Resident)]


def model_of(outputs, leaves):
    """An OpenVINO model of the graph, with a port for each of these leaves. No name in it depends on the graph."""
    ports = [opset.parameter(_port_shape(x), x.dtype) for x in leaves]
    by_source = {_identity(x): as_type(port, x.shape, x.dtype) for x, port in zip(leaves, ports, strict=True)}
    values = {}
    for node in walk(outputs, operands_of):
        is_leaf = isinstance(node, Input | Resident)
        values[node] = by_source[_identity(node)] if is_leaf else emit(node, *map(values.get, operands_of(node)))
    results = [opset.result(as_type(values[x], _port_shape(x), x.dtype)) for x in outputs]
    renumber(model := ov.Model(results, ports, "graph"))
    for number, op in enumerate([*ports, *results, *(result.input_value(0).get_node() for result in results)]):
        op.set_friendly_name(f"end_{number}")
    return model


def values_of(outputs, leaves):
    """The outputs in f32, for the same random leaves in each call."""
    random = np.random.default_rng(0)
    arrays = [
        random.standard_normal(_port_shape(x), F32)
        if x.dtype == F32
        else random.integers(2, size=_port_shape(x)).astype(x.dtype)
        for x in leaves
    ]
    compiled = ov.Core().compile_model(model_of(outputs, leaves), "CPU", UNFUSED_CPU_PROPERTIES)
    return [x.astype(F32).reshape(-1) for x in compiled(arrays).to_tuple()]


def _port_shape(node):
    return list(node.shape) if 0 < node.rank <= 4 else [node.size]


def _identity(leaf):
    """What a rewrite's copy of the leaf has in common with it."""
    return tuple(getattr(leaf, name) for name in leaf.attribute_fields)
