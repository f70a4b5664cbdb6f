"""Reads a call's arguments against `shapes`: which are traced, which axes vary, and the true sizes."""

import inspect
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_npu.buckets.sizes import is_symbolic, value_of, variables_of
from jax_npu.buckets.tracing import Type
from jax_npu.jax_bridge import calls

_ARRAYS = (jax.Array, jax.ShapeDtypeStruct, np.ndarray, np.generic)
_MOST_STRUCTURES = 64


@jax.tree_util.register_static
@dataclass(frozen=True)
class Static:
    """A value that is not traced, such as a flag or an Equinox model's activation."""

    value: Any
    kind: type  # Tells 1 from 1.0 and True.


class Call(NamedTuple):
    """A call without the values of its arrays."""

    tree: Any  # Of (args, kwargs), with the static leaves as a part of it.
    traced: list[int]  # The indices of the leaves that are not static.
    types: tuple[Type, ...]  # Of those traced leaves.
    sizes: dict[str, int]  # The true size of each variable.
    settings: Hashable  # JAX's configuration, such as the default precision of dots.


class Reader:
    def __init__(self, fn: Callable[..., Any], name: str, shapes: Any) -> None:
        self._name, self._shapes, self._static = name, shapes, calls.static_arguments(fn)
        self._parameters: list[str] = []
        with suppress(TypeError, ValueError):  # Not every callable has a signature.
            parameters = inspect.signature(fn).parameters.values()
            self._parameters = [x.name for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD]
        self._specs = lru_cache(_MOST_STRUCTURES)(self._specs_of)
        self._in_modules = lru_cache(_MOST_STRUCTURES)(_leaves_in_modules)

    def flatten(self, args: Any, kwargs: dict[str, Any]) -> tuple[list[Any], Any, tuple[Any, ...]]:
        """The leaves, their tree, and each one's *kind*: its abstract value, or a `Static`. Every call runs this."""
        if kwargs and isinstance(self._shapes, tuple):  # `shapes` goes by position, so f(a, b=1) becomes f(a, 1).
            kwargs = dict(kwargs)
            for name in self._parameters[len(args) : len(self._shapes)]:
                if name not in kwargs:
                    break
                args = (*args, kwargs.pop(name))
        if static := self._static:
            args = tuple(self._as_static(x) if {i, i - len(args)} & static else x for i, x in enumerate(args))
            kwargs = {name: self._as_static(x) if name in static else x for name, x in kwargs.items()}
        leaves, tree = jax.tree.flatten((args, kwargs))
        arrays = {kind for kind in set(map(type, leaves)) if issubclass(kind, jax.Array)}
        kinds = [x.aval if type(x) in arrays else self._kind(x, i, tree) for i, x in enumerate(leaves)]
        return leaves, tree, tuple(kinds)

    def _kind(self, leaf: Any, number: int, tree: Any) -> Any:
        if isinstance(leaf, _ARRAYS):
            return jax.typeof(leaf)
        if hasattr(leaf, "dtype") and hasattr(leaf, "shape") and not isinstance(leaf, type):
            raise TypeError(f"{self._name} got a {type(leaf).__name__}, and bucket takes arrays of JAX and NumPy")
        if number in self._in_modules(tree):
            return self._as_static(leaf)
        if type(leaf).__hash__ is object.__hash__ and not callable(leaf) and getattr(leaf, "__dict__", None):
            raise TypeError(
                f"{self._name} got a {type(leaf).__name__}, and would not notice a change of its attributes. "
                "Pass a pytree or a frozen dataclass."
            )
        is_number = isinstance(leaf, int | float | complex) and not isinstance(leaf, bool)
        return jax.typeof(leaf) if is_number else self._as_static(leaf)

    def _as_static(self, value: Any) -> Static:
        try:
            hash(value)
        except TypeError:
            raise TypeError(f"{self._name} got a {type(value).__name__}, which is static but has no hash") from None
        return Static(value, type(value))

    def read(self, tree: Any, kinds: Sequence[Any], settings: Hashable) -> Call:
        traced = [number for number, kind in enumerate(kinds) if not isinstance(kind, Static)]
        shapes, lengths = {number: kinds[number].shape for number in traced}, []
        for number, spec, place in self._specs(tree):
            if (shape := shapes.get(number)) is not None:
                try:
                    shapes[number] = formulas = _formulas_of(spec, shape)
                except (ValueError, IndexError, AssertionError) as error:
                    raise ValueError(
                        f"{place} of {self._name} has shape {shape}, which does not fit {spec!r}"
                    ) from error
                lengths += [(x, shape[i], f"axis {i} of {place}") for i, x in enumerate(formulas) if isinstance(x, str)]
        types = tuple(Type(shapes[number], kinds[number].dtype, kinds[number].weak_type) for number in traced)
        if len(traced) < len(kinds):
            tree = jax.tree.structure(tree.unflatten(kind if isinstance(kind, Static) else 0 for kind in kinds))
        return Call(tree, traced, types, dict(sorted(_solved(lengths).items())), settings)

    def _specs_of(self, tree: Any) -> list[tuple[int, str, str]]:
        """For each leaf that has a shape in `shapes`: its number, that shape, and its name."""
        args, _ = tree.unflatten(range(tree.num_leaves))
        shapes = self._shapes if isinstance(self._shapes, tuple) else (self._shapes,) * len(args)
        if len(shapes) != len(args):
            raise TypeError(
                f"`shapes` needs an entry for each positional argument. It has {len(shapes)}, "
                f"and {self._name} got {len(args)}. The entry for an argument whose shape is fixed is None."
            )
        found = []
        for position, (shape, argument) in enumerate(zip(shapes, args, strict=True)):
            try:
                prefix = jax.tree.map(lambda x: x or "", shape, is_leaf=lambda x: x is None)  # None is no leaf.
                specs = jax.tree.leaves(jax.tree.broadcast(prefix, argument))
            except ValueError as error:
                raise ValueError(f"argument {position} of {self._name} lacks the structure of {shape}") from error
            for (path, number), spec in zip(jax.tree.leaves_with_path(argument), specs, strict=True):
                found += [(number, spec, f"argument {position}{jax.tree_util.keystr(path)}")] if spec else []
        return found


