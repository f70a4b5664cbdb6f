"""Warns of a function that keeps compiling for new shapes, and writes the call of `bucket` that would stop it."""

import inspect
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import jax

from jax_npu.compiler.hlo.locations import source_line
from jax_npu.compiler.request import Source
from jax_npu.jax_bridge import calls
from jax_npu.log import warn_once

_SHAPES_WITHOUT_A_WARNING = 8
_MOST_BUCKETS = 3  # For each variable.
_VARIABLES = "nmkjihgf"


class Arguments(NamedTuple):
    """The shapes of a call. A *part* is an array, or a pytree that is no dict, list or tuple, such as a module."""

    name: str = ""
    tree: Any = None  # Of the parts of the positional arguments. None if the user's own arguments are not known.
    parts: Sequence[Sequence[tuple[int, ...]]] = ()  # For each part, the shapes of its leaves.
    is_bucketed: bool = False


class _Placeholder(str):
    __repr__ = str.__str__


_seen: defaultdict[str, dict[int, Arguments]] = defaultdict(dict)


def current_arguments() -> Arguments:
    if (call := calls.first_call()) is None:
        return Arguments()
    if "true_sizes" in call.kwargs:
        return Arguments(is_bucketed=True)
    name, args = getattr(call.function, "__name__", ""), call.args
    if call.is_from_a_library:
        return Arguments(name)
    with suppress(TypeError, ValueError):  # `bucket` too finds a keyword argument's position by the signature.
        args = inspect.signature(call.function).bind(*call.args, **call.kwargs).args
    parts, tree = jax.tree.flatten(args, is_leaf=lambda x: type(x) not in (dict, list, tuple))
    return Arguments(name, tree, [[getattr(x, "shape", ()) for x in jax.tree.leaves(part)] for part in parts])


def notice(source: Source, arguments: Arguments | None) -> None:
    """Counts one more shape for which the function is compiled for the NPU, and warns if there are too many."""
    if arguments is None or arguments.is_bucketed:
        return
    first_dot = next(op for op in source.program.ops if op.is_dot)
    where = f"{source.signature.name} ({source_line(first_dot)})"
    if len(seen := _seen[where]) > _SHAPES_WITHOUT_A_WARNING:  # It has had its warning.
        return
    seen[hash(source.signature.arguments)] = arguments
    if len(seen) > _SHAPES_WITHOUT_A_WARNING:
        alike = [each for each in seen.values() if _structure(each) == _structure(arguments)]
        warn_once(
            f"{where} keeps compiling for new shapes, and the NPU's compiler is slow. "
            f"For a few compiles and the same results, use: {_call_of_bucket(alike)}"
        )


def _structure(arguments: Arguments) -> Any:
    return arguments.tree, [[len(shape) for shape in part] for part in arguments.parts]


def _call_of_bucket(seen: Sequence[Arguments]) -> str:
    variables: dict[tuple[int, ...], str] = {}  # Axes that had equal lengths in every call share a variable.

    def axis(lengths: tuple[int, ...]) -> str:
        name = _VARIABLES[count] if (count := len(variables)) < len(_VARIABLES) else f"n{count}"
        return variables.setdefault(lengths, name) if len(set(lengths)) > 1 else "_"

    def spec(shapes: Sequence[tuple[int, ...]]) -> str | None:
        axes = [axis(lengths) for lengths in zip(*shapes, strict=True)]
        count = max((number + 1 for number, name in enumerate(axes) if name != "_"), default=0)
        return ", ".join(axes[:count] + ["..."] * (count < len(axes))) if count else None

    def entry(part: Sequence[Sequence[tuple[int, ...]]]) -> str | None:
        specs = [spec(shapes) for shapes in zip(*part, strict=True)]
        if len(set(specs)) > 1:
            return _Placeholder(f"<a pytree like this argument, with the leaves {specs}>")
        return specs[0] if specs else None

    name = seen[0].name or "<the function>"
    entries = [entry(part) for part in zip(*(each.parts for each in seen), strict=True)]
    if not variables:
        return f"jax_npu.bucket({name}, <a shape such as 'b, t', or None, for each argument>)"
    sizes = {variable: _buckets_for(lengths) for lengths, variable in variables.items()}
    return f"jax_npu.bucket({name}, {tuple(map(_shortened, seen[0].tree.unflatten(entries)))}, {sizes})"


def _shortened(entry: Any) -> Any:
    """None in place of each subtree in which nothing varies."""
    if not jax.tree.leaves(entry):
        return None
    if isinstance(entry, dict):
        return {key: _shortened(each) for key, each in entry.items()}
    return type(entry)(map(_shortened, entry)) if isinstance(entry, list | tuple) else entry


def _buckets_for(lengths: Sequence[int]) -> tuple[int, ...]:
    """(32, 128, 512) for lengths from 20 to 300."""
    if len(distinct := sorted(set(filter(None, lengths)))) <= _MOST_BUCKETS:
        return tuple(distinct)
    largest = 1 << (distinct[-1] - 1).bit_length()
    return tuple(size for step in reversed(range(_MOST_BUCKETS)) if (size := largest // 4**step) >= distinct[0])
