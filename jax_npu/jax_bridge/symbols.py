"""Wraps JAX's symbolic sizes, so that a `Watcher` sees how a traced function compares them.

JAX answers `t == 1` with False, although t may be 1. It raises for `t >= 2` unless it can prove the answer.
"""

import dis
import operator
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, lru_cache
from types import CodeType, FrameType, SimpleNamespace
from typing import Any, Protocol

import jax
import numpy as np
from jax._src.export import shape_poly
from jax._src.interpreters import partial_eval
from jax._src.lax import convolution
from jax._src.nn import functions
from jax._src.numpy import indexing

from jax_npu.jax_bridge import private_names
from jax_npu.source_lines import JAX_FOLDER, is_installed

_PASSING_ON = os.path.dirname(np.__file__) + os.sep, __file__  # Code that only compares on behalf of its caller.
# JAX's core knows that `t == 1` may wrongly be False. Much of its NumPy and SciPy believes the answer, as a user does.
_LIKE_A_USER = tuple(os.path.join(JAX_FOLDER, "_src", name, "") for name in ("numpy", "scipy", "third_party"))
# In these files of those folders, equal sizes only save some work, and the result is the same.
_ONLY_SHORTCUTS = "einsum.py", "indexing.py", "util.py", "vectorize.py"
_OPERATORS = {"__ge__", "__gt__", "__le__", "__lt__"}


class Watcher(Protocol):
    def respelled(self, size: Any) -> Any:
        """JAX has made this quotient, remainder, maximum or minimum. Returns an equal size to use in its place."""

    def bounds(self, size: Any) -> tuple[int, int] | None:
        """The size's least and greatest value. None leaves it to JAX, which needs minutes for seven nested `//`."""

    def taken_as_nonzero(self, size: Any, frame: FrameType) -> None:
        """The frame's code got False for `a == b`, without a proof. `size` is `a - b`."""

    def is_not_negative(self, size: Any, frame: FrameType) -> bool | None:
        """Answers `size >= 0`, which JAX cannot decide. With None, JAX raises its own error."""


_watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    with private_names():
        _install()
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


@cache
def _install() -> None:
    """Outside `watching`, the wrappers change nothing."""
    kind: Any = shape_poly._DimExpr
    jax_is_equal, jax_hash, jax_is_at_least = kind.__eq__, kind.__hash__, shape_poly._geq_decision
    jax_bounds = shape_poly._bounds_decision

    def bounds(size: Any, precision: Any) -> tuple[float, float]:
        watcher = _watcher.get()
        return (watcher and isinstance(size, kind) and watcher.bounds(size)) or jax_bounds(size, precision)

    def is_equal(size: Any, other: Any) -> Any:
        answer = jax_is_equal(size, other)
        if not answer and (watcher := _watcher.get()) and _trusts_equality(frame := _asker()):
            if isinstance(other, jax.Array | np.ndarray):
                return size.__jax_array__() == other
            if isinstance(other, float | np.floating) and other.is_integer():
                other = int(other)
            if isinstance(other, int | np.integer) or (isinstance(other, kind) and other.scope is size.scope):
                watcher.taken_as_nonzero(size - other, frame)
        return answer

    def differs(size: Any, other: Any) -> Any:
        return ~answer if isinstance(answer := is_equal(size, other), jax.Array) else not answer

    def hash_of(size: Any) -> int:
        """`t in {1, 2}` is False without any comparison that could be watched, since the hashes differ."""
        if _watcher.get() and not is_in_jax(frame := sys._getframe(1)) and _is_a_search(frame.f_code, frame.f_lasti):
            raise TypeError(f"a set or a dict cannot be searched for {size}, but a tuple can")
        return jax_hash(size)

    def is_at_least(e1: Any, e2: Any, cmp_str: Any) -> bool:
        try:
            return jax_is_at_least(e1, e2, cmp_str)
        except shape_poly.InconclusiveDimensionOperation:
            watcher, frame = _watcher.get(), _asker()
            is_a_proof = "shape_poly" in frame.f_code.co_filename  # JAX's own reasoning on sizes expects the error.
            if watcher is None or is_a_proof or (answer := watcher.is_not_negative(e1 - e2, frame)) is None:
                raise
            return answer

    kind.__eq__, kind.__ne__, kind.__bool__, kind.__hash__ = is_equal, differs, lambda size: differs(size, 0), hash_of
    shape_poly._geq_decision = is_at_least
    shape_poly._bounds_decision = bounds
    jax_operation = kind._from_operation

    def operation(*args: Any, **kwargs: Any) -> Any:
        size, watcher = jax_operation(*args, **kwargs), _watcher.get()
        return watcher.respelled(size) if watcher and isinstance(size, kind) else size

    kind._from_operation = staticmethod(operation)
    _lift_refusals(kind)


