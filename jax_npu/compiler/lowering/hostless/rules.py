"""The table of the rules that only an exported model has. An op may have several, for different types."""

from collections.abc import Callable

from jax_npu.compiler.hlo.program import Op
from jax_npu.compiler.ir.graph import Unsupported
from jax_npu.compiler.ir.node import Node
from jax_npu.compiler.ir.types import FLOATS
from jax_npu.compiler.lowering.rules import RULES, Lowered, Operands, apply_rule, has_empty_array

HostlessRule = Callable[[Op, Operands], Node | None]  # It gives None for an op that is not its kind.
HOSTLESS_RULES: dict[str, list[HostlessRule]] = {}
# Intel's compiler crashes on an empty array. The rules for these ops leave out an empty operand.
_TAKE_EMPTY = {"concatenate", "dot_general", "dynamic_update_slice", "pad", "reduce", "scatter"}


def lowers_without_host(*names: str) -> Callable[[HostlessRule], HostlessRule]:
    """For an op with several results, the rule is called for each "result" op."""

    def register(rule: HostlessRule) -> HostlessRule:
        for name in names:
            HOSTLESS_RULES.setdefault(name, []).append(rule)
        return rule

    return register


def lower_without_host(op: Op, operands: Operands, refusal: Unsupported) -> Lowered:
    """Lowers an op that `lower` has refused. If it has no form here either, a refusal of floats stands."""
    holder = op.holder
    if not op.size or (has_empty_array(holder) and op.name not in _TAKE_EMPTY):
        raise Unsupported("it has an empty array")

    def first_that_fits(op: Op, operands: Operands) -> Node:
        for rule in HOSTLESS_RULES.get(holder.name, ()):
            if node := rule(op, operands):
                return node
        others = [x.dtype for x in (*holder.inputs, op) if x.dtype not in FLOATS]
        if others and op.name in RULES:
            raise Unsupported(f"the NPU has no form of it for {others[0]}")
        raise refusal

    return apply_rule(first_that_fits, op, operands)
