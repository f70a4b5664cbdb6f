"""The bucketed function: finds a call's bucket, and traces and jits each bucket once."""

import inspect
import itertools
import operator
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_npu.buckets import arguments, rewriting, tracing
from jax_npu.buckets.arguments import Static
from jax_npu.buckets.padding import Bucket, Padding
from jax_npu.buckets.sizes import substituted, value_of, variables_of
from jax_npu.buckets.tracing import Trace, Type
from jax_npu.log import warn_once

_EXACT_SHAPES_WITHOUT_A_WARNING = 4


class Signature(NamedTuple):
    """All that a trace depends on."""

    tree: Any  # Of (args, kwargs), with the leaves that are not traced as a part of it.
    types: tuple[Type, ...]
    limits: tuple[tuple[str, int], ...]


class Padded(NamedTuple):
    """One bucket's function."""

    jitted: Any
    bucket: Bucket
    trace: Trace


@dataclass
class Call:
    """A call's arguments, flattened."""

    tree: Any
    leaves: list[Any]
    types: list[Type]
    sizes: dict[str, int] = field(default_factory=dict)

    def resized(self, sizes: Mapping[str, int]) -> tuple[Any, Any]:
        """The args and kwargs, padded or cut to these sizes."""
        leaves = [
            arguments.padded(x, tuple(value_of(size, sizes) for size in kind.shape)) if _varies(kind) else x
            for x, kind in zip(self.leaves, self.types, strict=True)
        ]
        return jax.tree.unflatten(self.tree, leaves)


