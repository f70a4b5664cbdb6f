"""Builds one region: joins its ops' nodes into a graph, weighs it, runs the passes, and finds its ports."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from jax_npu.compiler.hlo.dots import flops_of, picked_from
from jax_npu.compiler.hlo.groups import RECASTS, SCALINGS, SUMS
from jax_npu.compiler.hlo.program import Block, Op, upstream, viewed
from jax_npu.compiler.hlo.streams import normalises
from jax_npu.compiler.ir.graph import Unsupported, nodes_of, walk
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.ops import Assume, Input, Resident
from jax_npu.compiler.ir.types import FLOATS, without_repeats
from jax_npu.compiler.lowering import Lowered
from jax_npu.compiler.lowering.state import State
from jax_npu.compiler.passes.tune import rows_in_use
from jax_npu.compiler.plan import cost
from jax_npu.compiler.plan.partition import OUTSIDE_REGIONS, Partition
from jax_npu.compiler.plan.pipeline import optimise, without_units
from jax_npu.compiler.plan.region import Fork, Region
from jax_npu.compiler.plan.rounding.cotangents import with_scaled_cotangents
from jax_npu.target import Target

# A large constant stays large through these ops.
_CARRYING = RECASTS | SUMS | SCALINGS | {"concatenate", "minimum", "pad", "select", "slice"}


@dataclass
class RegionBuilder:
    lowered: Mapping[Op, Lowered]
    fixed: set[Op]  # Constants, resident arguments, derived weights, and views of those.
    of_weights: set[Op]  # These, and whatever else is computed from them alone.
    main: Block
    backward: set[Op]
    states: Mapping[Op, State]
    target: Target
    why_too_small: Callable[[cost.Work], str | None]

    def build(self, block: Block, parts: Partition, ops: list[Op], frames: Mapping[Op, Lowered]) -> Region:
        """The region of one stage's `ops`, or raises Unsupported. `frames` is from `frame_steps`."""
        stage, inside = parts.members[ops[0]], parts.repeated.union(ops)
        results = [op for op in ops if parts.needed_by[op] - {stage} and not parts.is_on_host(op)]
        # The tail is what the host computes from the region's last dots.
        tail = [op for op, own in parts.recomputed.items() if own == stage and op not in parts.members]
        patched = {op for op, state in self.states.items() if state.block is block}
        outputs, conditions = join([self.lowered[op].node for op in results], self.lowered, inside, patched)
        crossing = [op for op in _back_to_frames(outputs, frames) if op not in frames]
        self._require_worth(work := self._work(block, nodes_of(outputs), crossing, results, ops, tail))

        # Seeds are chosen before frames: a seed crosses times the loss scale, so it cannot cross as bytes.
        outputs, is_scaled = with_scaled_cotangents(outputs, self.backward)
        if steps := [op for op in _back_to_frames(outputs, frames) if op in frames]:
            outputs, _ = join(outputs, frames, set(steps), patched)
            inside.update(steps, *(frames[op].covers for op in steps))
        before_norms = set(upstream(filter(normalises, tail), lambda op: op in results or op.is_dot))
        normalised = [i for i, op in enumerate(results) if op in before_norms]
        outputs, history, fork = optimise(outputs, self.target, normalised)
        self._require_worth(replace(work, idle_flops=cost.idle_flops(nodes_of(outputs), self.target)))
        outputs, units = without_units(outputs, len(results))

        inputs = _inputs_of(outputs)
        inside.update(x for op in ops if op not in steps for x in self.lowered[op].covers if x not in inputs)
        original = upstream(results, lambda op: op not in inside and op not in self.fixed)
        given = {*inside, *self.fixed, *inputs, *conditions}
        states = {op: self.states[op] for op in inputs if op in patched}
        rows = dict.fromkeys(helper for state in states.values() for helper in state.helpers)
        seeds = (node.source for node in nodes_of(outputs) if isinstance(node, Input) and node.is_seed)
        masks = rows_in_use.masks_of(fork)
        lengths = rows_in_use.lengths_for(masks) if all(mask.port.source in inputs for mask in masks) else []
        return Region(
            ops=steps + ops,
            results=results,
            outputs=outputs,
            inputs=inputs,
            conditions=conditions,
            extras=[op for op in (*original, *rows) if op not in given],
            weights=[op for op in original if op.name == "argument" and op in self.fixed],
            states=states,
            scaled={*seeds, *compress(results, is_scaled)},
            units=units,
            flops=work.flops,
            target=self.target,
            history=history,
            fork=Fork(fork, normalised, masks, lengths) if lengths else None,
        )

    def _work(
        self, block: Block, nodes: list[Node], inputs: list[Op], results: list[Op], ops: list[Op], tail: list[Op]
    ) -> cost.Work:
        flops = sum(flops_of(op) for op in ops if op.is_dot)
        if not flops or not any(isinstance(node, Input | Resident) for node in nodes):
            raise Unsupported(OUTSIDE_REGIONS)
        # If the tail shrinks the results, as a loss does, the smaller size counts: host dots would store them too.
        read = {viewed(x, ["broadcast_in_dim"]) for op in tail for x in op.inputs}
        leaving = min(sum(op.nbytes for op in each) for each in (results, {*results, *tail} - read))
        # What a loop reads from the main block, such as an encoder's output, is copied in its first trip only.
        is_loop = block is not self.main and block.arguments
        held = {*self.states, *((*self.main.arguments, *self.main.ops) if is_loop else ())}
        crossing = leaving + sum(op.nbytes for op in inputs if op not in held)
        weights = sum(x.nbytes for op in ops if op.is_dot for x in op.inputs if x in self.of_weights)
        weights += sum(op.nbytes for op in inputs if op in held)
        weights += sum(op.inputs[1].nbytes for op in ops if picked_from(op) in self.of_weights)
        return cost.Work(flops, crossing, weights, cost.reduced_bytes(ops + tail))

    def _require_worth(self, work: cost.Work) -> None:
        if reason := self.why_too_small(work):
            raise Unsupported(reason)


