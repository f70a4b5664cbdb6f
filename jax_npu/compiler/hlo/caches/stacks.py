"""Follows the arguments of a block while they are cut apart, written to, and put together again, as KV caches are.

For `stack([cache[0].at[i].set(k), cache[1].at[i].set(v)])` it finds that the value is all of `cache`, with two writes.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, combinations
from math import prod

from jax_npu.compiler.hlo.axes import AxisMap, moved_axes, own_axes
from jax_npu.compiler.hlo.caches.indices import KnownIndices
from jax_npu.compiler.hlo.caches.writes import Start, has_index_columns, is_plain_set, starts_of, update_of, window_of
from jax_npu.compiler.hlo.groups import VIEWS, WRITES
from jax_npu.compiler.hlo.program import Block, Op
from jax_npu.compiler.ir.types import Shape, long_axes, with_length


@dataclass(frozen=True)
class Box:
    corner: Shape
    lengths: Shape

    def meets(self, other: "Box") -> bool:
        return all(a < d and c < b for (a, b), (c, d) in zip(self._ranges(), other._ranges(), strict=True))

    def holds(self, other: "Box") -> bool:
        return all(a <= c and d <= b for (a, b), (c, d) in zip(self._ranges(), other._ranges(), strict=True))

    def _ranges(self) -> list[tuple[int, int]]:
        return [(at, at + length) for at, length in zip(self.corner, self.lengths, strict=True)]


@dataclass(frozen=True)
class Part:
    """A value that equals a box cut from `source`, except where its `writes` have written."""

    source: Op
    box: Box
    axes: AxisMap  # For each long axis of the value, the axis of `source`.
    writes: frozenset[Op] = frozenset()
    # Whether making all of the writes on `source`, in program order, gives the value. After a `select` it may not.
    has_all_writes: bool = True
    # While a reshape has split or merged some axes, `axes` lacks them, and these are the shape and the axes before it.
    before_reshape: tuple[Shape, AxisMap] | None = None

    @property
    def is_whole(self) -> bool:
        return self.box.lengths == self.source.shape and self.axes == own_axes(self.source)

    def is_at(self, other: "Part") -> bool:
        return (self.source, self.box, self.axes) == (other.source, other.box, other.axes)

    def narrowed(self, window: Box) -> "Part":
        """The part that a window of the value shows."""
        corner, lengths = list(self.box.corner), list(self.box.lengths)
        for axis, own in self.axes.items():
            corner[own], lengths[own] = corner[own] + window.corner[axis], window.lengths[axis]
        axes = {axis: own for axis, own in self.axes.items() if lengths[own] > 1}
        return replace(self, box=Box(tuple(corner), tuple(lengths)), axes=axes)


Piece = tuple[Box, Part]  # A window of a value that is being put together, and what it holds.


class Parts:
    """The ops of a block that are parts of one of its `sources`, in program order."""

    def __init__(self, block: Block, sources: Iterable[Op]) -> None:
        self.of = {op: Part(op, Box((0,) * len(op.shape), op.shape), own_axes(op)) for op in sources}
        self.known = KnownIndices()
        self._pieces: dict[Op, list[Piece]] = {}  # What has been put into a new buffer so far, as `scan` does.
        for op in block.ops:
            if op.size and len(op.types) == 1 and any(x in self.of for x in op.inputs) and (part := self._follow(op)):
                self.of[op] = part

    def _follow(self, op: Op) -> Part | None:
        if op.name == "reshape":
            return _reshaped(self.of[op.inputs[0]], op)
        if reshaped := [x for x in op.inputs if x in self.of and self.of[x].before_reshape]:
            if op.name not in WRITES or reshaped != [op.inputs[0]] or not has_index_columns(op):
                return None
            old = self.of[op.inputs[0]]
            return replace(old, writes=old.writes | {op}, has_all_writes=False)
        if op.name in WRITES:
            return self._written(op) if has_index_columns(op) else None
        operands = op.inputs[1:] if op.name == "select" else op.inputs
        if not (first := self.of.get(operands[0])):
            return None
        if op.name in VIEWS and op.size == op.inputs[0].size and (moved := moved_axes(op)) is not None:
            return replace(first, axes={moved[axis]: own for axis, own in first.axes.items()})
        match op.name:
            case "slice" if set(op.ints("strides")) == {1}:
                return first.narrowed(Box(op.ints("start_indices"), op.shape))
            case "dynamic_slice" if window := self._window(starts_of(op.inputs[1:]), op.inputs[0].shape, op.shape):
                return first.narrowed(window)
            case "select" if (other := self.of.get(operands[1])) and other.is_at(first):
                return replace(first, writes=first.writes | other.writes, has_all_writes=False)
            case "concatenate" if all(x in self.of for x in operands):
                axis, origin = op.attribute("dimension").value, (0,) * len(op.shape)
                starts = accumulate((x.shape[axis] for x in operands), initial=0)
                windows = (Box(with_length(origin, axis, at), x.shape) for x, at in zip(operands, starts, strict=False))
                return self._joined(op, [*zip(windows, map(self.of.__getitem__, operands), strict=True)])
        return None

    def _written(self, op: Op) -> Part | None:
        old, piece = self.of.get(op.inputs[0]), self._piece(op)
        if not old:
            if not piece:
                return None
            pieces = self._pieces[op] = [*self._pieces.get(op.inputs[0], ()), piece]
            is_full = sum(prod(window.lengths) for window, _ in pieces) == op.size
            return self._joined(op, pieces) if is_full and _are_apart(pieces) else None
        if not piece or not (new := piece[1]).is_at(old.narrowed(piece[0])):
            return replace(old, writes=old.writes | {op}, has_all_writes=old.has_all_writes and is_plain_set(op))
        # The part goes back where it came from, as in `stack.at[layer].set(cache)`.
        stays_inside = all(new.box.holds(self.of[write].box) for write in new.writes - old.writes)
        has_all = old.has_all_writes and stays_inside and self._has_all(new, old.writes)
        return replace(old, writes=old.writes | new.writes, has_all_writes=has_all)

    def _piece(self, write: Op) -> Piece | None:
        """What the write puts where, if it sets one known window to a part."""
        update, (lengths, starts) = update_of(write), window_of(write)
        if update not in self.of or update.size != prod(lengths) or not is_plain_set(write):
            return None
        if not (window := self._window(starts, write.shape, lengths)):
            return None
        new, places = self.of[update], dict(zip(long_axes(update.shape), long_axes(lengths), strict=True))
        return window, replace(new, axes={places[axis]: own for axis, own in new.axes.items()})

    def _joined(self, op: Op, pieces: Sequence[Piece]) -> Part | None:
        """The part that the pieces make up, if they lie in the op as they do in their source."""
        start, first = min(pieces, key=lambda piece: piece[0].corner)
        if any(part.source is not first.source for _, part in pieces):
            return None
        axes: AxisMap = {}
        for window, part in pieces:
            axes |= part.axes
            # Pieces that are stacked along a new axis show by their corners which axis of the source that is.
            here, there = _differing(window.corner, start.corner), _differing(part.box.corner, first.box.corner)
            if len(here) == len(there) == 1:
                axes[here[0]] = there[0]
        if axes.keys() != own_axes(op).keys() or len(set(axes.values())) < len(axes):
            return None
        whole = replace(first, axes=axes).narrowed(Box(start.corner, op.shape))
        if not all(part.is_at(whole.narrowed(window)) for window, part in pieces):
            return None
        writes = frozenset().union(*(part.writes for _, part in pieces))
        return replace(whole, writes=writes, has_all_writes=all(self._has_all(part, writes) for _, part in pieces))

    def _has_all(self, part: Part, writes: frozenset[Op]) -> bool:
        """Whether the part has each of these writes that may touch it."""
        return part.has_all_writes and not any(part.box.meets(self.of[write].box) for write in writes - part.writes)

    def _window(self, starts: Mapping[int, Start], whole: Shape, lengths: Shape) -> Box | None:
        """The one window that starts there, if that is known and in range."""
        corner = [0] * len(whole)
        for axis, start in starts.items():
            if (known := self.known(*start)) is None or not 0 <= int(known[0]) <= whole[axis] - lengths[axis]:
                return None
            corner[axis] = int(known[0])
        return Box(tuple(corner), lengths)


def _reshaped(part: Part, reshape: Op) -> Part:
    """The part in another shape. An axis is kept if it has the same length, and as many elements come before it."""
    shape, axes = part.before_reshape or (reshape.inputs[0].shape, part.axes)
    own = {(prod(shape[:axis]), shape[axis]): axes[axis] for axis in axes}
    places = ((axis, (prod(reshape.shape[:axis]), reshape.shape[axis])) for axis in long_axes(reshape.shape))
    kept = {axis: own[place] for axis, place in places if place in own}
    return replace(part, axes=kept, before_reshape=None if len(kept) == len(axes) else (shape, axes))


def _are_apart(pieces: Sequence[Piece]) -> bool:
    return not any(a.meets(b) for (a, _), (b, _) in combinations(pieces, 2))


def _differing(corner: Shape, other: Shape) -> list[int]:
    return [axis for axis, (a, b) in enumerate(zip(corner, other, strict=True)) if a != b]
