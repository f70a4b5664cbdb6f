"""The graph of a region. Its nodes are close to OpenVINO's: floats are f32, and operands broadcast at equal rank."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jax_npu.compiler.program import Op, walk
from jax_npu.compiler.types import F32, Shape
from jax_npu.log import warn_once


class Unsupported(Exception):
    """Why an op stays on the host. The report prints the message."""

    def __init__(self, reason: str, culprits: Mapping[Any, str] | None = None, is_temporary: bool = False) -> None:
        """`culprits` are the ops that must go to the host, each with its reason. `is_temporary` asks for a retry."""
        super().__init__(reason)
        self.culprits, self.is_temporary = culprits or {}, is_temporary


@contextmanager
def faults_left_to_the_host() -> Iterator[None]:
    """A fault of ours must not stop a program that the host can run."""
    try:
        yield
    except Unsupported:
        raise
    except Exception as error:
        reason = f"a fault in jax-npu, which is worth reporting ({type(error).__name__}: {str(error).strip()})"
        warn_once(f"some ops run on the host because of {reason}")
        raise Unsupported(reason) from error


@dataclass(eq=False, slots=True, repr=False)
class Node:
    op: str
    inputs: tuple[Node, ...]
    shape: Shape
    attrs: dict[str, Any] = field(default_factory=dict)
    dtype: np.dtype = F32
    origin: Op | None = None  # The op of the program that it computes, or helps to.
    users: int = 0  # Kept by `rewrite`, for the rules that it runs.

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def value(self) -> Any:
        """The array of a constant, else None."""
        return self.attrs["value"] if self.op == "constant" else None

    @property
    def scalar(self) -> float | None:
        """The value of a constant with one element, else None."""
        return float(self.value.item()) if self.op == "constant" and self.size == 1 else None

    def on(self, *inputs: Node, shape: Shape | None = None, **attrs: Any) -> Node:
        """The same op on other inputs."""
        shape = self.shape if shape is None else shape
        return Node(self.op, inputs, shape, self.attrs | attrs, self.dtype, self.origin)

    def __repr__(self) -> str:
        return f"<{self.op} {list(self.shape)}>"


Rule = Callable[[Node], Node | None]


def nodes_of(outputs: Iterable[Node]) -> list[Node]:
    return walk(outputs, lambda node: node.inputs)


def rewrite(outputs: list[Node], *rules: Rule) -> list[Node]:
    """Applies rules, inputs first, until none applies. Equal nodes become one, so rules may compare with `is`."""
    order = nodes_of(outputs)
    users = Counter([*outputs, *(x for node in order for x in node.inputs)])
    final: dict[Node, Node] = {}
    by_key: dict[Hashable, Node] = {}

    def settle(node: Node, origin: Op | None) -> Node:
        copy = node.on(*(final[x] for x in node.inputs))
        copy.origin = node.origin or origin
        if (key := _key(copy)) not in by_key:
            by_key[key] = final[copy] = copy
            if replacement := next(filter(None, (rule(copy) for rule in rules)), None):
                for fresh in walk([replacement], lambda x: () if x in final else x.inputs):
                    if fresh not in final:
                        final[fresh] = settle(fresh, copy.origin)
                by_key[key] = final[copy] = final[replacement]
        return by_key[key]

    for node in order:
        final[node] = settle(node, None)
        final[node].users += users[node]
    return [final[node] for node in outputs]


def _key(node: Node) -> Hashable:
    if node.op == "constant":  # Weights are too large to compare.
        return node.shape, node.dtype, node.value.tobytes() if node.size <= 4096 else id(node.value)
    return node.op, node.inputs, node.shape, node.dtype, tuple(sorted(node.attrs.items()))
