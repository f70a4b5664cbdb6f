"""Makes nodes. Moving data is simplified on the spot: identities vanish, chains merge, constants fold."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from jax_npu.compiler.graph import Node
from jax_npu.compiler.types import BOOL, F32, Shape, without_repeats

COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
LOGIC = ("logical_and", "logical_or", "logical_xor", "logical_not")
ARITHMETIC = ("add", "subtract", "multiply", "divide", "maximum", "minimum", "power", "select", "to_float")
FUNCTIONS = ("abs", "ceiling", "cos", "erf", "exp", "floor", "log", "round", "sign", "sin", "sqrt", "tanh")
ACTIVATIONS = (
    "clamp",
    "elu",
    "gelu",
    "hsigmoid",
    "hswish",
    "leaky_relu",
    "mish",
    "relu",
    "sigmoid",
    "softplus",
    "swish",
)
COMPOUND = ("erfc", "expm1", "log1p")  # Whole while activations are recognised, and spelled out afterwards.
ELEMENTWISE = frozenset(COMPARISONS + LOGIC + ARITHMETIC + FUNCTIONS + ACTIVATIONS + COMPOUND + ("fake_quantize",))
REDUCTIONS = frozenset({"reduce_sum", "reduce_mean", "reduce_max", "reduce_min"})  # They keep their axes, at length 1.
MOVEMENT = ("broadcast", "concat", "reshape", "reverse", "slice", "transpose", "upsample")
ALONG_AXES = REDUCTIONS | {"softmax", "log_softmax", "layer_norm", "rms_norm", "reverse"}

_FOLDS: dict[str, Any] = {name: getattr(np, name) for name in ("abs", "add", "subtract", "multiply", "divide")}
_FOLDS |= {"maximum": np.maximum, "equal": np.equal, "greater": np.greater, "select": np.where, "to_float": np.asarray}


def constant(value: Any, dtype: np.dtype = F32) -> Node:
    value = np.asarray(value)
    core = without_repeats(value).astype(dtype, copy=False)
    return broadcast(Node("constant", (), core.shape, {"value": core}, dtype), value.shape)


def _rearranged(x: Node, move: Callable[[np.ndarray], np.ndarray]) -> Node:
    """Of a constant, or a broadcast of one. Weights that came from integers keep them."""
    result = constant(move(array_of(x)), x.dtype)
    return with_integers(result, x.attrs["integers"].rearranged(move)) if "integers" in x.attrs else result


def with_integers(x: Node, integers: Any) -> Node:
    return x.on(integers=integers) if x.op == "constant" and integers and integers.fits_half else x


def array_of(node: Node) -> Any:
    """The array of a constant or of a broadcast of one, else None."""
    core = unbroadcast(node).value
    return None if core is None else np.broadcast_to(core, node.shape)


def unbroadcast(node: Node) -> Node:
    return node.inputs[0] if node.op == "broadcast" else node


def elementwise(op: str, *operands: Node | float, **attrs: Any) -> Node:
    rank = max(x.rank for x in operands if isinstance(x, Node))
    inputs = tuple(x if isinstance(x, Node) else constant(np.full((1,) * rank, x)) for x in operands)
    dtype = BOOL if op in COMPARISONS + LOGIC else inputs[1].dtype if op == "select" else F32
    if op in _FOLDS and all(x.op == "constant" for x in inputs):
        with np.errstate(all="ignore"):  # What is not finite sends the op to the host later on.
            return constant(_FOLDS[op](*(x.value for x in inputs)), dtype)
    return Node(op, inputs, np.broadcast_shapes(*(x.shape for x in inputs)), attrs, dtype)


def add(x: Node | float, y: Node | float) -> Node:
    return elementwise("add", x, y)


def subtract(x: Node | float, y: Node | float) -> Node:
    return elementwise("subtract", x, y)


def multiply(x: Node | float, y: Node | float) -> Node:
    return elementwise("multiply", x, y)


def divide(x: Node | float, y: Node | float) -> Node:
    return elementwise("divide", x, y)


def along(op: str, x: Node, axes: Iterable[int], **attrs: Any) -> Node:
    axes = tuple(sorted(axes))
    if op == "reduce_max" and x.op == "constant":
        return constant(x.value.max(axes, keepdims=True))
    shape = tuple(1 if op in REDUCTIONS and axis in axes else n for axis, n in enumerate(x.shape))
    return Node(op, (x,), shape, {"axes": axes, **attrs}, x.dtype)


def matmul(x: Node, y: Node) -> Node:
    """As NumPy's, for operands of rank 2 and up. Unlike those of other nodes, their ranks may differ."""
    return Node("matmul", (x, y), (*np.broadcast_shapes(x.shape[:-2], y.shape[:-2]), x.shape[-2], y.shape[-1]))


def broadcast(x: Node, shape: Sequence[int]) -> Node:
    return x if x.shape == tuple(shape) else Node("broadcast", (unbroadcast(x),), tuple(shape), dtype=x.dtype)


