"""Gives the device copy of a cache the layout in which the graph reads it, so that no call transposes the cache."""

from dataclasses import replace

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.graph import nodes_of, rebuilt
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import Axes, long_axes
from jax_npu.compiler.passes.normalise.layout import View, as_view


def lay_out(outputs: list[Node]) -> list[Node]:
    order = nodes_of(outputs)
    caches = [node for node in order if isinstance(node, ops.Input) and node.is_state]
    views = _views(order, {cache: View.of(cache) for cache in caches})
    read = (views[x] for node in order if node not in views for x in node.inputs if x in views)
    # A cache takes the layout that its first reader wants. A reader that wants another keeps its transpose.
    wanted = {_cache_of(view): _order_of(view) for view in reversed([*read])}
    moved: dict[Node, View] = {cache: _laid_out(cache, wanted[cache]) for cache in caches if wanted.get(cache)}
    if not moved:
        return outputs

    views = _views(order, moved)
    return rebuilt(outputs, lambda node, inputs: views[node].plain() if node in views else node.on(*inputs))


def _views(order: list[Node], caches: dict[Node, View]) -> dict[Node, View]:
    """The caches, and the nodes that only show a part of one or reorder its axes."""
    views = dict(caches)
    for node in order:
        is_candidate = isinstance(node, ops.Reshape | ops.Slice | ops.Transpose) and node.x in views
        if is_candidate and (view := as_view(node, [views[node.inputs[0]]])):
            views[node] = view
    return views


def _cache_of(view: View) -> Node:
    return nodes_of([view.core])[0]


def _order_of(view: View) -> Axes:
    """The order of the cache's axes that needs no transpose for this view, or () if it needs none anyway."""
    shown = [view.axes[axis] for axis in sorted(view.axes)]
    hidden = [axis for axis in range(view.core.rank) if axis not in shown]
    return () if shown == sorted(shown) else (*hidden, *shown)


def _laid_out(cache: ops.Input, order: Axes) -> View:
    core = replace(cache, dims=tuple(cache.shape[axis] for axis in order), order=order)
    return View(core, cache.shape, {axis: order.index(axis) for axis in long_axes(cache.shape)})
