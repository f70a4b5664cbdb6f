"""All that the plugin needs to run a plan. It holds no op and no weight, so the disk cache can keep it."""

import functools
import pickle
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import jaxlib

import jax_npu
from jax_npu.compiler.checks.margins import Margins
from jax_npu.compiler.hlo.program import Op, Program
from jax_npu.compiler.hlo.signature import Signature
from jax_npu.compiler.ir.copies import Copy
from jax_npu.compiler.ir.types import Shape
from jax_npu.compiler.plan.outline import host_module
from jax_npu.compiler.plan.planner import Plan
from jax_npu.compiler.plan.region import Region
from jax_npu.jax_bridge.host import bytecode_of
from jax_npu.runtime.device import cache
from jax_npu.runtime.quantise.formats import Format


@dataclass(frozen=True)
class Value:
    dtype: str
    shape: Shape

    @staticmethod
    def of(op: Op) -> "Value":
        return Value(op.dtype.name, op.shape)


@dataclass(frozen=True)
class Input(Value):
    """plugin/launcher.h explains the fields."""

    argument: int
    is_invariant: bool
    state: int = -1
    result: int = -1
    writes: Sequence[tuple[int, int, int]] = ()
    order: Sequence[int] = ()


@dataclass(frozen=True)
class Interface:
    """A region's ports, and what guards them."""

    name: str
    inputs: list[Input]
    weights: list[Copy]
    conditions: list[Value]
    results: list[Value]
    buffers: list[Value]  # Every operand of a run, and then every result.
    seeds: list[bool]  # Which inputs cross times the loss scale...
    gradients: list[bool]  # ...and which results.
    units: list[float]  # Of the results.
    wide_margins: list[bool]
    magnified: list[int]  # The results whose values near underflow are counted.
    flops: int
    is_quantised: bool


@dataclass(frozen=True)
class Bundle:
    regions: list[Interface]
    blobs: list[cache.Blob]
    host_module: bytes | None  # MLIR bytecode, or None if the program is one region and nothing else.
    operands: list[int]  # The arguments that the host program takes, or else the one region.
    ranges: dict[int, list[tuple[float, float]]] = field(default_factory=dict)  # See `Binding.ranges`.


def bundle_of(plan: Plan, signature: Signature, precisions: Sequence[Format], blobs: list[cache.Blob]) -> Bundle:
    margins, main = Margins(plan.program, plan.fixed, signature.replaced), plan.program.main
    states: dict[Hashable, int] = {}
    regions = [_interface_of(plan, *pair, margins, states) for pair in zip(plan.regions, precisions, strict=True)]
    match plan.schedules[main]:
        case [Region() as only] if only.results == main.results:
            return Bundle(regions, blobs, None, [op.index for op in only.operands])
    kept = [op.index for op in main.arguments if op in plan.arguments or signature.arguments[op.index].donated]
    module = bytecode_of(host_module(plan.program, plan.schedules, plan.regions, kept)) if regions else None
    return Bundle(regions, blobs, module, kept)


def _interface_of(
    plan: Plan, region: Region, precision: Format, margins: Margins, states: dict[Hashable, int]
) -> Interface:
    """`states` numbers the device copies of the plan's states. Regions that want one in the same layout share it."""
    orders = region.orders
    operands = {op: number for number, op in enumerate(region.operands)}
    arguments = set(plan.program.main.arguments)

    def as_input(op: Op) -> Input:
        if state := region.states.get(op):
            writes = [(axis, operands[rows], rows.size) for axis, rows in state.writes]
            number = states.setdefault((op, orders[op]), len(states))
            return Input(op.dtype.name, op.shape, state.argument, False, number, state.result, writes, orders[op])
        return Input(op.dtype.name, op.shape, op.index if op in arguments else -1, plan.is_invariant(op))

    conditions, results = [*map(Value.of, region.conditions)], [*map(Value.of, region.results)]
    buffers = [*map(Value.of, region.operands), *results]
    wide, count, copies = margins.are_wide(region), len(region.inputs), precision.copies
    wide[count:count] = [False] * len(copies)
    inputs = [*map(as_input, region.inputs)]
    # Calibrated activations are rounded in the ranges that they had without a loss scale.
    scaled = set() if precision.is_calibrated else region.scaled
    seeds, gradients = ([op in scaled for op in ports] for ports in (region.inputs, region.results))
    return Interface(
        region.name,
        inputs,
        copies,
        conditions,
        results,
        buffers,
        seeds,
        gradients,
        region.units,
        wide,
        [number for number, op in enumerate(region.results) if op in region.magnified],
        region.flops,
        not precision.is_plain,
    )


def key_of(program: Program, facts: object, constants: Mapping[int, memoryview]) -> str:
    """`repr(facts)` must cover everything else that the plan depends on."""
    text = program.module.operation.get_asm()  # It has no source lines, so an edit elsewhere keeps the key.
    parts = _source_digest(), jaxlib.__version__, repr(facts), repr(list(constants)), str(text)
    return cache.key_of(*parts, *constants.values())


def read(key: str) -> Bundle | None:
    return pickle.loads(content) if (content := cache.read(key, cache.PLAN)) else None


def write(key: str, bundle: Bundle) -> None:
    cache.write(key, pickle.dumps(bundle), cache.PLAN)


@functools.cache
def _source_digest() -> str:
    """Any change to the compiler may change a plan, and not every change has a version number."""
    return cache.key_of(*sorted(Path(jax_npu.__file__).parent.rglob("*.py")))
