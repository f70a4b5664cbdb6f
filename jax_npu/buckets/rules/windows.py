"""Convolutions and pools. A window that passes the true end must meet what the op's own padding would hold."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_npu.buckets.padding import Padding, identity_of, resized, take
from jax_npu.buckets.rules.table import Op, Unpaddable, has_symbols, lengths, rule
from jax_npu.buckets.sizes import Shape, Size, is_symbolic


class _Sweep(NamedTuple):
    """How windows move along one axis."""

    axis: int
    window: Size  # With its dilation.
    stride: int
    before: Size  # The op's own padding, before and after the axis.
    after: Size
    dilation: int  # Of the operand.
    count: Size  # Of the windows.

    @property
    def changes_nothing(self) -> bool:
        return (self.window, self.stride, self.before, self.after, self.dilation) == (1, 1, 0, 0, 1)


def _needs_a_shift(before: Size, padding: Padding) -> bool:
    """Whether the padding before an axis must be written out.

    "SAME" with a stride starts a step earlier for some lengths. And with a negative padding, XLA:CPU of JAX 0.10 reads
    past a convolution's operand at some lengths, of which the bucket's may be one.
    """
    return padding.bucket.varies(before) or padding.bucket.capacity(before) < 0


def _framed(
    x: jax.Array, shape: Shape, sweeps: Sequence[_Sweep], fill: Any, padding: Padding
) -> tuple[jax.Array, tuple[tuple[int, int], ...], tuple[int, ...]]:
    """An operand, a padding and dilations that give at least the capacity of results along each axis."""
    bucket, pads, dilations = padding.bucket, [], []
    if has_symbols([(each.stride, each.dilation) for each in sweeps]):
        raise Unpaddable("its strides and dilations must be fixed")
    overrun = [each.axis for each in sweeps if bucket.capacity(each.after) > 0 or is_symbolic(each.window)]
    x = padding.filled(x, shape, overrun, fill)
    for axis, window, stride, before, after, dilation, count in sweeps:
        needed = (max(bucket.capacity(count), 1) - 1) * stride + bucket.capacity(window)
        if _needs_a_shift(before, padding):
            x, before, after, dilation = padding.shifted(x, axis, before, dilation - 1, needed, fill), 0, 0, 1
        elif has_symbols(shape[axis], window, before, after):
            before, least = bucket.capacity(before), 0 if is_symbolic(after) else after
            after = max(needed - before - (x.shape[axis] - 1) * dilation - 1, least)
        pads.append((before, after))
        dilations.append(dilation)
    return x, tuple(pads), tuple(dilations)


def _spatial_lengths(op: Op) -> list[Size]:
    pairs = zip((*op.shapes, *op.results), op.params["dimension_numbers"], strict=True)
    return [shape[axis] for shape, axes in pairs for axis in axes[2:]]


@rule("conv_general_dilated", along=_spatial_lengths)
def convolution(op: Op, x: jax.Array, kernel: jax.Array) -> jax.Array:
    """In a kernel's gradient, the batch is the inputs' channels, and the kernel has a varying length."""
    params, (x_axes, kernel_axes, _) = op.params, op.params["dimension_numbers"]
    (x_shape, kernel_shape), outputs = op.shapes, op.shapes[1][kernel_axes[0]]
    for groups, axis in (params["batch_group_count"], x_axes[0]), (params["feature_group_count"], x_axes[1]):
        if groups != 1 and has_symbols(groups, x_shape[axis], outputs):
            raise Unpaddable("padding would move the borders of its groups")
    if not kernel.size:  # XLA refuses an empty window, as in the gradient of a convolution that has no results.
        return jnp.zeros(op.padding.bucket.capacities(op.results[0]), op.equation.outvars[0].aval.dtype)
    sweeps = [
        _Sweep(axis, (kernel_shape[tap] - 1) * spacing + 1, stride, before, after, dilation, op.results[0][out])
        for axis, tap, out, spacing, stride, (before, after), dilation in zip(
            *(axes[2:] for axes in params["dimension_numbers"]),
            *(params[name] for name in ("rhs_dilation", "window_strides", "padding", "lhs_dilation")),
            strict=True,
        )
    ]
    x, pads, dilations = _framed(op.padding.filled(x, x_shape, x_axes[1:2], 0), x_shape, sweeps, 0, op.padding)
    return op.bind(x, op.padding.filled(kernel, kernel_shape, kernel_axes[1:], 0), padding=pads, lhs_dilation=dilations)


def _pool_sweeps(op: Op, counts: Shape) -> list[_Sweep]:
    params, ones = op.params, [1] * len(counts)
    spacings, dilations = params.get("window_dilation", ones), params.get("base_dilation", ones)
    return [
        _Sweep(i, (window - 1) * spacings[i] + 1, params["window_strides"][i], before, after, dilations[i], counts[i])
        for i, (window, (before, after)) in enumerate(zip(params["window_dimensions"], params["padding"], strict=True))
    ]


def _pooled_lengths(op: Op) -> list[Size]:
    sweeps = _pool_sweeps(op, op.results[0])
    return lengths(op, [each.axis for each in sweeps if not each.changes_nothing])


def _require_fixed_windows(op: Op) -> None:
    if has_symbols(op.params["window_dimensions"]):
        raise Unpaddable("its window must be fixed; for a whole axis, write mean or max")


@rule("reduce_window_sum reduce_window_max reduce_window_min", along=_pooled_lengths)
def pool(op: Op, x: jax.Array) -> jax.Array:
    fill = identity_of(op.name.removeprefix("reduce_window_"), x.dtype)
    padding, shape, sweeps = op.padding, op.shapes[0], _pool_sweeps(op, op.results[0])
    for axis, length in enumerate(shape):
        whole = _Sweep(axis, length, 1, 0, 0, 1, 1)
        if sweeps[axis]._replace(stride=1) == whole:  # A global pool, whose stride is of no account.
            sweeps[axis] = whole
        elif is_symbolic(sweeps[axis].window):
            _require_fixed_windows(op)
    for axis in padding.varying(shape, range(x.ndim)) if op.name != "reduce_window_sum" else ():
        # A window that passes an end holds the entry at that end, so copies of it serve for the infinity.
        if _always_holds_an_entry(sweep := sweeps[axis], op):
            needed = (max(padding.bucket.capacity(sweep.count), 1) - 1) * sweep.stride + sweep.window
            places = np.arange(needed, dtype=np.int32) - padding.true(sweep.before)
            x = take(x, jnp.minimum(places, padding.true(shape[axis]) - 1), axis)
            shape, sweeps[axis] = (*shape[:axis], needed, *shape[axis + 1 :]), sweep._replace(before=0, after=0)
    x, pads, dilations = _framed(x, shape, sweeps, fill, padding)
    return op.bind(x, padding=pads, base_dilation=dilations, window_strides=tuple(each.stride for each in sweeps))


def _always_holds_an_entry(sweep: _Sweep, op: Op) -> bool:
    """Whether the windows reach past the true end, but have no holes and never lie wholly outside."""
    bounds = op.padding.bucket.bounds
    if has_symbols(sweep.window, sweep.stride):
        return False
    is_dense = sweep.dilation == op.params["window_dilation"][sweep.axis] == 1
    (before, _), (after, most) = bounds(sweep.before), bounds(sweep.after)
    return is_dense and min(before, after) >= 0 and most > 0 and bounds(sweep.before + sweep.after)[1] < sweep.window


@rule("select_and_gather_add", along=_pooled_lengths)
def pool_tangent(op: Op, tangent: jax.Array, x: jax.Array) -> jax.Array:
    _require_fixed_windows(op)
    sweeps = _pool_sweeps(op, op.results[0])
    x, pads, dilations = _framed(x, op.shapes[1], sweeps, _never_selected(op, x), op.padding)
    return op.bind(_framed(tangent, op.shapes[0], sweeps, 0, op.padding)[0], x, padding=pads, base_dilation=dilations)


def _never_selected(op: Op, x: jax.Array) -> Any:
    return identity_of("max" if op.params["select_prim"].name == "ge" else "min", x.dtype)


@rule("select_and_scatter_add", along=_pooled_lengths)
def pool_gradient(op: Op, cotangent: jax.Array, x: jax.Array) -> jax.Array:
    _require_fixed_windows(op)
    padding, (counts, shape) = op.padding, op.shapes
    sweeps = _pool_sweeps(op, counts)
    x, pads, _ = _framed(x, shape, sweeps, _never_selected(op, x), padding)
    windows = [
        (n + sum(pad) - each.window) // each.stride + 1 for n, pad, each in zip(x.shape, pads, sweeps, strict=True)
    ]
    pooled = [each.axis for each in sweeps if not each.changes_nothing]
    gradient = op.bind(resized(padding.filled(cotangent, counts, pooled, 0), windows), x, padding=pads)
    for each in sweeps:
        if _needs_a_shift(each.before, padding):  # The operand was shifted, so its gradient is shifted back.
            gradient = padding.shifted(
                gradient, each.axis, -each.before, 0, padding.bucket.capacity(shape[each.axis]), 0
            )
    return gradient
