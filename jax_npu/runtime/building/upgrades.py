"""Builds a region's upgrades: models that read only the first rows of its KV caches, or that join its pieces."""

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
from jax_npu.runtime.building.packing import upgrades_of
from jax_npu.runtime.device import compiling
from jax_npu.runtime.device.opening import Device
from jax_npu.runtime.evaluation import evaluate, evaluator
from jax_npu.runtime.quantise.formats import Format, formats_of


def build(
    request: Request, constants: Mapping[int, np.ndarray], device: Device, stored: bundle.Region, rows: int
) -> tuple[_plugin.CompiledModel, bundle.Upgrade]:
    """Plans the request again, since a bundle keeps no graph. Raises Unsupported if there can be no such model."""
    assert stored.upgrades
    plan = Planner(request, constants, evaluate).plan(request.excluded)
    results = [request.source.program.ops[number] for number in stored.original.results]
    region = next((each for each in plan.regions if each.results == results), None)
    if not region or not (region.fork or rows == bundle.ALL_ROWS):
        raise Unsupported("a second plan has other regions than the first")
    weights = stored.interface.weights
    form = format_for_rows(region, rows, stored.upgrades.format, weights, plan, request, constants)
    takes = [
        *map(region.inputs.index, form.region.orders),
        *(len(region.inputs) + weights.index(x) for x in form.copies),
    ]
    named = replace(form.region, name=stored.name if rows == bundle.ALL_ROWS else f"{stored.name}_for_{rows}_rows")
    model, blob = compiling.compile_model(device, form.model(), named, form.copies, request.source.signature.name)
    return model, bundle.Upgrade(blob, takes)


def format_for_rows(
    region: Region,
    rows: int,
    name: str,
    copies: list[Copy],
    plan: Plan,
    request: Request,
    constants: Mapping[int, np.ndarray],
) -> Format:
    """The upgrade for this many rows. Raises Unsupported unless it has the format `name` and reads only `copies`."""
    for form in formats_of(region if rows == bundle.ALL_ROWS else shortened(region, rows), plan, request, constants):
        if form.name == name and set(form.copies) <= set(copies):
            return form
    raise Unsupported(f"it cannot have {name} on the same device copies")


def rows_for_call(form: Format, program: Program, arguments: Mapping[int, np.ndarray]) -> int | None:
    """The rows of the shorter model that the plugin would choose for a call with these arguments.

    None if the call needs all rows, or if a mask depends on an argument that is not given.
    """
    if not (upgrades := upgrades_of(form)):
        return None
    ops = [form.region.inputs[mask.operand] for mask in upgrades.masks]
    is_known = all(op.index in arguments for op in upstream(ops) if op.name == "argument")
    if not is_known or not (masks := evaluator(program, ops)):
        return None
    used = 0
    for mask, values in zip(upgrades.masks, masks(arguments), strict=True):
        is_hidden = (values.reshape(-1, mask.keys)[:, : mask.old_rows] <= mask.hidden).all(0)
        used = max(used, np.flatnonzero(~is_hidden).max(initial=-1) + 1)
    return next((rows for rows in upgrades.rows if rows >= used), None)
