"""Quicker forms of convolutions and means whose windows are wide, or whose strides are long.

The fast array takes windows up to 11 by 11, and needs an image of several rows to be busy. Intel's compiler cuts any
other layer into many thin ones, which then take tens or hundreds of times as long as their arithmetic.
"""

import math
from dataclasses import replace
from functools import partial, reduce
from itertools import product

import numpy as np

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import (
    add,
    concat,
    laid_out,
    narrow,
    pad,
    reshape,
    swap_last_axes,
    take_ranges,
    transpose,
    unviewed,
)
from jax_npu.compiler.ir.graph import Rule
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import CHANNELS_FIRST, CHANNELS_LAST, NO_PADS, sides_of
from jax_npu.target import Target

_ROW = 8  # A signal is folded into rows of this many samples.
_FEWEST_FOLDED_TAPS, _FEWEST_FOLDED_SAMPLES = 5, 64
_MOST_HOPS = 8  # A frame spans about this many hops at most, since each costs a copy of the signal.
_FEWEST_POOLED, _LEAST_POOLED_SIDE = 256, 8
_MOST_SHIFTED_WEIGHTS = 1 << 22  # Shifted copies of a filter grow as the square of its length.
# In training, the host rearranges the kernel in every step. A large one costs too much.
_MOST_WEIGHTS_BY_PHASE = 1 << 17


def _is_of_a_signal(node: ops.Convolving) -> bool:
    """Whether it is a layer along one axis. Such a layer's input has the shape (batch, channels, 1, samples)."""
    return node.rank == 4 and node.x.shape[2] == node.y.shape[2] == 1 and isinstance(node.y, ops.Stored)


def _padded(x: Node, axis: int, low: int, length: int) -> Node:
    """Pads x with `low` zeros at the start of the axis, and pads or cuts its end to make this length."""
    return pad(x, [(low, length - low - n) if i == axis else (0, 0) for i, n in enumerate(x.shape)])


def frames_by_matmul(node: Node, target: Target) -> Node | None:
    """Cuts a signal into frames and multiplies them by the kernel, as for an STFT, a filter or a layer on a waveform.

    With a short stride, one frame yields several samples. The matrix then holds the kernel at the offset of each.
    """
    if not isinstance(node, ops.Convolution) or not _is_of_a_signal(node) or (node.groups, node.dilations[1]) != (1, 1):
        return None
    (batch, outputs, _, samples), (_, channels, _, window), stride = node.shape, node.y.shape, node.strides[1]
    is_thin, is_wide = channels < target.lanes, window > target.widest_window
    if (stride > 1) + is_thin + is_wide < 2:
        return None
    shifts = min(math.ceil(window / _MOST_HOPS / stride), samples)
    hop, length, count = shifts * stride, window + (shifts - 1) * stride, math.ceil(samples / shifts)
    hops = math.ceil(length / hop)
    if hops > 2 * _MOST_HOPS or (shifts > 1 and shifts * outputs * length * channels > _MOST_SHIFTED_WEIGHTS):
        return None

    signal = _padded(transpose(node.x, CHANNELS_LAST), 2, node.pads[1][0], (count + hops - 1) * hop)
    rows = reshape(signal, (batch, count + hops - 1, hop * channels))
    widths = [min(hop, length - i * hop) * channels for i in range(hops)]
    frames = concat([narrow(narrow(rows, 1, i, i + count), 2, 0, width) for i, width in enumerate(widths)], 2)

    def shifted(kernel: np.ndarray) -> np.ndarray:
        taps = kernel[:, :, 0].swapaxes(1, 2)
        copies = [np.pad(taps, [(0, 0), (i * stride, length - window - i * stride), (0, 0)]) for i in range(shifts)]
        return np.concatenate(copies).reshape(shifts * outputs, length * channels)

    result = reshape(ops.Matmul(frames, swap_last_axes(laid_out(node.y, shifted))), (batch, 1, count * shifts, outputs))
    return transpose(narrow(result, 2, 0, samples), CHANNELS_FIRST)


