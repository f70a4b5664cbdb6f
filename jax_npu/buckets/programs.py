"""Traces a function for all the sizes that one trace can serve, and jits each bucket's program, once."""

import inspect
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax

from jax_npu.buckets import rewriting, tracing
from jax_npu.buckets.padding import Bucket, Padding
from jax_npu.buckets.reading import Call, Static, with_static_values
from jax_npu.buckets.sizes import substituted, value_of, variables_of
from jax_npu.buckets.tracing import Trace, Type
from jax_npu.jax_bridge import PLATFORM
from jax_npu.log import warn_once

_EXACT_SHAPES_WITHOUT_A_WARNING = 4


class Signature(NamedTuple):
    """All that a trace depends on, but for the largest sizes."""

    tree: Any
    types: tuple[Type, ...]
    settings: Hashable


@dataclass(eq=False)
class Program:
    """One bucket's function. It takes padded arguments, `true_sizes` and `closed_over`, and returns padded arrays."""

    jitted: Any
    bucket: Bucket
    trace: Trace
    siblings: dict[Hashable, "Program"]  # All the programs for these types of arguments, by their buckets' sizes.

    @cached_property
    def closed_over(self) -> dict[int, jax.Array]:
        """The NPU's arrays that the function closes over, by index. As constants, each bucket would copy them."""
        arrays = {number: x for number, x in enumerate(self.trace.jaxpr.consts) if isinstance(x, jax.Array)}
        return {number: x for number, x in arrays.items() if any(d.platform == PLATFORM for d in x.devices())}

    def others_for(self, sizes: Mapping[str, int]) -> Iterator["Program"]:
        """The siblings that give the same results at these true sizes."""
        for other in list(self.siblings.values()):
            fits = all(sizes[name] <= limit for name, limit in other.bucket.limits.items())
            if other is not self and fits and all(each.holds(sizes) for each in other.trace.assumptions):
                yield other


class Programs:
    def __init__(self, fn: Callable[..., Any], name: str, sizes: Mapping[str, tuple[int, ...]]) -> None:
        self._fn, self._name, self._sizes = fn, name, sizes
        self._traces: dict[tuple[Signature, Hashable], Trace] = {}
        self._programs: dict[Signature, dict[Hashable, Program]] = {}
        self._exact_shapes: set[Hashable] = set()
        self._lock = threading.RLock()

    def bucket_size(self, name: str, size: int) -> int:
        if name not in self._sizes:
            return 1 << max(size - 1, 0).bit_length()
        if size > (largest := self._sizes[name][-1]):
            raise ValueError(
                f"{self._name} got {name} = {size}, and its largest bucket is {largest}. "
                "Add a larger one to `sizes`, or split the input."
            )
        return next(each for each in self._sizes[name] if each >= size)

    def program_for(self, call: Call) -> Program:
        if unused := self._sizes.keys() - call.sizes.keys():
            raise ValueError(f"`sizes` has {', '.join(sorted(unused))}, which no shape of these arguments has")
        limits = {name: self.bucket_size(name, size) for name, size in call.sizes.items()}
        with self._lock:
            signature, trace = self._trace_for(call, limits)
            limits = {name: limits[name] for name in trace.limits}
            siblings = self._programs.setdefault(signature, {})
            if (key := tuple(limits.values())) not in siblings:
                bucket = rewriting.bucket_for(trace.jaxpr, limits)
                siblings[key] = Program(self._jit(trace, bucket), bucket, trace, siblings)
            return siblings[key]

    def _trace_for(self, call: Call, limits: Mapping[str, int]) -> tuple[Signature, Trace]:
        """A trace that holds for the call. If the symbolic one assumed `t != 1` and t is 1, t is traced as 1."""
        exact = {name for name, size in call.sizes.items() if not size}  # JAX takes a symbolic size to be 1 or more.
        while True:
            largest = {x: self._sizes[x][-1] if x in self._sizes else n for x, n in limits.items() if x not in exact}
            values = {name: call.sizes[name] for name in exact}
            types = tuple(_with_values(kind, values) for kind in call.types) if exact else call.types
            signature = Signature(call.tree, types, call.settings)
            if (trace := self._traces.get(key := (signature, tuple(largest.items())))) is None:
                trace = self._traces[key] = self._trace(call, types, largest)
            if not (broken := next((x for x in trace.assumptions if not x.holds(call.sizes)), None)):
                return signature, trace
            exact.update(variables_of(broken.size))
            self._exact_shapes.add(tuple(call.sizes[name] for name in sorted(exact)))
            if len(self._exact_shapes) > _EXACT_SHAPES_WITHOUT_A_WARNING:
                warn_once(
                    f"{self._name} keeps compiling for exact sizes, since {trace.assumptions[broken]} "
                    f"takes another path if {broken.size} is {'0' if broken.is_nonzero else 'negative'}."
                )

    def _trace(self, call: Call, types: tuple[Type, ...], largest: Mapping[str, int]) -> Trace:
        def flat(*leaves: Any) -> Any:
            args, kwargs = with_static_values(call.tree.unflatten(leaves))
            return jax.tree.map(_as_a_result, self._fn(*args, **kwargs))

        try:
            return tracing.trace(flat, self._name, types, largest)
        except tracing.Untraceable as error:
            failure = error
        # A function that fails at the true sizes too has a fault of its own, whose error says more.
        jax.eval_shape(flat, *tracing.abstract(call.types, lambda size: value_of(size, call.sizes)))
        raise failure

    def _jit(self, trace: Trace, bucket: Bucket) -> Any:
        def padded(*args: Any, true_sizes: dict[str, jax.Array], closed_over: dict[int, Any], **kwargs: Any) -> Any:
            consts = [closed_over.get(number, x) for number, x in enumerate(trace.jaxpr.consts)]
            padding = Padding(bucket, true_sizes)
            return rewriting.run(trace.jaxpr, padding, jax.tree.leaves((args, kwargs)), consts=consts)

        padded.__name__ = self._name
        with suppress(TypeError, ValueError):  # Reports name the arguments by the signature, if there is one.
            own = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in ("true_sizes", "closed_over")]
            parameters = sorted([*inspect.signature(self._fn).parameters.values(), *own], key=lambda each: each.kind)
            padded.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return jax.jit(padded)


def _as_a_result(leaf: Any) -> Any:
    """Wraps a result that is no array, such as the activation function or a flag of a module that is returned."""
    return Static(leaf, type(leaf)) if callable(leaf) or isinstance(leaf, str | bool) else leaf


def _with_values(kind: Type, values: Mapping[str, int]) -> Type:
    return kind._replace(shape=tuple(substituted(size, values) for size in kind.shape))
