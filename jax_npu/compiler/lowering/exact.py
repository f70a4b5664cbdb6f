"""The rules for the ops that the plugin leaves to the host. An exported model has no host, so it does them too."""

from collections.abc import Callable

from jax_npu.compiler.hlo.program import Op
from jax_npu.compiler.ir.graph import Unsupported
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import FLOATS
from jax_npu.compiler.lowering.rules import RULES, Lowered, Operands, apply_rule, has_empty_array

ExactRule = Callable[[Op, Operands], Node | None]  # It gives None for an op that is not its kind.
EXACT_RULES: dict[str, list[ExactRule]] = {}
# Intel's compiler crashes on an empty array. The rules for these ops leave out an empty operand.
_TAKE_EMPTY = {"concatenate", "dot_general", "dynamic_update_slice", "pad", "reduce", "scatter"}


def lowers_exactly(*names: str) -> Callable[[ExactRule], ExactRule]:
    """For an op with several results, the rule is called for each "result" op."""

    def register(rule: ExactRule) -> ExactRule:
        for name in names:
            EXACT_RULES.setdefault(name, []).append(rule)
        return rule

    return register


def holder_of(op: Op) -> Op:
    """The op of which this is one of several results, or else the op itself."""
    return op.inputs[0] if op.name == "result" else op


def lower_exactly(op: Op, operands: Operands, refusal: Unsupported) -> Lowered:
    """Lowers an op that `lower` has refused. If it has no form here either, a refusal of floats stands."""
    holder = holder_of(op)
    if not op.size or (has_empty_array(holder) and op.name not in _TAKE_EMPTY):
        raise Unsupported("it has an empty array")

    def first_that_fits(op: Op, operands: Operands) -> Node:
        for rule in EXACT_RULES.get(holder.name, ()):
            if node := rule(op, operands):
                return node
        others = [x.dtype for x in (*holder.inputs, op) if x.dtype not in FLOATS]
        if others and op.name in RULES:
            raise Unsupported(f"the NPU has no form of it for {others[0]}")
        raise refusal

    return apply_rule(first_that_fits, op, operands)