def phases_as_channels(node: Node, target: Target) -> Node | None:
    """Makes a transposed convolution an ordinary one, with an output channel for each phase of its stride.

    With stride s, `out[q * s + p] = sum(x[q - a] * kernel[a * s + p] for a in ...)`: a short window for each phase p.
    """
    if not isinstance(node, ops.TransposedConvolution) or (node.rank, node.groups, node.dilations) != (4, 1, (1, 1)):
        return None
    weights = unviewed(node.y, ops.Reordering)
    (batch, outputs, *_), (_, inputs, *window), (down, across) = node.shape, node.y.shape, node.strides
    is_small_resident = isinstance(weights, ops.Resident) and weights.size <= _MOST_WEIGHTS_BY_PHASE
    if not isinstance(weights, ops.Stored) or not (max(window) > target.widest_window or is_small_resident):
        return None
    height, width = math.ceil(window[0] / down), math.ceil(window[1] / across)

    def by_phase(kernel: np.ndarray) -> np.ndarray:
        kernel = np.flip(kernel, (2, 3))  # An ordinary convolution reads its taps in the other order.
        kernel = np.pad(kernel, [(0, 0), (0, 0), (height * down - window[0], 0), (width * across - window[1], 0)])
        taps = kernel.reshape(outputs, inputs, height, down, width, across)[..., ::-1, :, ::-1]
        return taps.transpose(3, 5, 0, 1, 2, 4).reshape(-1, inputs, height, width)

    kernel = laid_out(node.y, by_phase)
    phases = ops.Convolution(node.x, kernel, 1, ((height - 1,) * 2, (width - 1,) * 2), (1, 1), (1, 1))

    rows, columns = phases.shape[2:]
    blocks = reshape(transpose(phases, CHANNELS_LAST), (batch * rows, columns, down, across * outputs))
    image = reshape(transpose(blocks, (0, 2, 1, 3)), (batch, rows * down, columns * across, outputs))
    kept = (range(crop, crop + length) for (crop, _), length in zip(node.pads, node.shape[2:], strict=True))
    return transpose(take_ranges(image, [range(batch), *kept, range(outputs)]), CHANNELS_FIRST)


