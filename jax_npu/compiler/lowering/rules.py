"""The table of rules, and what a rule is given."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo as hlo

from jax_npu.compiler.crashes import falling_back_on_a_crash
from jax_npu.compiler.hlo.groups import LOGIC, VIEWS
from jax_npu.compiler.hlo.program import Op
from jax_npu.compiler.hlo.types import tensor_type
from jax_npu.compiler.ir import builders, ops
from jax_npu.compiler.ir.graph import Unsupported, nodes_of
from jax_npu.compiler.ir.integers import Integers
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import BOOL, F32, FLOATS, I32, Derivation, Shape

Build = Callable[[ir.Value], ir.Value]
# Any other rule gets only ops whose result is a float.
_OF_BOOLEANS = VIEWS | LOGIC | {"compare", "is_finite", "reduce", "xor"}


@dataclass
class Operands:
    """Gives rules the node for an op that they read."""

    known: Mapping[Op, np.ndarray]
    integers: Mapping[Op, Integers | None]
    residents: Mapping[Op, ops.Magnitudes | None]  # The resident arguments, and their views, which have None.
    derived: Mapping[Op, Derivation]  # Their views are among `residents`.
    has_host: bool = True  # If not, as in an exported model, nodes also hold integers, each as an int32.
    _nodes: dict[Op, Node] = field(default_factory=dict)
    _helpers: dict[Hashable, Op] = field(default_factory=dict)

    def __call__(self, op: Op) -> Node:
        if op not in self._nodes:
            dtype = F32 if op.dtype in FLOATS else I32 if op.is_integer and not self.has_host else op.dtype
            if op in self.known:
                node = builders.with_integers(builders.constant(self.known[op], dtype), self.integers.get(op))
            elif op in self.derived:  # Its values are not known while planning, so no pass may scale it.
                unknown = ops.Magnitudes(ops.Magnitude(0), ops.Magnitude(0))
                flat = ops.Resident((op.size,), (1,), derivation=self.derived[op], source=op, magnitudes=unknown)
                node = builders.reshape(flat, op.shape)
            elif magnitudes := self.residents.get(op):
                node = builders.resident(op, op.shape, magnitudes)
            elif op in self.residents:  # It is a view of a resident weight, whose integers count as floats.
                node = self(op.inputs[0]) if op.name == "convert" else RULES[op.name](replace(op, dtype=F32), self)
            else:
                node = ops.Input(op.shape, op, dtype)
            self._nodes[op] = node
        return self._nodes[op]

    def helper(self, name: str, x: Op, shape: Shape, dtype: np.dtype, build: Build, *parameters: Hashable) -> Op:
        """An op that a rule adds to the host program. Rules that give the same name, input and parameters share it."""
        result = tensor_type(shape, dtype, x.types[0].context)
        op = Op(name, (x,), (result,), shape, dtype, build=lambda value: hlo.convert(result, build(value)))
        return self._helpers.setdefault((name, x, parameters), op)

    def scalar(self, op: Op, what: str) -> float:
        if op not in self.known:
            raise Unsupported(f"its {what} is known only at run time")
        return float(self.known[op].item())


@dataclass(frozen=True)
class Lowered:
    """How the device computes one op."""

    node: Node
    reads: tuple[Op, ...]
    conditions: tuple[Op, ...]
    covers: tuple[Op, ...]  # The earlier ops that the node stands for too.


LoweringRule = Callable[[Op, Operands], Node]
RULES: dict[str, LoweringRule] = {}


def lowers(*names: str) -> Callable[[LoweringRule], LoweringRule]:
    def register(rule: LoweringRule) -> LoweringRule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def lower(op: Op, operands: Operands) -> Lowered:
    if op.name not in RULES:
        raise Unsupported("the NPU has no form of it")
    if len(op.types) != 1:
        raise Unsupported("it has several results")
    require_floats(op, or_bool=op.name in _OF_BOOLEANS)
    if has_empty_array(op):
        raise Unsupported("it has an empty array")
    return apply_rule(RULES[op.name], op, operands)


def has_empty_array(op: Op) -> bool:
    return not all(x.size for x in (op, *op.inputs))


def apply_rule(rule: LoweringRule, op: Op, operands: Operands) -> Lowered:
    with falling_back_on_a_crash(f"the rule for {op.name}"):
        node = rule(op, operands)
    node, covers = (node.x, node.steps) if isinstance(node, ops.Covers) else (node, ())
    made = nodes_of([node])
    for new in made:
        new.origin = new.origin or (op if new.inputs else None)
    reads = tuple(x.source for x in made if isinstance(x, ops.Input))
    conditions = tuple(x.condition for x in made if isinstance(x, ops.Assume))
    return Lowered(node, reads, conditions, covers)


def require_floats(*values: Op, or_bool: bool = False) -> None:
    for op in values:
        if op.dtype is None or (op.dtype not in FLOATS and not (or_bool and op.dtype == BOOL)):
            raise Unsupported(f"{op.dtype} stays exact on the host")


def as_result(x: Node, op: Op, order: Sequence[int]) -> Node:
    """The op's result, from a node that holds its elements with the result's axes in this order."""
    return builders.transpose(builders.reshape(x, [op.shape[axis] for axis in order]), np.argsort(order))
