"""Makes one OpenVINO model of a function and its weights, for applications without JAX."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from importlib import metadata
from itertools import count
from typing import Any

import jax
import numpy as np

from jax_npu.api.explanation import value_of_leaf
from jax_npu.api.quantization import Quantized, over_arrays
from jax_npu.compiler.emit.application_ports import is_refused, with_ports
from jax_npu.compiler.emit.narrow_tables import narrow_tables
from jax_npu.compiler.hlo.locations import source_line
from jax_npu.compiler.hlo.signature import read_signature
from jax_npu.compiler.ir.graph import Unsupported
from jax_npu.compiler.plan.export import plan_export
from jax_npu.compiler.plan.planner import Plan
from jax_npu.compiler.request import Binding, Request, Source
from jax_npu.compiler.rewrites.pipeline import FOR_EXPORT, prepare
from jax_npu.compiler.tuning import properties_of
from jax_npu.config import Options
from jax_npu.jax_bridge import tracing
from jax_npu.log import warn_once
from jax_npu.runtime.arrays.handles import tag_of
from jax_npu.runtime.arrays.tags import is_quantised, tags_in
from jax_npu.runtime.evaluation import evaluate
from jax_npu.runtime.guard.export_check import check
from jax_npu.runtime.quantise.compression import describe
from jax_npu.runtime.quantise.formats import formats_of
from jax_npu.target import Target

_EACH_IS_AN_INPUT = "Each example becomes an input of the model. Bind a setting with functools.partial instead."
_PORT_TYPES = "float32", "float16", "bfloat16", "int32", "uint32", "int16", "uint16", "int8", "uint8", "bool"


def to_openvino(fn: Callable[..., Any], params: Any, *examples: Any) -> Any:
    """Returns an `openvino.Model` of `fn(params, *inputs)`, with its weights in it, for inputs like the examples.

    `params` may be None if `fn` closes over its weights, or comes from `quantize`. The model's inputs are the leaves of
    the examples, named after `fn`'s parameters, and its outputs are the result's leaves, named after their keys.
    It is checked on the examples, rounded as on the NPU. If that fails, a ValueError names the line at fault.
    """
    if not callable(fn):
        raise TypeError(f"to_openvino takes a function, its weights and then examples, not a {type(fn).__name__}")
    name, (jitted, weights, parameters) = getattr(fn, "__name__", type(fn).__name__), _jitted(fn, params, len(examples))
    inputs = [label for pair in zip(parameters, examples, strict=False) for label in _labels(*pair)]
    arrays = [*map(_example, inputs, jax.tree.leaves(examples))]
    if not arrays:
        raise TypeError(f"to_openvino needs an example of each input: to_openvino({name}, params or None, *examples)")
    examples = jax.tree.unflatten(jax.tree.structure(examples), arrays)
    try:
        outputs = _output_labels(jitted.eval_shape(weights, *examples), inputs)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        error.add_note(_EACH_IS_AN_INPUT)
        raise
    if not outputs:
        raise TypeError(f"{name} returns no array, so there is nothing to export")
    module, leaves = tracing.lower(jitted, (weights, *examples), {})

    source, options = Source(prepare(module, FOR_EXPORT), read_signature(module)), Options()
    ports = [index for index, port in enumerate(source.signature.arguments) if port.dtype]
    given = dict(zip(ports, leaves, strict=True))
    values = {index: value_of_leaf(leaf, source.signature.arguments[index]) for index, leaf in given.items()}
    constants = ports[: -len(arrays)]
    tags = {index: tag for index in constants if (tag := tag_of(given[index]))}
    request = Request(source, Binding(constants, {}, tags, constants), Target(options.platform), options, {})
    try:
        planned = plan_export(request, values, evaluate, any(map(is_quantised, tags_in(source.program, tags).values())))
        plan = Plan(source.program, planned.fixed, {})
        form = next(formats_of(planned.region, plan, request, {i: values[i] for i in constants}, has_host=False))
        narrow_tables(model := form.model())
        check(request, planned, form, model, values)
    except Unsupported as refusal:
        raise ValueError(f"cannot export {name}: {_advice(refusal)}") from None

    region = planned.region
    model = with_ports(model, [*zip(inputs, region.inputs, strict=True)], [*zip(outputs, region.results)], name)  # noqa: B905
    if refused := [port.any_name for port in (*model.inputs, *model.outputs) if is_refused(port)]:
        warn_once(f"Intel's compiler may refuse the type of {refused[0]} in {name}. To run on an NPU, use int32")
    facts = {"version": metadata.version("jax-npu"), "jax": jax.__version__, "function": name}
    facts |= {"platform": options.platform, "weights": describe(model, ())[0]} | properties_of(region, (), ())
    for key, value in facts.items():
        model.set_rt_info(value, ["jax_npu", key])
    # OpenVINO's CPU device would round the activations beside int8 weights, which the check has not seen.
    model.set_rt_info("0", ["runtime_options", "DYNAMIC_QUANTIZATION_GROUP_SIZE"])
    return model


def _advice(refusal: Unsupported) -> str:
    op, reason = next(((op, reason) for op, reason in refusal.culprits.items() if op), (None, str(refusal)))
    if op is None:
        return reason
    return f"{op.name} at {source_line(op)}: {reason}. Move that line out of the function, into the application."


def _jitted(fn: Callable[..., Any], params: Any, inputs: int) -> tuple[Any, list[Any], Iterable[str]]:
    """The function, jitted to take a list of arrays and then the inputs; those arrays; and the inputs' names."""
    if isinstance(fn, Quantized):
        if params is not None:
            raise TypeError("a quantised function has its weights, so `params` must be None")
        return fn._jitted, fn._weights, _parameters(fn._original, skipped=1)
    if params is None and not _takes_params(fn, inputs):
        return *over_arrays(lambda _, *inputs: fn(*inputs), None), _parameters(fn, skipped=0)
    return *over_arrays(fn, params), _parameters(fn, skipped=1)