def _lift_refusals(kind: Any) -> None:
    """Lets a symbolic size stand in a few places where JAX takes an int and an array, but not that."""
    jax_power, jax_indices = kind.__pow__, indexing.eliminate_deprecated_list_indexing

    def is_watched(size: Any) -> bool:
        return isinstance(size, kind) and bool(_watcher.get())

    def power(size: Any, exponent: Any, modulo: Any = None) -> Any:
        """Allows `t**-0.5`."""
        is_a_float = isinstance(exponent, float | np.floating) or (isinstance(exponent, int) and exponent < 0)
        if is_a_float and is_watched(size):
            return size.__jax_array__() ** float(exponent)
        return jax_power(size, exponent, modulo)

    def as_an_index(index: Any) -> Any:
        """Allows `x[t - 1]`. And JAX would warn of its own use of int64, if a NumPy array indexes a symbolic axis."""
        if isinstance(index, np.ndarray) and index.dtype == np.int64 and _watcher.get():
            return index.astype(jax.dtypes.canonicalize_dtype(np.int64))
        return index.__jax_array__() if is_watched(index) else index

    def indices(given: Any) -> tuple[Any, ...]:
        return tuple(map(as_an_index, jax_indices(given)))

    def index(size: Any) -> Any:
        """The gradient of a strided convolution has a symbolic padding, which only this conversion refuses."""
        return size if is_watched(size) else operator.index(size)

    def positions(*ends: Any) -> Any:
        """`dot_product_attention` makes the mask of its `local_window_size` from `range(t)`."""
        return jax.numpy.arange(*ends) if any(map(is_watched, ends)) else range(*ends)

    vars(functions)["range"] = positions
    kind.__pow__, vars(indexing)["eliminate_deprecated_list_indexing"] = power, indices
    vars(convolution)["operator"] = SimpleNamespace(**vars(operator) | {"index": index})


def expanded(jaxpr: Any) -> Any:
    """The jaxpr with plain primitives for each high-level one, such as later releases have for `searchsorted`."""
    return partial_eval.lower_jaxpr2(jaxpr) if jaxpr.is_high else jaxpr


def lines_of(error: Exception) -> Iterator[tuple[str, int]]:
    """Files and lines, from the innermost outwards. An error in `expanded` has those that wrote the equation too."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        yield frame.f_code.co_filename, line
        if frame.f_code.co_name == "lower_jaxpr" and (equation := frame.f_locals.get("eqn")):
            written_at = equation.source_info.traceback
            yield from ((each.file_name, each.line_num) for each in (written_at.frames if written_at else ()))


def is_in_jax(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(JAX_FOLDER)


def _trusts_equality(frame: FrameType) -> bool:
    """Whether the frame's result may depend on the answer of `==`, as that of `jnp.array_equal` does."""
    file = frame.f_code.co_filename
    return not is_in_jax(frame) or (file.startswith(_LIKE_A_USER) and not file.endswith(_ONLY_SHORTCUTS))


@lru_cache(1024)
def _is_a_search(code: CodeType, offset: int) -> bool:
    """Whether the instruction is `key in table`, `table.get(key)` or the user's own `table[key]`.

    A missing key gives no error there, or one that may be caught. A library's `table[key]` reads its own cache.
    """
    *earlier, last = (each for each in dis.get_instructions(code) if each.offset <= offset)

    def start(each: dis.Instruction) -> Any:
        return each.positions and (each.positions.lineno, each.positions.col_offset)

    calls_get = "CALL" in last.opname and any(each.argval == "get" and start(each) == start(last) for each in earlier)
    is_a_subscript = last.opname == "BINARY_SUBSCR" or (last.opname, last.argrepr) == ("BINARY_OP", "[]")
    return calls_get or last.opname == "CONTAINS_OP" or (is_a_subscript and not is_installed(code.co_filename))


def _asker() -> FrameType:
    """The frame that wrote the comparison, and not one that only passes it on, as `!=` and NumPy do."""
    frame = sys._getframe()
    while frame.f_back and (frame.f_code.co_filename.startswith(_PASSING_ON) or frame.f_code.co_name in _OPERATORS):
        frame = frame.f_back
    return frame
