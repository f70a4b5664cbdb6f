"""Walks and rewrites a graph."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.ops import Constant

Vertex = TypeVar("Vertex")
Rule = Callable[[Node], Node | None]  # Gives the node's replacement, or None if it does not apply.
_SAMPLE = np.arange(64, dtype=np.int64) * 2654435769 % 2**32 >> 8  # Scattered fractions, in units of 2**-24.


class Unsupported(Exception):
    """Why an op stays on the host. The report prints the message."""

    def __init__(self, reason: str, culprits: Mapping[Any, str] | None = None, is_temporary: bool = False) -> None:
        """`culprits` are the ops that must go to the host, each with its reason. `is_temporary` asks for a retry."""
        super().__init__(reason)
        self.culprits, self.is_temporary = culprits or {}, is_temporary


def walk(roots: Iterable[Vertex], inputs: Callable[[Vertex], Iterable[Vertex]]) -> list[Vertex]:
    """The roots and all that they depend on, inputs first. Not recursive, since models are deep."""
    order, seen = [], set()
    stack: list[tuple[Any, Iterator[Vertex]]] = [(None, iter(roots))]
    while stack:
        for vertex in stack[-1][1]:
            if vertex not in seen:
                seen.add(vertex)
                stack.append((vertex, iter(inputs(vertex))))
                break
        else:
            order.append(stack.pop()[0])
    return order[:-1]


def nodes_of(outputs: Iterable[Node]) -> list[Node]:
    return walk(outputs, lambda node: node.inputs)


def rewrite(outputs: list[Node], *rules: Rule) -> list[Node]:
    """Applies rules, inputs first, until none applies. Equal nodes become one, so rules may compare with `is`."""
    order = nodes_of(outputs)
    users = Counter([*outputs, *(x for node in order for x in node.inputs)])
    final: dict[Node, Node] = {}
    by_key: dict[Hashable, Node] = {}

    def settle(node: Node, origin: Any) -> Node:
        copy = node.on(*[final[x] for x in node.inputs])
        copy.origin = node.origin or origin
        if (key := _key(copy)) not in by_key:
            by_key[key] = final[copy] = copy
            for rule in rules:
                if replacement := rule(copy):
                    for fresh in walk([replacement], lambda x: () if x in final else x.inputs):
                        if fresh not in final:
                            final[fresh] = settle(fresh, copy.origin)
                    by_key[key] = final[copy] = final[replacement]
                    break
        return by_key[key]

    for node in order:
        final[node] = settle(node, None)
        final[node].users += users[node]
    return [final[node] for node in outputs]


def rebuilt(outputs: list[Node], make: Callable[[Node, list[Node]], Node]) -> list[Node]:
    """Copies a graph, inputs first. `make` gives each node's copy, from the node and the copies of its operands."""
    copies: dict[Node, Node] = {}
    for node in nodes_of(outputs):
        copies[node] = make(node, [copies[x] for x in node.inputs])
    return [copies[node] for node in outputs]


class _Bits:
    """A large array as a key. A sample gives the hash, so weights are read whole only if likely to be equal."""

    def __init__(self, value: np.ndarray, integers: object) -> None:
        self.value, self.integers = value, integers

    def __hash__(self) -> int:
        return hash(self.value.flat[_SAMPLE * self.value.size >> 24].tobytes())

    def __eq__(self, other: Any) -> bool:
        if self.value is other.value:
            return True
        mine, theirs = (x.value.view(f"u{x.value.itemsize}") for x in (self, other))
        return self.integers is other.integers and np.array_equal(mine, theirs)


def _key(node: Node) -> Hashable:
    if isinstance(node, Constant):
        is_large = node.size > 4096
        return node.shape, node.dtype, _Bits(node.value, node.integers) if is_large else node.value.tobytes()
    return type(node), node.inputs, *[getattr(node, name) for name in node.attribute_fields]
