"""Makes one graph of a whole program, for a model that runs without the plugin.

The ops that a region would take go through the passes as usual. The others, which the host would run, are *host ops*:
integers, choices such as `argmax`, and the booleans around them. The passes see their results as inputs, and their
operands as outputs. They are spliced in before the last passes.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from jax_npu.compiler.crashes import FAULT
from jax_npu.compiler.hlo.dots import flops_of, terms
from jax_npu.compiler.hlo.groups import LOGIC, VIEWS
from jax_npu.compiler.hlo.program import Op, after_dots, upstream
from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.graph import Unsupported, walk
from jax_npu.compiler.ir.hostless_ops import FromInteger
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import BOOL, FLOATS, Axes
from jax_npu.compiler.lowering import Lowered, lower
from jax_npu.compiler.lowering.hostless import lower_without_host
from jax_npu.compiler.plan import export_fills
from jax_npu.compiler.plan.building import join
from jax_npu.compiler.plan.export_pipeline import passes_without_a_host
from jax_npu.compiler.plan.pipeline import run_passes
from jax_npu.compiler.plan.region import Region
from jax_npu.compiler.plan.rounding.exactness import exact_dots
from jax_npu.compiler.plan.weights.fold import Evaluate
from jax_npu.compiler.plan.weights.operands import Weights
from jax_npu.compiler.request import Request
from jax_npu.compiler.rewrites.editing import Editor
from jax_npu.compiler.rewrites.loops import MOST_TRIPS
from jax_npu.compiler.rewrites.resizes import is_resampling_matrix


class _WholeProgram(Region):
    @property
    def orders(self) -> dict[Op, Axes]:
        """The model has a port for each of the program's inputs, in their order, even for one that it does not read."""
        return {op: tuple(range(len(op.shape))) for op in self.inputs}


@dataclass(frozen=True)
class ExportPlan:
    """`region.results` has the program's results. For the check, it then has `choices` and the floats they read."""

    region: Region
    choices: list[Op]  # The host ops that turn floats into integers or booleans, which rounding may tip.
    fixed: set[Op]  # The ops that only weights decide.


def plan_export(
    request: Request, values: Mapping[int, np.ndarray], evaluate: Evaluate, is_quantised: bool
) -> ExportPlan:
    """`values` has the weights, which are all constants. Raises Unsupported, with the op at fault as its culprit."""
    planner = _Planner(request, Weights(request, values, evaluate, has_host=False))
    while True:
        try:
            return planner.plan(is_quantised)
        except Unsupported as refusal:
            may_bypass = export_fills.may_hold_fills(planner.main, planner.weights.operands.known, planner.choices())
            if not (harmless := may_bypass.intersection(refusal.culprits, planner.lowered) - planner.host_ops):
                raise
            planner.host_ops |= harmless


