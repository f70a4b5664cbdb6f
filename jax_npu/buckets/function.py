"""The bucketed function: finds a call's bucket, pads its arguments, and cuts its results."""

import itertools
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np

from jax_npu.buckets import arguments
from jax_npu.buckets.programs import Program, Programs
from jax_npu.buckets.reading import Call, Reader, Static, with_static_values
from jax_npu.buckets.sizes import is_symbolic, value_of
from jax_npu.buckets.standby import Standby
from jax_npu.jax_bridge import calls

_MOST_ROUTES = 1024


class Route:
    """Runs a bucket's program for calls of one true shape. It works out the shapes to pad to and to cut once."""

    def __init__(self, call: Call, program: Program) -> None:
        self.call, self.program = call, program
        limits, results = program.bucket.limits, program.trace.results
        self._padded_shapes = _varying_shapes(call, {**call.sizes, **limits})
        self._true_sizes = {name: np.int32(call.sizes[name]) for name in limits}
        shapes = (each.aval.shape for each in program.trace.jaxpr.outvars)
        self._result_shapes = {number: x for number, x in enumerate(shapes) if any(map(is_symbolic, x))}
        without_arrays = results.unflatten([None] * results.num_leaves)
        self._has_static_results = bool(jax.tree.leaves(without_arrays, is_leaf=_is_static))

    def arguments(self, leaves: Sequence[Any]) -> tuple[Any, Any]:
        """The program's args and kwargs."""
        leaves = _resized(leaves, self._padded_shapes)
        args, kwargs = self.call.tree.unflatten([leaves[number] for number in self.call.traced])
        return args, kwargs | {"true_sizes": self._true_sizes, "closed_over": self.program.closed_over}

    def run(self, leaves: Sequence[Any]) -> Any:
        args, kwargs = self.arguments(leaves)
        arrays = self.program.jitted(*args, **kwargs)
        for number, shape in self._result_shapes.items():
            arrays[number] = arguments.cut(arrays[number], shape, self.program.bucket, self.call.sizes)
        results = self.program.trace.results.unflatten(arrays)
        return with_static_values(results) if self._has_static_results else results


class Bucketed:
    """What `bucket` returns."""

    def __init__(self, fn: Callable[..., Any], shapes: Any, sizes: Mapping[str, tuple[int, ...]]) -> None:
        self.__name__, self.__doc__ = getattr(fn, "__name__", type(fn).__name__), fn.__doc__
        self._fn, self._sizes, self._standby = fn, sizes, Standby()
        self._reader = reader = Reader(fn, self.__name__, shapes)
        self._programs = programs = Programs(fn, self.__name__, sizes)

        @lru_cache(_MOST_ROUTES)
        def route_for(tree: Any, kinds: Sequence[Any], settings: Hashable) -> Route:
            return Route(call := reader.read(tree, kinds, settings), programs.program_for(call))

        self._route_for = route_for

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if calls.is_tracing():
            return self._fn(*args, **kwargs)  # The outer `jit` or `grad` has fixed the shapes already.
        route, leaves = self._read(args, kwargs)
        if route.program in self._standby.ready:
            return route.run(leaves)
        if larger := self._standby.substitute_for(route.program, route.call.sizes):
            results = Route(route.call, larger).run(leaves)
            self._standby.start(route.program, partial(route.run, leaves))
            return results
        return self._run_first(route, leaves)

    def as_jitted(self, /, *args: Any, **kwargs: Any) -> tuple[Any, Any, Any]:
        """The jitted function of this call's bucket, with its args and kwargs."""
        route, leaves = self._read(args, kwargs)
        return route.program.jitted, *route.arguments(leaves)

    def warm(self, /, *args: Any, **kwargs: Any) -> None:
        """Compiles every bucket, by calls on these arguments at other sizes. Default sizes go up to the arguments'."""
        leaves, tree, kinds = self._reader.flatten(args, kwargs)
        call = self._reader.read(tree, kinds, calls.settings())
        if not all(call.sizes.values()):
            raise ValueError(f"warm repeats the entries of its arguments, so none may be empty: {call.sizes}")
        choices = [
            self._sizes.get(name) or [1 << n for n in range((size - 1).bit_length() + 1)]
            for name, size in call.sizes.items()
        ]
        size_of = self._programs.bucket_size
        # The largest comes first, since it can answer for all the others while they compile in the background.
        for limits in itertools.product(*map(reversed, choices)):
            full = dict(zip(call.sizes, limits, strict=True))
            # The function may treat a full bucket apart, as `if t == 512` does, so it is also called just below it.
            below = {name: n - 1 if n > 1 and size_of(name, n - 1) == n else n for name, n in full.items()}
            resized_calls = (call._replace(sizes=sizes) for sizes in (full, below))
            routes = (Route(each, self._programs.program_for(each)) for each in resized_calls)
            for route in {route.program: route for route in routes}.values():
                resized = _resized(leaves, _varying_shapes(call, route.call.sizes))
                jax.block_until_ready(self._run_first(route, resized))

    def _read(self, args: Any, kwargs: Any) -> tuple[Route, list[Any]]:
        leaves, tree, kinds = self._reader.flatten(args, kwargs)
        return self._route_for(tree, kinds, calls.settings()), leaves

    def _run_first(self, route: Route, leaves: Sequence[Any]) -> Any:
        results = route.run(leaves)
        self._standby.note_call(route.program)
        return results


def bucket(fn: Callable[..., Any], shapes: Any, sizes: Mapping[str, Iterable[int]] | None = None) -> Bucketed:
    """`fn`, jitted, for shapes that vary. It compiles once for each bucket, and gives the unpadded result.

    `shapes` has an entry for each positional argument, such as `(None, "b, t", "b, t")`. `sizes` has the buckets of
    each variable, such as `{"b": (1, 8), "t": (32, 128, 512)}`. A variable that it lacks gets the powers of two.
    """
    if not callable(fn):
        raise TypeError(f"bucket takes a function, not a {type(fn).__name__}")
    if not all(isinstance(spec, str) for spec in jax.tree.leaves(shapes)):
        raise TypeError(f"`shapes` must hold strings and None, as (None, 'b, t') does, and is {shapes!r}")
    if not isinstance(sizes, Mapping | None):
        raise TypeError(f"`sizes` must be a dict, such as {{'t': (32, 128)}}, and is {sizes!r}")
    checked = {}
    for name, given in (sizes or {}).items():
        with suppress(TypeError):
            checked[name] = tuple(sorted({*map(operator.index, given if isinstance(given, Iterable) else [given])}))
        if not checked.get(name) or checked[name][0] < 1:
            raise ValueError(f"the sizes of {name} must be positive integers, and are {given!r}")
    return Bucketed(fn, tuple(shapes) if isinstance(shapes, list) else shapes, checked)


def _varying_shapes(call: Call, sizes: Mapping[str, int]) -> dict[int, tuple[int, ...]]:
    """By the number of each leaf whose shape varies, its shape at these sizes."""
    shapes = zip(call.traced, (kind.shape for kind in call.types), strict=True)
    return {number: tuple(value_of(x, sizes) for x in shape) for number, shape in shapes if str in map(type, shape)}


def _resized(leaves: Sequence[Any], shapes: Mapping[int, tuple[int, ...]]) -> list[Any]:
    leaves = list(leaves)
    for number, shape in shapes.items():
        leaves[number] = arguments.padded(leaves[number], shape)
    return leaves


def _is_static(node: Any) -> bool:
    return isinstance(node, Static)