def with_static_values(tree: Any) -> Any:
    """The tree with the value of each `Static` in its place."""
    return jax.tree.map(lambda x: x.value if type(x) is Static else x, tree, is_leaf=lambda x: type(x) is Static)


def _leaves_in_modules(tree: Any) -> frozenset[int]:
    """The indices of the leaves inside a callable node, such as an Equinox model.

    Python numbers there are static, since a module may branch on them, as Equinox's dropout does on a rate of 0.
    """
    parts = jax.tree.leaves(tree.unflatten(range(tree.num_leaves)), is_leaf=callable)
    return frozenset(jax.tree.leaves([part for part in parts if callable(part)]))


@lru_cache(4096)
def _formulas_of(spec: str, shape: tuple[int, ...]) -> tuple[int | str, ...]:
    """("t", 3) for "t, _" and (5, 3)."""
    sizes = jax.export.symbolic_shape(spec, like=shape)
    if len(sizes) != len(shape):
        raise ValueError(f"it has {len(shape)} axes")
    return tuple(str(size) if is_symbolic(size) else int(size) for size in sizes)


def _solved(lengths: Sequence[tuple[str, int, str]]) -> dict[str, int]:
    """The variables' values. Takes each varying axis as its formula, its length, and its place for a message."""
    values, sources = dict[str, int](), dict[str, str]()
    for formula, length, place in sorted(lengths, key=lambda each: len(variables_of(each[0]))):
        unknown = [name for name in variables_of(formula) if name not in values]
        if len(unknown) > 1:
            raise ValueError(f"bucket cannot tell {' from '.join(unknown)} by {place}, which is {formula}")
        for name in unknown:  # Takes the formula as a * name + b.
            at_0, at_1 = (value_of(formula, values | {name: n}) for n in (0, 1))
            values[name], sources[name] = max((length - at_0) // (at_1 - at_0 or 1), 0), place
        if value_of(formula, values) != length:
            known = ", ".join(f"{x} is {values[x]} in {sources[x]}" for x in variables_of(formula) if x not in unknown)
            raise ValueError(f"{place} has length {length}, which does not fit {formula}" + (known and f": {known}"))
    return values