class _Planner:
    def __init__(self, request: Request, weights: Weights) -> None:
        self.program, self.target, self.weights = request.source.program, request.target, weights
        self.main = main = self.program.main
        self.inputs = [op for op in main.arguments if op not in weights.fixed]
        self.lowered: dict[Op, Lowered] = {}
        self.host_ops: set[Op] = set()
        self.readers: dict[Op, Op] = {}  # For each op that a rule has added, the op that it was added for.
        self.refused = exact_dots(self.program)
        for op in main.all_ops():
            if reason := _why_it_has_no_form(op, weights.fixed):
                raise Unsupported(reason, {op: reason})
            # JAX asks for the highest precision in each resize, and libraries do in the outer product of rotary angles.
            if op.name == "dot_general" and (terms(op) == 1 or any(map(is_resampling_matrix, op.inputs))):
                op.waives_precision = True
        walk(main.results, self._lower)
        self.host_ops |= export_fills.under_a_temperature(main, weights.operands.known) & self.lowered.keys()
        # A comparison that makes a mask bypasses the passes. Its broadcasts and logic do not, so that they see along
        # which axes it varies.
        rounded = after_dots(main.ops)
        masks = (op for op in self.lowered if op.dtype == BOOL and op not in rounded)
        self.host_ops.update(op for op in masks if op.name not in VIEWS | LOGIC)
        # Each boolean that a host op or the caller reads bypasses them too.
        read = [*main.results, *(x for op in self.host_ops for x in self.lowered[op].reads)]
        self.host_ops.update(filter(self._is_boolean, upstream(read, lambda op: not self._is_boolean(op))))

    def _is_boolean(self, op: Op) -> bool:
        return op.dtype == BOOL and op in self.lowered

    def _lower(self, op: Op) -> tuple[Op, ...]:
        """Lowers the op, and returns the ops that it reads."""
        if op in self.weights.fixed or op.name == "argument":
            return ()
        try:
            self.lowered[op] = self._lowered(op)
        except Unsupported as reason:
            raise Unsupported(str(reason), {op.holder: str(reason)}) from reason
        self.readers |= {x: op for x in self.lowered[op].reads if x.build}
        return self.lowered[op].reads

    def _lowered(self, op: Op) -> Lowered:
        operands = self.weights.operands
        if op in self.refused:
            raise Unsupported(self.refused[op])
        if op.build:  # A rule made this op for the host, as a builder of StableHLO. What it builds is lowered too.
            last = Editor(self.program, self.readers[op].holder).add(op.build, *op.inputs)
            self.host_ops.add(op)
            return Lowered(operands(last), (last,), (), ())
        try:
            if (found := lower(op, operands)).conditions:
                raise Unsupported("its indices may be out of range")
        except Unsupported as refusal:
            if FAULT in str(refusal):
                raise
            found = lower_without_host(op, operands, refusal)
            # A conversion to floats stays with the passes, so that they see when an angle comes from integers.
            if not (isinstance(found.node, FromInteger) and isinstance(found.node.x, ops.Input)):
                self.host_ops.add(op)
        return found

    def choices(self) -> list[Op]:
        others = (op for op in self.main.ops if op in self.host_ops and op.dtype not in FLOATS)
        return [op for op in others if self._floats_of(op)]

    def _floats_of(self, op: Op) -> list[Op]:
        return [x for x in self.lowered[op].reads if x.dtype in FLOATS]

    def plan(self, is_quantised: bool) -> ExportPlan:
        choices = self.choices()
        results = [*self.main.results, *choices, *dict.fromkeys(x for op in choices for x in self._floats_of(op))]
        ordinary = self.lowered.keys() - self.host_ops
        read = [*results, *(x for op in self.lowered if op in self.host_ops for x in self.lowered[op].reads)]
        crossing = [op for op in dict.fromkeys(read) if op in ordinary]
        outputs, _ = join([self.lowered[op].node for op in crossing], self.lowered, ordinary, ())
        steps = passes_without_a_host(self.target, partial(self._spliced, results, crossing), is_quantised)
        outputs, history, _ = run_passes(steps, outputs)
        varying = [op for op in self.main.ops if op not in self.weights.fixed]
        region = _WholeProgram(
            ops=varying,
            results=results,
            outputs=outputs,
            inputs=self.inputs,
            conditions=[],
            extras=[],
            weights=[op for op in upstream(results) if op.name == "argument" and op not in self.inputs],
            states={},
            scaled=set(),
            units=[1.0] * len(results),
            flops=sum(flops_of(op) for op in varying if op.is_dot),
            target=self.target,
            history=history,
            name="the model",
        )
        return ExportPlan(region, choices, self.weights.fixed)

    def _spliced(self, results: list[Op], crossing: list[Op], outputs: list[Node]) -> list[Node]:
        """The graph of the results, from the host ops and from `outputs`, which has the value of each crossing op."""
        values = {op: self.lowered[op].node for op in self.host_ops} | dict(zip(crossing, outputs, strict=True))

        def inputs(node: Node) -> tuple[Node, ...]:
            if not isinstance(node, ops.Input) or node.source in self.main.arguments:
                return node.inputs
            return (node.source if isinstance(node.source, Node) else values[node.source],)

        roots, spliced = [*map(self.weights.operands, results)], dict[Node, Node]()
        for node in walk(roots, inputs):
            operands = [spliced[x] for x in inputs(node)]
            spliced[node] = operands[0] if isinstance(node, ops.Input) and operands else node.on(*operands)
        return [spliced[root] for root in roots]


def _why_it_has_no_form(op: Op, fixed: set[Op]) -> str | None:
    """Looks at each op of the program, even at one that no result needs."""
    is_callback = op.name == "custom_call" and "callback" in op.attribute("call_target_name").value
    if is_callback or (op.has_effect and not op.blocks):
        return "it is a callback into Python, or has another side effect"
    if op.name == "while":
        return f"it is a loop whose length is unknown, or over the {MOST_TRIPS} trips that are unrolled"
    if op not in fixed and op.dtype is not None and op.dtype.itemsize > 4:
        return f"the NPU has no {op.dtype}"
    return None