def reshape(x: Node, shape: Sequence[int]) -> Node:
    shape = tuple(shape)
    if x.op == "reshape":
        x = x.inputs[0]
    if x.shape == shape:
        return x
    if x.op == "constant":
        return _rearranged(x, lambda value: value.reshape(shape))
    if x.op == "broadcast" and (inner := regrouped(x.inputs[0].shape, x.shape, shape)) is not None:
        return broadcast(reshape(x.inputs[0], inner), shape)
    return Node("reshape", (x,), shape, dtype=x.dtype)


def reshape_operand(x: Node, before: Shape, after: Shape) -> Node:
    """Reshapes what broadcasts to `before` so that it broadcasts to `after`, repeating it no more than that takes."""
    varying = {axis for old, _ in axis_groups(before, after) if any(x.shape[i] > 1 for i in old) for axis in old}
    wide = broadcast(x, [n if axis in varying else 1 for axis, n in enumerate(before)])
    shape: Any = regrouped(wide.shape, before, after)
    return _rearranged(wide, lambda value: value.reshape(shape)) if x.op == "constant" else reshape(wide, shape)


def move_operand(x: Node, view: Node) -> Node:
    """Moves what broadcasts to the input of a reshape or a transpose along with it."""
    if view.op == "transpose":
        return transpose(x, view.attrs["order"])
    return reshape_operand(x, view.inputs[0].shape, view.shape)


def transpose(x: Node, order: Iterable[int]) -> Node:
    order = tuple(map(int, order))
    shape = tuple(x.shape[axis] for axis in order)
    if x.op == "transpose":
        return transpose(x.inputs[0], (x.attrs["order"][axis] for axis in order))
    if x.op == "constant":
        return _rearranged(x, lambda value: value.transpose(order))
    if x.op == "broadcast":
        return broadcast(transpose(x.inputs[0], order), shape)
    moved = [axis for axis in order if x.shape[axis] != 1]
    return reshape(x, shape) if moved == sorted(moved) else Node("transpose", (x,), shape, {"order": order}, x.dtype)


def swap_last_axes(x: Node) -> Node:
    return transpose(x, (*range(x.rank - 2), x.rank - 1, x.rank - 2))


def take_ranges(x: Node, ranges: Sequence[range]) -> Node:
    shape = tuple(map(len, ranges))
    if shape == x.shape:
        return x
    if unbroadcast(x).op == "constant":
        return _rearranged(x, lambda value: value[tuple(slice(r.start, r.stop, r.step) for r in ranges)])
    if x.op == "slice":
        outer = zip(x.attrs["ranges"], ranges, strict=True)
        return take_ranges(x.inputs[0], [whole[r.start : r.stop : r.step] for whole, r in outer])
    return Node("slice", (x,), shape, {"ranges": tuple(ranges)}, x.dtype)


def narrow(x: Node, axis: int, start: int, stop: int, step: int = 1) -> Node:
    return take_ranges(x, [range(start, stop, step) if i == axis else range(n) for i, n in enumerate(x.shape)])


def concat(parts: Sequence[Node], axis: int) -> Node:
    parts = [part for part in parts if part.size]
    shape = with_length(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    return parts[0] if len(parts) == 1 else Node("concat", tuple(parts), shape, {"axis": axis}, parts[0].dtype)


def reverse(x: Node, axes: Iterable[int]) -> Node:
    axes = tuple(axis for axis in axes if x.shape[axis] > 1)
    if unbroadcast(x).op == "constant":
        return _rearranged(x, lambda value: np.flip(value, axes))
    return along("reverse", x, axes) if axes else x


def pad(x: Node, widths: Sequence[tuple[int, int]], value: float = 0.0) -> Node:
    """Negative widths become a slice: OpenVINO's Pad corrupts the heap on some."""
    kept = [range(max(0, -low), n - max(0, -high)) for n, (low, high) in zip(x.shape, widths, strict=True)]
    shape = tuple(n + low + high for n, (low, high) in zip(x.shape, widths, strict=True))
    if not all(kept):
        return constant(np.broadcast_to(value, shape))
    x = take_ranges(x, kept)
    widths = tuple((max(0, low), max(0, high)) for low, high in widths)
    return x if x.shape == shape else Node("pad", (x,), shape, {"widths": widths, "value": value})


def with_length(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def axis_groups(before: Shape, after: Shape) -> list[tuple[list[int], list[int]]]:
    """The smallest runs of axes that a reshape turns into each other. Axes of length 1 are in none."""
    left, right = ([axis for axis, n in enumerate(shape) if n != 1] for shape in (before, after))
    groups = []
    while left:
        old, new = [left.pop(0)], [right.pop(0)]
        while excess := math.prod(before[axis] for axis in old) - math.prod(after[axis] for axis in new):
            short, supply = (new, right) if excess > 0 else (old, left)
            short.append(supply.pop(0))
        groups.append((old, new))
    return groups


def regrouped(operand: Shape, before: Shape, after: Shape) -> Shape | None:
    """The shape that broadcasts to `after` as `operand` does to `before`, if there is one."""
    shape = [1] * len(after)
    for old, new in axis_groups(before, after):
        varies = {operand[axis] != 1 for axis in old}
        if len(varies) > 1:
            return None
        for axis in new if varies.pop() else ():
            shape[axis] = after[axis]
    return tuple(shape)
