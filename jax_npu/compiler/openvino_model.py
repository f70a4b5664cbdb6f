"""Writes a region's graph as an OpenVINO model, node for node."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jax_npu.compiler import nodes
from jax_npu.compiler.graph import Node, faults_left_to_the_host
from jax_npu.compiler.openvino_import import opset, ov
from jax_npu.compiler.openvino_integers import dequantised
from jax_npu.compiler.program import Op, walk
from jax_npu.compiler.region import Region
from jax_npu.compiler.types import BF16, F32

Value = Any  # An OpenVINO node.
_MAX_PORT_RANK = 4  # Intel's compiler refuses inputs and outputs of high rank. Their bytes are the same when flat.


def build_model(region: Region) -> Any:
    return build_named_model(region)[0]


@faults_left_to_the_host()
def build_named_model(region: Region) -> tuple[Any, dict[Node, str]]:
    """The model of the region's graph, and the name that each node has in it."""
    parameters = {op: opset.parameter(_port_shape(op.shape), _port_dtype(op)) for op in region.inputs}
    values: dict[Node, Value] = {}
    for node in walk(region.outputs, _operands):
        if node.op == "input":
            values[node] = _as(parameters[node.attrs["source"]], node.shape, node.dtype)
        else:
            operands = (values[x] for x in _operands(node))
            values[node] = EMITTERS[node.op](node, *operands)

    dtypes = [*map(_port_dtype, region.results), *[F32] * (len(region.outputs) - len(region.results))]
    outputs = [_as(values[x], _port_shape(x.shape), t) for x, t in zip(region.outputs, dtypes, strict=True)]
    model = ov.Model([opset.result(output) for output in outputs], list(parameters.values()), "region")
    renumber(model)
    return model, {node: value.get_friendly_name() for node, value in values.items()}


def renumber(model: Any) -> None:
    """OpenVINO numbers nodes and ports across the whole process. Equal regions must give equal files."""
    for number, ov_node in enumerate(model.get_ordered_ops()):
        ov_node.set_friendly_name(f"{ov_node.get_type_name()}_{number}")
    for number, port in enumerate([*model.inputs, *model.outputs]):
        port.get_tensor().set_names({f"port_{number}"})


def _port_shape(shape: Sequence[int]) -> list[int]:
    return (
        [int(np.prod(shape[: 1 - _MAX_PORT_RANK])), *shape[1 - _MAX_PORT_RANK :]]
        if len(shape) > _MAX_PORT_RANK
        else list(shape) or [1]
    )


def _port_dtype(op: Op) -> np.dtype:
    return F32 if op.dtype == BF16 else op.dtype  # The NPU has no bf16, so the plugin converts it as it copies.


def _as(value: Value, shape: Sequence[int], dtype: np.dtype) -> Value:
    if value.get_output_element_type(0) != ov.Type(dtype):
        value = opset.convert(value, ov.Type(dtype))
    return value if list(value.get_output_shape(0)) == list(shape) else opset.reshape(value, _ints(shape), False)


def _ints(values: Any) -> Value:
    return ov.op.Constant(np.array(values, np.int64))


def _float(value: float) -> Value:
    return ov.op.Constant(np.array(value, F32))


def _constant(value: np.ndarray) -> Value:
    return ov.op.Constant(np.array(value, order="C"))


def _weights(node: Node, arrange: Callable[[np.ndarray], np.ndarray]) -> Value:
    if "integers" in node.attrs:
        return dequantised(node.attrs["integers"].rearranged(arrange))
    return _constant(arrange(node.value))


def _operands(node: Node) -> tuple[Node, ...]:
    """Not the weights of a layer, which its emitter arranges as the kernels want them."""
    if node.op == "matmul":
        return tuple(x for x in node.inputs if x.op != "constant")
    if node.op in ("convolution", "transposed_convolution") and node.inputs[1].op == "constant":
        return node.inputs[:1]
    return node.inputs


def _matmul(node: Node, *operands: Value) -> Value:
    x, y = node.inputs
    left = _constant(x.value) if x.op == "constant" else operands[0]
    right = _weights(y, lambda part: part.swapaxes(-1, -2)) if y.op == "constant" else operands[-1]
    swap_x, swap_y = node.attrs["swapped"]
    return opset.matmul(left, right, swap_x, swap_y or y.op == "constant")


