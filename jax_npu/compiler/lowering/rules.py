"""The table of rules, and what a rule is given."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field

import numpy as np

from jax_npu.compiler import nodes
from jax_npu.compiler.graph import Node, Unsupported, faults_left_to_the_host, nodes_of
from jax_npu.compiler.integers import Integers
from jax_npu.compiler.program import Op
from jax_npu.compiler.types import BOOL, F32, FLOATS


@dataclass
class Operands:
    """Gives rules the node for an op that they read."""

    known: Mapping[Op, np.ndarray]
    integers: Mapping[Op, Integers | None]
    _nodes: dict[Op, Node] = field(default_factory=dict)
    _helpers: dict[Hashable, Op] = field(default_factory=dict)

    def __call__(self, op: Op) -> Node:
        if op not in self._nodes:
            dtype = F32 if op.dtype in FLOATS else op.dtype
            if op in self.known:
                self._nodes[op] = nodes.with_integers(nodes.constant(self.known[op], dtype), self.integers.get(op))
            else:
                self._nodes[op] = Node("input", (), op.shape, {"source": op}, dtype)
        return self._nodes[op]

    def shared(self, helper: Op, *parameters: Hashable) -> Op:
        """An op that a rule adds to the host program. Equal helpers become one."""
        return self._helpers.setdefault((helper.name, helper.inputs, parameters), helper)

    def scalar(self, op: Op, what: str) -> float:
        if op not in self.known:
            raise Unsupported(f"its {what} is known only at run time")
        return float(self.known[op].item())


@dataclass(frozen=True)
class Recipe:
    """How the device computes one op."""

    node: Node
    reads: tuple[Op, ...]
    conditions: tuple[Op, ...]
    covers: tuple[Op, ...]  # Ops before it that the node stands for too.


LoweringRule = Callable[[Op, Operands], Node]
RULES: dict[str, LoweringRule] = {}


def lowers(*names: str) -> Callable[[LoweringRule], LoweringRule]:
    def register(rule: LoweringRule) -> LoweringRule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


@faults_left_to_the_host()
def lower(op: Op, operands: Operands) -> Recipe:
    if op.name not in RULES:
        raise Unsupported("the NPU has no form of it")
    if len(op.types) != 1:
        raise Unsupported("it has several results")
    require_floats(op, or_bool=True)
    if not all(x.size for x in (op, *op.inputs)):
        raise Unsupported("it has an empty array")
    node = RULES[op.name](op, operands)
    made = nodes_of([node])
    for new in made:
        new.origin = new.origin or (op if new.inputs else None)
    reads, conditions = (tuple(x.attrs["source"] for x in made if x.op == kind) for kind in ("input", "assume"))
    return Recipe(node, reads, conditions, node.attrs.pop("covers", ()))


def require_floats(*ops: Op, or_bool: bool = False) -> None:
    for op in ops:
        if op.dtype is None or (op.dtype not in FLOATS and not (or_bool and op.dtype == BOOL)):
            raise Unsupported(f"{op.dtype} stays exact on the host")


def assuming(node: Node, condition: Op) -> Node:
    """`node`, which is right only if the host finds `condition` all true. Otherwise the call is handed back."""
    return Node("assume", (node,), node.shape, {"source": condition}, node.dtype)