class Bucketed:
    """What `bucket` returns."""

    def __init__(self, fn: Callable[..., Any], shapes: Any, sizes: Mapping[str, tuple[int, ...]]) -> None:
        self.__name__, self.__doc__ = getattr(fn, "__name__", type(fn).__name__), fn.__doc__
        self._fn, self._shapes, self._sizes = fn, shapes, sizes
        self._specs: dict[Any, list[tuple[int, str, str]]] = {}
        self._in_models: dict[Any, list[bool]] = {}
        self._traces: dict[Signature, Trace] = {}
        self._padded: dict[tuple[int, tuple[int, ...]], Padded] = {}
        self._exact_shapes: set[int] = set()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((args, kwargs))):
            return self._fn(*args, **kwargs)  # The outer `jit` or `grad` has fixed the shapes already.
        call = self._read(args, kwargs)
        padded, args, kwargs = self._prepare(call)
        results = zip(padded.jitted(*args, **kwargs), padded.trace.jaxpr.outvars, strict=True)
        cut = [arguments.cut(x, each.aval.shape, padded.bucket, call.sizes) for x, each in results]
        return jax.tree.unflatten(padded.trace.results, cut)

    def as_jitted(self, *args: Any, **kwargs: Any) -> tuple[Any, Any, Any]:
        """The jitted function that this call would run, with its args and kwargs."""
        padded, args, kwargs = self._prepare(self._read(args, kwargs))
        return padded.jitted, args, kwargs

    def warm(self, *args: Any, **kwargs: Any) -> None:
        """Compiles every bucket, by calls on these arguments at other sizes. Default sizes go up to the arguments'."""
        call = self._read(args, kwargs)
        choices = [
            self._sizes.get(name) or [1 << n for n in range((size - 1).bit_length() + 1)]
            for name, size in call.sizes.items()
        ]
        for limits in itertools.product(*choices):
            full = dict(zip(call.sizes, limits, strict=True))
            # The function may treat a full bucket apart, as `if t == 512` does, so it is also called just below it.
            below = {name: n - 1 if n > 1 and self._bucket_size(name, n - 1) == n else n for name, n in full.items()}
            for sizes in [full] if below == full else [below, full]:
                args, kwargs = _without_wrappers(call.resized(sizes))
                jax.block_until_ready(self(*args, **kwargs))

    def _read(self, args: Any, kwargs: Any) -> Call:
        leaves, tree = jax.tree.flatten((args, kwargs))
        if tree not in self._specs:
            self._specs[tree] = self._specs_of(args, kwargs)
        varying, lengths = {}, []
        for index, spec, name in self._specs[tree]:
            if arguments.is_traced(leaf := leaves[index]):
                try:
                    varying[index] = formulas = arguments.formulas_of(spec, shape := np.shape(leaf))
                except (ValueError, IndexError) as error:
                    raise ValueError(
                        f"{name} of {self.__name__} has shape {shape}, which does not fit {spec!r}"
                    ) from error
                lengths += [(x, shape[i], f"axis {i} of {name}") for i, x in enumerate(formulas) if isinstance(x, str)]
        if tree not in self._in_models:
            self._in_models[tree] = arguments.are_in_models((args, kwargs))
        traced = list(map(arguments.is_traced, leaves, self._in_models[tree]))
        types = [_type_of(x, varying.get(index)) for index, x in enumerate(leaves) if traced[index]]
        if len(types) < len(leaves):
            leaves, tree = jax.tree.flatten(tree.unflatten(x if traced[i] else Static(x) for i, x in enumerate(leaves)))
        call = Call(tree, leaves, types, dict(sorted(arguments.solved(lengths).items())))
        if unused := self._sizes.keys() - call.sizes.keys():
            raise ValueError(f"`sizes` has {', '.join(sorted(unused))}, which no shape of these arguments has")
        return call

    def _specs_of(self, args: Any, kwargs: Any) -> list[tuple[int, str, str]]:
        """For each leaf that has a shape in `shapes`: its number, that shape, and its name."""
        shapes = self._shapes if isinstance(self._shapes, tuple) else (self._shapes,) * len(args)
        if len(shapes) != len(args):
            raise TypeError(
                f"bucket has shapes for {len(shapes)} positional arguments of {self.__name__}, which got {len(args)}"
            )
        found, numbers = [], itertools.count()
        for position, (shape, argument) in enumerate(zip(shapes, args, strict=True)):
            try:
                specs = jax.tree.leaves(
                    jax.tree.broadcast(jax.tree.map(lambda x: x or "", shape, is_leaf=lambda x: x is None), argument)
                )
            except ValueError as error:
                raise ValueError(f"argument {position} of {self.__name__} lacks the structure of {shape}") from error
            for (path, _), spec in zip(jax.tree.leaves_with_path(argument), specs, strict=True):
                number = next(numbers)
                found += [(number, spec, f"argument {position}{jax.tree_util.keystr(path)}")] if spec else []
        return found

    def _bucket_size(self, name: str, size: int) -> int:
        if name not in self._sizes:
            return 1 << max(size - 1, 0).bit_length()
        if size > (largest := self._sizes[name][-1]):
            raise ValueError(
                f"{self.__name__} got {name} = {size}, and its largest bucket is {largest}. "
                "Add a larger one to `sizes`, or split the input."
            )
        return next(each for each in self._sizes[name] if each >= size)

    def _prepare(self, call: Call) -> tuple[Padded, Any, Any]:
        limits = {name: self._bucket_size(name, size) for name, size in call.sizes.items()}
        trace, exact = self._trace_for(call, limits)
        limits = {name: limit for name, limit in limits.items() if name not in exact}
        if (key := (id(trace), tuple(limits.values()))) not in self._padded:
            self._padded[key] = self._jit(trace, limits)
        args, kwargs = call.resized(call.sizes | limits)
        return self._padded[key], args, kwargs | {"true_sizes": {name: np.int32(call.sizes[name]) for name in limits}}

    def _trace_for(self, call: Call, limits: Mapping[str, int]) -> tuple[Trace, set[str]]:
        """A trace that holds for the call, and the variables that it has at their exact values, without padding."""
        exact = {name for name, size in call.sizes.items() if not size}  # JAX takes a symbolic size to be 1 or more.
        while True:
            largest = {x: self._sizes[x][-1] if x in self._sizes else n for x, n in limits.items() if x not in exact}
            types = (
                [_with_values(kind, {x: call.sizes[x] for x in exact}) for kind in call.types] if exact else call.types
            )
            signature = Signature(call.tree, tuple(types), tuple(largest.items()))
            if (trace := self._traces.get(signature)) is None:
                trace = self._traces[signature] = self._trace(signature, call)
            if not (broken := next((x for x in trace.assumptions if not x.holds(call.sizes)), None)):
                return trace, exact
            exact.update(variables_of(broken.size))
            self._exact_shapes.add(hash(tuple(call.sizes[name] for name in sorted(exact))))
            if len(self._exact_shapes) > _EXACT_SHAPES_WITHOUT_A_WARNING:
                warn_once(
                    f"{self.__name__} keeps compiling for exact sizes, since {trace.assumptions[broken]} "
                    f"takes another path if {broken.size} is {'0' if broken.is_nonzero else 'negative'}."
                )

    def _trace(self, signature: Signature, call: Call) -> Trace:
        def flat(*leaves: Any) -> Any:
            args, kwargs = _without_wrappers(jax.tree.unflatten(signature.tree, leaves))
            return self._fn(*args, **kwargs)

        try:
            return tracing.trace(flat, self.__name__, signature.types, dict(signature.limits))
        except tracing.Untraceable as error:
            failure = error
        # A function that fails at the true sizes too has a fault of its own, whose error says more.
        jax.eval_shape(flat, *tracing.abstract(call.types, lambda size: value_of(size, call.sizes)))
        raise failure

    def _jit(self, trace: Trace, limits: Mapping[str, int]) -> Padded:
        bucket = rewriting.bucket_for(trace.jaxpr, limits)

        def padded(*args: Any, true_sizes: dict[str, jax.Array], **kwargs: Any) -> list[Any]:
            return rewriting.run(trace.jaxpr, Padding(bucket, true_sizes), jax.tree.leaves((args, kwargs)))

        padded.__name__ = self.__name__
        with suppress(TypeError, ValueError):  # Reports name the arguments by the signature, if there is one.
            own = inspect.Parameter("true_sizes", inspect.Parameter.KEYWORD_ONLY)
            parameters = sorted([*inspect.signature(self._fn).parameters.values(), own], key=lambda each: each.kind)
            padded.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return Padded(jax.jit(padded), bucket, trace)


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


def _type_of(leaf: Any, formulas: arguments.Formulas | None) -> Type:
    kind = jax.typeof(leaf)
    return Type(formulas or kind.shape, kind.dtype, kind.weak_type)


def _varies(kind: Type) -> bool:
    return str in map(type, kind.shape)


def _with_values(kind: Type, values: Mapping[str, int]) -> Type:
    return kind._replace(shape=tuple(substituted(size, values) for size in kind.shape))


def _without_wrappers(tree: Any) -> Any:
    return jax.tree.map(
        lambda x: x.value if isinstance(x, Static) else x, tree, is_leaf=lambda x: isinstance(x, Static)
    )