def join(
    outputs: list[Node], lowered: Mapping[Op, Lowered], inside: set[Op], states: Container[Op]
) -> tuple[list[Node], list[Op]]:
    """Joins the lowered ops `inside` into one graph. Returns its outputs, and the conditions that it assumes."""

    def inputs(node: Node) -> tuple[Node, ...]:
        return (lowered[node.source].node,) if isinstance(node, Input) and node.source in inside else node.inputs

    joined: dict[Node, Node] = {}
    for node in walk(outputs, inputs):
        match node, [joined[x] for x in inputs(node)]:
            case Input() | Assume(), [value]:
                joined[node] = value
            case Input(source=op) as outside, _:  # The passes cannot see what the host's ops have put into it.
                joined[node] = replace(
                    outside, lowest_fill=_lowest_fill(op), epsilons=_epsilons(op), is_state=op in states
                )
            case _, operands:
                joined[node] = node.on(*operands)
    conditions = dict.fromkeys(node.condition for node in joined if isinstance(node, Assume))
    return [joined[node] for node in outputs], list(conditions)


def _inputs_of(outputs: list[Node]) -> list[Op]:
    return [node.source for node in nodes_of(outputs) if isinstance(node, Input)]


def _back_to_frames(outputs: list[Node], frames: Mapping[Op, Lowered]) -> list[Op]:
    """The graph's inputs. An input such as `frame / 255` comes after its frame, and after the steps between."""
    return walk(_inputs_of(outputs), lambda op: frames[op].reads if op in frames else ())


def _lowest_fill(source: Op) -> float:
    def carried(op: Op) -> tuple[Op, ...]:
        return () if op.name not in _CARRYING else op.inputs[:1] if op.name == "divide" else op.inputs

    literals = (op.literal() for op in walk([source], carried) if op.dtype in FLOATS)
    return min([0, *(float(without_repeats(value).min()) for value in literals if value is not None and value.size)])


def _epsilons(source: Op) -> tuple[float, ...]:
    last = viewed(source, RECASTS)
    literals = (viewed(x, RECASTS).literal() for x in last.inputs if last.name in ("add", "clamp", "maximum"))
    return tuple(float(np.abs(without_repeats(value)).max()) for value in literals if value is not None)
