"""Derives a region's shorter models, which read only the rows of its KV caches that are in use."""

from dataclasses import replace

from jax_npu.compiler.ir.graph import Unsupported, rebuilt
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.ops import Input
from jax_npu.compiler.passes.tune import rows_in_use
from jax_npu.compiler.plan.host_helpers import are_alike
from jax_npu.compiler.plan.pipeline import optimise, without_units
from jax_npu.compiler.plan.region import Region


def shortened(region: Region, rows: int) -> Region:
    """A copy of the region that reads only the first `rows` rows of its KV caches.

    Raises Unsupported unless it can use the region's own ports, in the same layouts and units.
    """

    def with_shared_inputs(node: Node, inputs: list[Node]) -> Node:
        """Each run of the passes makes new ops for what the host computes. This puts back the region's equal ones."""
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