def _window(node: Node) -> dict[str, list[int]]:
    begin, end = zip(*node.attrs["pads"], strict=True)
    return {"strides": list(node.attrs["strides"]), "pads_begin": list(begin), "pads_end": list(end)}


def _convolution(node: Node, x: Value, kernel: Value | None = None) -> Value:
    groups, transposed = node.attrs["groups"], node.op == "transposed_convolution"
    outputs, *rest = node.inputs[1].shape
    shape = [outputs, *rest] if groups == 1 else [groups, outputs // groups, *rest]
    order = list(range(len(shape)))
    if transposed:  # Its kernel has input channels first.
        order[-node.rank], order[1 - node.rank] = order[1 - node.rank], order[-node.rank]
    if kernel is None:
        kernel = _weights(node.inputs[1], lambda part: part.reshape(shape).transpose(order))
    else:
        kernel = _as(kernel, shape, F32)
        kernel = opset.transpose(kernel, _ints(order)) if transposed else kernel
    name = "group_" * (groups > 1) + "convolution" + "_backprop_data" * transposed
    return getattr(opset, name)(x, kernel, dilations=list(node.attrs["dilations"]), **_window(node))


def _slice(node: Node, x: Value) -> Value:
    cut = [(axis, r) for axis, r in enumerate(node.attrs["ranges"]) if len(r) < node.inputs[0].shape[axis]]
    # Older compilers for 3720 refuse strides along several axes at once, so the last axis is cut from flat rows.
    if sum(r.step > 1 for _, r in cut) > 1 and cut[-1][0] == node.rank - 1:
        rows = _as(_cut(x, cut[:-1]), (node.size // node.shape[-1], node.inputs[0].shape[-1]), node.dtype)
        return _as(_cut(rows, [(1, cut[-1][1])]), node.shape, node.dtype)
    return _cut(x, cut)


def _cut(x: Value, ranges: list[tuple[int, range]]) -> Value:
    columns = zip(*((r.start, r[-1] + 1, r.step, axis) for axis, r in ranges), strict=True)
    return opset.slice(x, *map(_ints, columns))


def _reverse(node: Node, x: Value) -> Value:
    for axis in node.attrs["axes"]:
        x = opset.gather(x, _constant(np.arange(node.shape[axis], dtype=np.int32)[::-1]), _ints(axis))
    return x


def _pad(node: Node, x: Value) -> Value:
    begin, end = zip(*node.attrs["widths"], strict=True)
    return opset.pad(x, _ints(begin), _ints(end), "constant", _float(node.attrs["value"]))


def _rms_norm(node: Node, x: Value) -> Value:
    """As one op, so that no square is ever held in half precision."""
    axes = node.attrs["axes"]
    length = int(np.prod([node.shape[axis] for axis in axes]))
    if node.rank > 3 and axes == (node.rank - 1,):  # At rank 4, the compiler for 3720 fails on the gain that follows.
        x, axes = _as(x, (1, node.size // length, length), F32), (2,)
    unit = opset.normalize_l2(x, _ints(axes), node.attrs["epsilon"] * length, "add")
    return _as(opset.multiply(unit, _float(length**0.5)), node.shape, F32)


def _upsample(node: Node, x: Value) -> Value:
    before = node.inputs[0].shape
    if node.rank == 4 and before[:2] == node.shape[:2] and node.dtype == F32:
        sizes, axes = _ints(node.shape[2:]), _ints([2, 3])
        return opset.interpolate(
            x, sizes, "nearest", "sizes", coordinate_transformation_mode="asymmetric", nearest_mode="floor", axes=axes
        )
    shape = list(before)
    for axis in (axis for axis in range(node.rank) if before[axis] != node.shape[axis]):
        column = [int(np.prod(shape[: axis + 1])), 1, int(np.prod(shape[axis + 1 :]))]
        x = opset.broadcast(_as(x, column, node.dtype), _ints([column[0], node.shape[axis] // before[axis], column[2]]))
        shape[axis] = node.shape[axis]
    return _as(x, shape, node.dtype)


def _transpose(node: Node, x: Value) -> Value:
    """At a high rank, axes that move together are merged first."""
    order, shape = node.attrs["order"], node.inputs[0].shape
    if node.rank <= _MAX_PORT_RANK:
        return opset.transpose(x, _ints(order))
    long_axes = [axis for axis in range(node.rank) if shape[axis] > 1]
    moved = [long_axes.index(axis) for axis in order if axis in long_axes]
    firsts = [axis for i, axis in enumerate(moved) if i == 0 or axis != moved[i - 1] + 1]
    runs = np.split([shape[axis] for axis in long_axes], sorted(firsts)[1:])
    merged = _as(x, [int(run.prod()) for run in runs], node.dtype)
    return _as(opset.transpose(merged, _ints([sorted(firsts).index(axis) for axis in firsts])), node.shape, node.dtype)


def _attention(node: Node, queries: Value, keys: Value, values: Value, bias: Value | None = None) -> Value:
    if node.inputs[1].shape[1] < node.shape[1]:  # The compiler for 3720 does not broadcast them by itself.
        keys, values = (opset.broadcast(x, _ints([*node.shape[:2], *list(x.shape)[2:]])) for x in (keys, values))
    return opset.scaled_dot_product_attention(queries, keys, values, bias or _float(0), _float(1))


def _fake_quantize(node: Node, x: Value, *ends: Value) -> Value:
    """The CPU device may take ranges that vary along any axis for ranges along axis 1, so that is where they go."""
    if list(x.shape) != list(node.shape):  # Unlike other ops, it does not broadcast its input.
        x = opset.broadcast(x, _ints(node.shape))
    axes = [axis for axis in range(node.rank) if any(end.shape[axis] > 1 for end in node.inputs[1:])]
    if axes not in ([], [1]):
        start, stop = axes[0], axes[-1] + 1
        shape = [int(np.prod(part)) for part in (node.shape[:start], node.shape[start:stop], node.shape[stop:], ())]
        span = [n if start <= axis < stop else 1 for axis, n in enumerate(node.shape)]
        x = _as(x, shape, F32)
        ends = tuple(_constant(np.broadcast_to(end.value, span).reshape(1, -1, 1, 1)) for end in node.inputs[1:])
    return _as(opset.fake_quantize(x, *ends, node.attrs["levels"]), node.shape, F32)


def _same_name(node: Node, *operands: Value) -> Value:
    return getattr(opset, node.op)(*operands)


EMITTERS: dict[str, Callable[..., Value]] = {
    **dict.fromkeys(nodes.ELEMENTWISE, _same_name),
    **dict.fromkeys(nodes.REDUCTIONS, lambda n, x: getattr(opset, n.op)(x, _ints(n.attrs["axes"]), True)),
    "average_pool": lambda n, x: opset.avg_pool(
        x, kernel_shape=list(n.attrs["window"]), exclude_pad=False, **_window(n)
    ),
    "attention": _attention,
    "broadcast": lambda n, x: opset.broadcast(x, _ints(n.shape)),
    "clamp": lambda n, x: opset.clamp(x, n.attrs["low"], n.attrs["high"]),
    "concat": lambda n, *parts: opset.concat(list(parts), n.attrs["axis"]),
    "constant": lambda n: _constant(n.value),
    "convolution": _convolution,
    "elu": lambda n, x: opset.elu(x, 1.0),
    "fake_quantize": _fake_quantize,
    "gelu": lambda n, x: opset.gelu(x, n.attrs["mode"]),
    "layer_norm": lambda n, x: opset.mvn(x, _ints(n.attrs["axes"]), True, n.attrs["epsilon"], n.attrs["mode"]),
    "leaky_relu": lambda n, x: opset.prelu(x, _constant(np.array([n.attrs["slope"]], F32))),
    "log_softmax": lambda n, x: opset.log_softmax(x, *n.attrs["axes"]),
    "matmul": _matmul,
    "max_pool": lambda n, x: ov.opset1.max_pool(x, kernel_shape=list(n.attrs["window"]), **_window(n)),
    "pad": _pad,
    "reshape": lambda n, x: opset.reshape(x, _ints(n.shape), False),
    "reverse": _reverse,
    "rms_norm": _rms_norm,
    "round": lambda n, x: opset.round(x, "half_to_even"),
    "slice": _slice,
    "softmax": lambda n, x: opset.softmax(x, *n.attrs["axes"]),
    "swish": lambda n, x: opset.swish(x, _float(n.attrs["beta"])),
    "take": lambda n, x, positions: opset.gather(x, positions, _ints(n.attrs["axis"])),
    "to_float": lambda n, x: opset.convert(x, ov.Type.f32),
    "transpose": _transpose,
    "upsample": _upsample,
    "transposed_convolution": _convolution,
    "update": lambda n, x, positions, rows: opset.scatter_update(x, positions, rows, _ints(n.attrs["axis"])),
}