def _positional(fn: Callable[..., Any]) -> list[inspect.Parameter]:
    parameters = inspect.signature(fn).parameters.values()
    return [each for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]


def _takes_params(fn: Callable[..., Any], inputs: int) -> bool:
    """Whether a function that closes over its weights still wants the None, as `lambda params, x: ...` does."""
    parameters = _positional(fn)
    required = sum(each.default is each.empty for each in parameters)
    return required > inputs or (len(parameters) > inputs and parameters[0].name in ("params", "_"))


def _parameters(fn: Callable[..., Any], skipped: int) -> Iterable[str]:
    """The names of the inputs. Those that `*args` takes are numbered."""
    names = [each.name for each in _positional(fn)][skipped:]
    yield from names
    yield from (f"input_{number}" for number in count(len(names)))


def _labels(root: str, tree: Any) -> list[str]:
    """A name for each leaf, such as "cache.0.keys"."""
    paths = (jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in jax.tree.leaves_with_path(tree))
    return [".".join(filter(None, (root, path))) for path in paths]


def _output_labels(result: Any, inputs: Sequence[str]) -> list[str]:
    """Keys name the outputs, and a tuple's items are "output.0" and so on. A name that an input has gets "_out"."""
    labels: list[str] = []
    for (path, _), label in zip(jax.tree.leaves_with_path(result), _labels("", result), strict=True):
        if not path or not isinstance(getattr(path[0], "key", getattr(path[0], "name", None)), str):
            label = f"output.{label}".rstrip(".")
        while label in inputs or label in labels:
            root, dot, rest = label.partition(".")
            label = f"{root}_out{dot}{rest}"
        labels.append(label)
    return labels


def _example(label: str, leaf: Any) -> np.ndarray:
    is_key = isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    if is_key or not isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float):
        kind = "random key" if is_key else type(leaf).__name__
        raise TypeError(f"the example for {label} is a {kind}, and must be an array of values. {_EACH_IS_AN_INPUT}")
    if not np.size(leaf):
        raise ValueError(f"the example for {label} is empty: its shape is {np.shape(leaf)}")
    if (dtype := jax.numpy.result_type(leaf)).name not in _PORT_TYPES:
        raise ValueError(f"the example for {label} has the type {dtype}, and the NPU takes {', '.join(_PORT_TYPES)}")
    if dtype.kind in "iu" and not np.array_equal(np.asarray(leaf).astype(dtype), leaf):
        raise ValueError(f"the example for {label} has integers beyond {dtype}, and the NPU has no wider ones")
    return np.asarray(leaf, dtype)