def fold_signal(node: Node) -> Node | None:
    """Folds the signal of a depthwise convolution into rows of 8, so that its tap `8 * a + b` becomes tap (a, b).

    Each row is followed by the start of the next, which its windows reach into.
    """
    if not isinstance(node, ops.Convolution) or not _is_of_a_signal(node) or (stride := node.strides[1]) > _ROW:
        return None
    (batch, channels, _, count), window, dilation = node.shape, node.y.shape[3], node.dilations[1]
    samples = (count - 1) * stride + 1
    if not node.groups == node.x.shape[1] == channels or window < _FEWEST_FOLDED_TAPS:
        return None
    if samples < _FEWEST_FOLDED_SAMPLES * dilation:
        return None
    # The phases of a dilation are separate signals, so they become more channels.
    signals, rows = dilation * channels, math.ceil(samples / dilation / _ROW)
    height, width = math.ceil(window / _ROW), min(window, _ROW)
    signal = _padded(transpose(node.x, CHANNELS_LAST), 2, node.pads[1][0], (rows + height) * _ROW * dilation)
    grid = reshape(signal, (batch, rows + height, _ROW, signals))
    image = concat(
        [narrow(grid, 1, 0, rows + height - 1), narrow(narrow(grid, 1, 1, rows + height), 2, 0, width - 1)], 2
    )
    zeros = [(0, 0), (0, height * width - window)]
    kernel = laid_out(node.y, lambda w: np.tile(np.pad(w[:, 0, 0], zeros), (dilation, 1)).reshape(-1, 1, height, width))
    step = math.gcd(stride, _ROW) if dilation == 1 else 1  # The rest of the stride is taken from the result.
    folded = ops.Convolution(transpose(image, CHANNELS_FIRST), kernel, signals, NO_PADS, (1, step), (1, 1))
    result = reshape(transpose(folded, CHANNELS_LAST), (batch, 1, rows * _ROW * dilation // step, channels))
    return transpose(narrow(result, 2, 0, math.ceil(samples / step), stride // step), CHANNELS_FIRST)


def columns_as_channels(node: Node, target: Target) -> Node | None:
    """Makes channels of each 16 pixels in a row, for a filter with so few channels that most lanes would be idle."""
    match node:
        case ops.Convolution(x, ops.Stored(shape=(outputs, inputs, height, width)), 1, _, (1, 1), (1, 1)):
            (batch, _, rows, columns), block = node.shape, target.lanes
        case _:
            return None
    if outputs * inputs > width or max(outputs, inputs) >= block or columns < _FEWEST_FOLDED_SAMPLES:
        return None
    taps, blocks = math.ceil((width - 1) / block) + 1, math.ceil(columns / block)
    image = _padded(transpose(x, CHANNELS_LAST), 2, node.pads[1][0], (blocks + taps - 1) * block)
    image = transpose(reshape(image, (batch, x.shape[2], blocks + taps - 1, block * inputs)), CHANNELS_FIRST)

    def shifted(kernel: np.ndarray) -> np.ndarray:
        copies = [np.pad(kernel, [(0, 0), (0, 0), (0, 0), (i, taps * block - width - i)]) for i in range(block)]
        by_block = np.concatenate(copies).reshape(block * outputs, inputs, height, taps, block)
        return by_block.transpose(0, 4, 1, 2, 3).reshape(block * outputs, block * inputs, height, taps)

    wide = replace(node, x=image, y=laid_out(node.y, shifted), pads=(node.pads[0], (0, 0)))
    result = reshape(transpose(wide, CHANNELS_LAST), (batch, rows, blocks * block, outputs))
    return transpose(narrow(result, 2, 0, columns), CHANNELS_FIRST)


def window_in_pieces(node: Node, target: Target) -> Node | None:
    """Sums a wide depthwise convolution from pieces of its window that are as large as the array takes."""
    if not isinstance(node, ops.Convolution) or (node.rank, node.y.shape[1], node.dilations) != (4, 1, (1, 1)):
        return None
    window = node.y.shape[2:]
    if node.groups == 1 or max(window) <= target.widest_window or not isinstance(node.y, ops.Stored):
        return None
    x = transpose(pad(transpose(node.x, CHANNELS_LAST), [(0, 0), *node.pads, (0, 0)]), CHANNELS_FIRST)

    def piece(taps: tuple[range, ...]) -> Node:
        axes = zip(taps, node.shape[2:], node.strides, strict=True)
        pixels = (range(own.start, own.stop + (length - 1) * stride) for own, length, stride in axes)
        seen, kernel = (take_ranges(y, [*map(range, y.shape[:2]), *cut]) for y, cut in ((x, pixels), (node.y, taps)))
        return replace(node, x=seen, y=kernel, pads=NO_PADS)

    most = target.widest_window
    return reduce(add, map(piece, product(*([range(i, min(i + most, n)) for i in range(0, n, most)] for n in window))))


def pool_rows(node: Node) -> Node | None:
    """Takes the mean or the maximum of many tokens or pixels, with their channels last, by pooling them as an image."""
    if not isinstance(node, ops.ReduceMean | ops.ReduceMax) or node.axes != tuple(range(node.axes[0], node.rank - 1)):
        return None
    count, channels = node.x.size // node.size, node.shape[-1]
    if count < _FEWEST_POOLED or min(*(window := sides_of(count)), channels) < _LEAST_POOLED_SIDE:
        return None
    image = transpose(reshape(node.x, (node.size // channels, *window, channels)), CHANNELS_FIRST)
    kind = ops.AveragePool if isinstance(node, ops.ReduceMean) else ops.MaxPool
    return reshape(kind(image, window, window, NO_PADS), node.shape)


def rules(target: Target) -> list[Rule]:
    phases, columns, pieces = (
        partial(rule, target=target) for rule in (phases_as_channels, columns_as_channels, window_in_pieces)
    )
    return [phases, fold_signal, columns, pieces, pool_rows]
