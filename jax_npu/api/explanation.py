"""Plans a function without running it, to show where its ops would go."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from jax_npu.api.quantization import Quantized
from jax_npu.api.report import Report
from jax_npu.buckets.function import Bucketed
from jax_npu.compiler.hlo.program import Program
from jax_npu.compiler.hlo.read import read_program
from jax_npu.compiler.hlo.signature import Port, read_signature
from jax_npu.compiler.ir.graph import Unsupported
from jax_npu.compiler.ir.types import NARROW
from jax_npu.compiler.plan.planner import Plan, Planner
from jax_npu.compiler.plan.region import Region
from jax_npu.compiler.request import Binding, Request, Source
from jax_npu.compiler.rewrites.forwarding import drop_forwarded
from jax_npu.compiler.rewrites.pipeline import prepare
from jax_npu.config import Options
from jax_npu.jax_bridge import host, tracing
from jax_npu.runtime.arrays.deriving import ports_of
from jax_npu.runtime.arrays.handles import handle_of, value_of
from jax_npu.runtime.building.upgrades import format_for_rows, rows_for_call
from jax_npu.runtime.bundle import Refusal
from jax_npu.runtime.evaluation import evaluate, evaluator
from jax_npu.runtime.execution.offload import Offload
from jax_npu.runtime.execution.pending import PendingVariant
from jax_npu.runtime.execution.recipe import Recipe, Unplanned
from jax_npu.runtime.guard.comparison import relative_error
from jax_npu.runtime.quantise.formats import Format, formats_of
from jax_npu.target import Target

_KERAS_METHODS = ("predict", "predict_on_batch")
_CANNOT_TRACE = (
    "explain traces as jax.jit does. For a call that cannot be traced, see jax_npu.profile() and its report."
)
_ON_THE_CPU = "As no argument is on the NPU yet, this very call would run on the CPU: see jax.device_put."
_WEIGHTS_ARE_GONE = "Its weights are gone, so the details are those of a plan for ordinary values."


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Reports what a call of `fn` would run on the NPU, what it would leave on the host, and why.

    `fn` may be jitted or not, and any array may be a `jax.ShapeDtypeStruct`. Nothing is compiled for the device.
    """
    if not callable(fn):
        raise TypeError(f"explain takes a function and then its arguments, not a {type(fn).__name__}")
    if isinstance(fn, Bucketed):
        fn, args, kwargs = fn.as_jitted(*args, **kwargs)
    if isinstance(fn, Quantized):
        return explain(fn._jitted, fn._weights, *args, **kwargs)
    if getattr(fn, "__name__", "") in _KERAS_METHODS and hasattr(
        model := getattr(fn, "__self__", None), "stateless_call"
    ):
        return _explain_keras(model, *args, **kwargs)
    try:
        module, leaves = tracing.lower(fn, args, kwargs)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        error.add_note(_CANNOT_TRACE)
        raise
    signature = read_signature(module, drop_forwarded(module))
    offload = Offload(Source(prepare(module), signature)).as_last_run()

    arrays = dict(zip((i for i, port in enumerate(signature.arguments) if port.dtype), leaves, strict=True))
    values = {index: value_of_leaf(leaf, signature.arguments[index]) for index, leaf in arrays.items()}
    handles = {index: handle for index, leaf in arrays.items() if (handle := handle_of(leaf))}
    is_abstract = any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in leaves)
    options = Options()
    pending = PendingVariant(
        offload, offload.binder.choose(values, handles, options, is_abstract), options, values, handles
    )
    pending, cached = next(iter(()) if is_abstract else pending.cached(values, handles), (pending, None))
    refused = cached.refused(offload.source.program.ops) if cached else {}

    request = replace(pending.request, excluded={**pending.request.excluded, **refused})
    known = {index: values[index] for index, leaf in arrays.items() if not isinstance(leaf, jax.ShapeDtypeStruct)}
    plan_for = partial(_plan, request, pending.constants, cached.refusals if cached else [], arguments=known)
    plan, formats = plan_for(request.target)
    errors = {
        region: _quantisation_error(plan.program, form, values)
        for region, form in formats.items()
        if not form.is_plain and not is_abstract
    }
    is_placed = any(map(handle_of, [*leaves, jax.numpy.zeros(())]))
    on_cpu = not (is_placed or is_abstract or tracing.closes_over_npu(fn, args, kwargs))
    return Report(request, plan, formats, offload.history.fallbacks, errors, [_ON_THE_CPU] * on_cpu, plan_for)


