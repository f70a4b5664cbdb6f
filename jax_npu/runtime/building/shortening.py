"""Builds the models of a region that read only the first rows of its KV caches, or the whole of one in pieces."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from jax_npu import _plugin
from jax_npu.compiler.hlo.program import Program, upstream
from jax_npu.compiler.ir.copies import Copy
from jax_npu.compiler.ir.graph import Unsupported
from jax_npu.compiler.plan.planner import Plan, Planner
from jax_npu.compiler.plan.region import Region
from jax_npu.compiler.plan.shortening import shortened
from jax_npu.compiler.request import Request
from jax_npu.runtime import bundle
from jax_npu.runtime.building.packing import lengths_of
from jax_npu.runtime.device import compiling
from jax_npu.runtime.device.opening import Device
from jax_npu.runtime.evaluation import evaluate, evaluator
from jax_npu.runtime.quantise.formats import Format, formats_of


def build(
    request: Request, constants: Mapping[int, np.ndarray], device: Device, stored: bundle.Region, rows: int
) -> tuple[_plugin.CompiledModel, bundle.Shorter]:
    """Plans the request again, since a bundle keeps no graph. Raises Unsupported if there can be no such model."""
    assert stored.lengths
    plan = Planner(request, constants, evaluate).plan(request.excluded)
    results = [request.source.program.ops[number] for number in stored.original.results]
    region = next((each for each in plan.regions if each.results == results), None)
    if not region or not (region.fork or rows == bundle.WHOLE):
        raise Unsupported("a second plan has other regions than the first")
    weights = stored.interface.weights
    form = shorter_format(region, rows, stored.lengths.format, weights, plan, request, constants)
    takes = [
        *map(region.inputs.index, form.region.orders),
        *(len(region.inputs) + weights.index(x) for x in form.copies),
    ]
    named = replace(form.region, name=stored.name if rows == bundle.WHOLE else f"{stored.name}_for_{rows}_rows")
    model, blob = compiling.compile_model(device, form.model(), named, form.copies, request.source.signature.name)
    return model, bundle.Shorter(blob, takes)


def shorter_format(
    region: Region,
    rows: int,
    name: str,
    copies: list[Copy],
    plan: Plan,
    request: Request,
    constants: Mapping[int, np.ndarray],
) -> Format:
    """The region for so many rows, in the format of this name and on these device copies, or raises Unsupported."""
    for form in formats_of(region if rows == bundle.WHOLE else shortened(region, rows), plan, request, constants):
        if form.name == name and set(form.copies) <= set(copies):
            return form
    raise Unsupported(f"it cannot have {name} on the same device copies")


def length_in_use(form: Format, program: Program, arguments: Mapping[int, np.ndarray]) -> int | None:
    """The rows of the shorter model that a call takes. None if it needs all, or if these arguments do not tell."""
    if not (lengths := lengths_of(form)):
        return None
    ops = [form.region.inputs[mask.operand] for mask in lengths.masks]
    is_told = all(op.index in arguments for op in upstream(ops) if op.name == "argument")
    if not is_told or not (masks := evaluator(program, ops)):
        return None
    used = 0
    for mask, values in zip(lengths.masks, masks(arguments), strict=True):
        is_hidden = (values.reshape(-1, mask.keys)[:, : mask.old_rows] <= mask.hidden).all(0)
        used = max(used, np.flatnonzero(~is_hidden).max(initial=-1) + 1)
    return next((rows for rows in lengths.rows if rows >= used), None)
