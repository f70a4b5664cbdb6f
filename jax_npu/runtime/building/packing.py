"""Writes down a plan, whose regions are compiled, as a bundle."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from jax_npu import _plugin
from jax_npu.compiler.checks.margins import Margins
from jax_npu.compiler.crashes import FAULT
from jax_npu.compiler.hlo.program import Op, with_sources
from jax_npu.compiler.ir.graph import walk
from jax_npu.compiler.passes.tune.rows_in_use import HIDDEN
from jax_npu.compiler.plan.outline import host_module
from jax_npu.compiler.plan.planner import Plan
from jax_npu.compiler.plan.region import Region
from jax_npu.compiler.request import Request
from jax_npu.jax_bridge.host import bytecode_of
from jax_npu.runtime import bundle
from jax_npu.runtime.quantise.formats import Format


class Compiled(NamedTuple):
    format: Format
    quantised: bundle.Quantised | None
    model: _plugin.CompiledModel
    blob: bundle.Blob


def pack(
    request: Request,
    plan: Plan,
    compiled: Sequence[Compiled],
    refusals: list[bundle.Refusal],
    ranges: bundle.Ranges,
    digest: str,
) -> bundle.Bundle:
    main, signature, numbers = plan.program.main, request.source.signature, request.source.numbers
    margins, states, regions = Margins(plan.program, plan.fixed, signature.replaced), dict[Hashable, int](), []
    for region, (form, quantised, _, blob) in zip(plan.regions, compiled, strict=True):
        interface, original = _interface(plan, region, form, margins, states), _original(plan, region, numbers)
        upgrades = upgrades_of(form, blob.is_chain)
        regions.append(bundle.Region(region.name, blob, interface, original, quantised, upgrades))
    match plan.schedules[main]:
        case [Region() as only] if only.results == main.results:
            module, operands = None, [op.index for op in only.operands]
        case _:
            operands = [
                op.index for op in main.arguments if op in plan.arguments or signature.arguments[op.index].donated
            ]
            module = bytecode_of(host_module(plan.program, plan.schedules, plan.regions, operands)) if regions else None
    return bundle.Bundle(
        regions=regions,
        host_module=module,
        operands=operands,
        fixed=sorted(numbers[op] for op in plan.fixed),
        is_training=bool(plan.backward),
        why_on_host=next((plan.reasons[dot] for dot in plan.dots_on_host), None),
        refusals=refusals,
        measures=request.binding.measures,
        ranges=ranges,
        digest=digest,
        is_final=all(each.key for each in refusals) and not any(FAULT in reason for reason in plan.reasons.values()),
    )


def _interface(
    plan: Plan, region: Region, form: Format, margins: Margins, states: dict[Hashable, int]
) -> bundle.Interface:
    """`states` numbers the device copies of the plan's states. Regions that want one in the same layout share it."""
    orders, arguments = region.orders, set(plan.program.main.arguments)
    operands = {op: number for number, op in enumerate(region.operands)}

    def as_input(op: Op) -> bundle.Input:
        if state := region.states.get(op):
            writes = tuple((axis, operands[rows], rows.size) for axis, rows in state.writes)
            restart = operands[state.restart] if state.restart else -1
            number = states.setdefault((op, orders[op]), len(states))
            return bundle.Input(
                op.dtype.name, op.shape, state.argument, False, orders[op], number, state.result, writes, restart
            )
        argument = op.index if op in arguments else -1
        return bundle.Input(op.dtype.name, op.shape, argument, plan.is_invariant(op), orders[op])

    wide, count, copies = margins.are_wide(region), len(region.inputs), form.copies
    # Calibrated activations are rounded in the ranges that they had without a loss scale.
    scaled = set() if form.is_calibrated else region.scaled
    return bundle.Interface(
        inputs=[*map(as_input, region.inputs)],
        weights=copies,
        conditions=[bundle.Value(op.dtype.name, op.shape) for op in region.conditions],
        results=[bundle.Value(op.dtype.name, op.shape) for op in region.results],
        seeds=[op in scaled for op in region.inputs],
        gradients=[op in scaled for op in region.results],
        units=region.units,
        wide_margins=[*wide[:count], *[False] * len(copies), *wide[count:]],
        magnified=[number for number, op in enumerate(region.results) if op in region.magnified],
        flops=region.flops,
    )


def upgrades_of(form: Format, is_chain: bool = False) -> bundle.Upgrades | None:
    """A calibrated region gets no shorter model, since each would be calibrated anew and so round differently."""
    joined = [bundle.ALL_ROWS] if is_chain else []
    if not (fork := form.region.fork) or form.is_calibrated:
        return bundle.Upgrades(joined, [], form.name) if joined else None
    masks = [
        bundle.Mask(form.region.inputs.index(x.source), x.size // x.shape[-1], x.shape[-1], old_rows, HIDDEN)
        for x, old_rows in fork.masks
    ]
    return bundle.Upgrades(fork.lengths + joined, masks, form.name)


def _original(plan: Plan, region: Region, numbers: Mapping[Op, int]) -> bundle.Original:
    inside, readers = set(region.ops), defaultdict(list)
    given = inside.union(region.operands)
    for op in region.ops:
        for x in walk(op.inputs, lambda x: () if x in given else x.inputs):
            readers[x].append(op)

    def numbered(ops: Iterable[Op]) -> list[int]:
        """Leaves out the ops that the plan has added, which are not the user's."""
        return [numbers[op] for op in dict.fromkeys(ops) if op in numbers]

    def as_operand(op: Op) -> bundle.Operand:
        holders = (each for x in with_sources(op) for each in (x, *readers[x]) if each in inside)
        return bundle.Operand(op.dtype.name, op.shape, numbers.get(op), numbered(holders))

    return bundle.Original(
        operands=[*map(as_operand, region.operands)],
        weights=[*map(as_operand, region.weights)],
        ops=numbered(region.ops),
        results=[numbers[op] for op in region.results],
        ends=numbered(region.ends),
        backward=numbered(op for op in region.results if op in plan.backward),
    )