def report_of(recipe: Recipe) -> Report:
    """The report of a variant that has run. Its plan is made again, since a variant keeps none."""
    if isinstance(recipe, Unplanned):
        module = host.read_module(recipe.module) if isinstance(recipe.module, bytes) else recipe.module
        signature = read_signature(module, drop_forwarded(module))
        source = Source(read_program(module), signature)  # The host has run it without our rewrites.
        excluded = {op: recipe.reason for op in source.program.ops if op.is_dot}
        request = Request(source, Binding([], {}, {}, []), Target(recipe.options.platform), recipe.options, excluded)
        plan_for = partial(_plan, request, {}, [])
        return Report(request, *plan_for(request.target), {}, {}, [], plan_for)

    request, constants, notes = recipe.request, {}, []
    for index, handle in recipe.handles.items():
        port = request.source.signature.arguments[index]
        try:
            constants[index] = value_of(handle, port)
        except RuntimeError:  # The array has been freed.
            constants[index], notes = _stand_in(port), [_WEIGHTS_ARE_GONE]
    plan, formats = _plan(request, constants, recipe.refusals, request.target)
    # Ordinary values would put a dot on the device that the real weights, such as huge ones, have kept off it.
    dots = (op for region in plan.regions for op in region.dots)
    if strays := [op for op in dots if request.source.numbers[op] not in recipe.offloaded]:
        request = replace(
            request, excluded={**request.excluded, **dict.fromkeys(strays, recipe.why_on_host or "it ran there")}
        )
        plan, formats = _plan(request, constants, recipe.refusals, request.target)
    plan_for = partial(_plan, request, constants, recipe.refusals)
    return Report(request, plan, formats, recipe.history.fallbacks, {}, notes, plan_for)


def _plan(
    request: Request,
    constants: Mapping[int, np.ndarray],
    refusals: list[Refusal],
    target: Target,
    arguments: Mapping[int, np.ndarray] | None = None,
) -> tuple[Plan, dict[Region, Format]]:
    """If `arguments` decide how many rows of its KV caches a region uses, its format is that of its shorter model."""
    request = replace(request, target=target)
    plan = Planner(request, constants, evaluate).plan(request.excluded)

    def format_of(region: Region) -> Format:
        first = request.source.numbers[region.dots[0]]
        refused = {each.format for each in refusals if first in each.ops}
        *narrow, plain = formats_of(region, plan, request, constants)
        for form in narrow:
            with suppress(Unsupported):
                if form.name not in refused and form.quantised:
                    return form
        return plain

    def as_launched(form: Format) -> Format:
        with suppress(Unsupported):
            if arguments and (rows := rows_for_call(form, plan.program, arguments)) is not None:
                return format_for_rows(form.region, rows, form.name, form.copies, plan, request, constants)
        return form

    return plan, {region: as_launched(format_of(region)) for region in plan.regions}


def _explain_keras(model: Any, x: Any, *options: Any, **named_options: Any) -> Report:
    """Plans one batch of `predict`. Tracing that method itself would leave tracers in the model's variables."""

    def predict_step(state: tuple[list[Any], list[Any]], data: Any) -> Any:
        return model.stateless_call(*state, data, training=False)[0]

    groups = model.trainable_variables, model.non_trainable_variables
    return explain(predict_step, tuple([variable.value for variable in group] for group in groups), x)


def _quantisation_error(program: Program, form: Format, arguments: Mapping[int, np.ndarray]) -> float | None:
    from jax_npu.runtime.quantise.exact import run_in_f32

    region = form.region
    if (exact := evaluator(program, region.inputs + region.results)) is None:
        return None
    values, count = exact(arguments), len(region.inputs)
    inputs = (np.transpose(values[region.inputs.index(op)], order) for op, order in region.orders.items())
    weights = ports_of(form.copies, program, arguments)
    outputs = run_in_f32(form.quantised, [*inputs, *weights], form.copies)
    return max(map(relative_error, map(np.multiply, outputs, region.units), values[count:]))


def value_of_leaf(leaf: Any, port: Port) -> np.ndarray:
    if isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return np.asarray(jax.random.key_data(leaf))
    if handle := handle_of(leaf):
        return value_of(handle, port)
    if not isinstance(leaf, jax.ShapeDtypeStruct):
        return np.asarray(leaf, port.dtype)
    return _stand_in(port)


def _stand_in(port: Port) -> np.ndarray:
    """Made-up weights for an abstract argument. They are repeatable, and irregular so that no rewrite drops them."""
    random = np.random.default_rng(port.shape)
    if port.dtype.name in NARROW:
        limits = jax.numpy.iinfo(port.dtype)
        return random.integers(limits.min, limits.max + 1, port.shape, np.int16).astype(port.dtype)
    if port.dtype.kind in "biu":
        return random.integers(0, 2, port.shape).astype(port.dtype)
    # The values are positive, since any array may be a variance. A matrix gets small ones, as dots sum many of them.
    is_matrix = sum(length > 1 for length in port.shape) > 1
    scale = 1 / np.sqrt(max(port.shape)) if is_matrix else 1
    return np.asarray(scale * (0.5 + 0.4 * random.random(port.shape, np.float32))).astype(port.dtype)
