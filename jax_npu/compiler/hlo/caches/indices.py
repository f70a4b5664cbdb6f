"""Computes the indices that a program's constants decide, such as the layer in `stack.at[layer].set(cache)`."""

import numpy as np

from jax_npu.compiler.hlo.program import Op, upstream

_MOST_ELEMENTS = 4096
_ARITHMETIC = {"add": np.add, "subtract": np.subtract, "multiply": np.multiply, "select": np.where}
_ARITHMETIC |= {"LT": np.less, "GE": np.greater_equal}  # JAX tests for a negative index with these.


class KnownIndices:
    def __init__(self) -> None:
        self._values: dict[Op, np.ndarray | None] = {}

    def __call__(self, op: Op, pick: slice) -> np.ndarray | None:
        """The picked elements of the op, if they are known."""
        op, pick = picked_column(op, pick)
        for x in upstream([op], lambda x: x in self._values or not _is_index(x)):
            if x not in self._values:
                inputs = [value for y in x.inputs if (value := self._values.get(y)) is not None]
                self._values[x] = _evaluate(x, inputs) if _is_index(x) and len(inputs) == len(x.inputs) else None
        return None if (value := self._values[op]) is None else value.ravel()[pick]


def picked_column(op: Op, pick: slice) -> tuple[Op, slice]:
    """The same elements, taken from their own column if the op joins columns of indices and the pick is one of them.

    In `cache.at[layer, :, position]`, the layer is then known although the position is not.
    """
    is_columns = op.name == "concatenate" and op.attribute("dimension").value == len(op.shape) - 1
    return (
        (op.inputs[pick.start], slice(None))
        if is_columns and pick.step == len(op.inputs) == op.shape[-1]
        else (op, pick)
    )


def _is_index(op: Op) -> bool:
    return op.dtype is not None and op.dtype.kind in "biu" and 0 < op.size <= _MOST_ELEMENTS


def _evaluate(op: Op, inputs: list[np.ndarray]) -> np.ndarray | None:
    match op.name:
        case "constant":
            return op.literal()
        case "iota":
            return np.indices(op.shape, op.dtype)[op.attribute("iota_dimension").value]
        case "convert" | "reshape":
            return inputs[0].astype(op.dtype).reshape(op.shape)
        case "broadcast_in_dim" if (axes := op.ints("broadcast_dimensions")) == tuple(sorted(axes)):
            new_axes = [axis for axis in range(len(op.shape)) if axis not in axes]
            return np.broadcast_to(np.expand_dims(inputs[0], new_axes), op.shape)
        case "concatenate":
            return np.concatenate(inputs, op.attribute("dimension").value)
        case "slice":
            return inputs[0][tuple(map(slice, *map(op.ints, ("start_indices", "limit_indices", "strides"))))]
        case "dynamic_slice":
            starts = (min(max(int(x), 0), n - m) for x, n, m in zip(inputs[1:], inputs[0].shape, op.shape, strict=True))
            return inputs[0][tuple(slice(at, at + n) for at, n in zip(starts, op.shape, strict=True))]
    function = _ARITHMETIC.get(op.direction or op.name)
    return function(*map(np.atleast_1d, inputs)).reshape(op.shape) if function else None  # type: ignore[operator]
