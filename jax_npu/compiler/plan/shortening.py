"""Derives a region's shorter forms, which read only the rows of its KV caches that are in use."""

from dataclasses import replace

from jax_npu.compiler.ir.graph import Unsupported, rebuilt
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.ops import Input
from jax_npu.compiler.passes.tune import rows_in_use
from jax_npu.compiler.plan.host_helpers import are_alike
from jax_npu.compiler.plan.pipeline import optimise, without_units
from jax_npu.compiler.plan.region import Region


def shortened(region: Region, rows: int) -> Region:
    """The region for calls that use so many old rows at most. Its inputs are among the region's, in the same layouts.

    Raises Unsupported if the passes have made it need anything else.
    """

    def with_shared_inputs(node: Node, inputs: list[Node]) -> Node:
        """A pass after the fork makes a helper op of its own for each form."""
        if isinstance(node, Input) and node.source not in region.inputs:
            return replace(node, source=next((op for op in region.inputs if are_alike(op, node.source)), node.source))
        return node.on(*inputs) if inputs else node

    assert region.fork
    graph = rows_in_use.cut(region.fork.outputs, rows)
    outputs, history, _ = optimise(graph, region.target, region.fork.normalised, from_the_fork=True)
    outputs, units = without_units(rebuilt(outputs, with_shared_inputs), len(region.results))
    short = replace(region, outputs=outputs, history=history, fork=None, cache_rows=rows)
    if units != region.units or not short.orders.items() <= region.orders.items():
        raise Unsupported("it would need other ports than the whole region")
    return short
