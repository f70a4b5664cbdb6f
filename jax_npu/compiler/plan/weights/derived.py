"""Finds the *derived* weights: values that resident weights alone decide, and that get a device copy of their own.

Examples are unpacked nibbles, levels from a table, and a matrix that is normalised or merged with an adapter.
"""

import hashlib
from collections.abc import Collection, Iterable, Mapping
from typing import Final

import numpy as np

from jax_npu.compiler.hlo.groups import EXCERPTS, RECASTS, SCALINGS, SUMS
from jax_npu.compiler.hlo.program import Op, Program, combines_by, downstream, upstream, viewed
from jax_npu.compiler.ir.levels import signed
from jax_npu.compiler.ir.types import FLOATS, NARROW, Derivation, long_axes
from jax_npu.compiler.plan.weights.fold import decided_by
from jax_npu.compiler.plan.weights.integers import dequantisation, is_coded, operands_of
from jax_npu.compiler.plan.weights.levels import MOST_LEVELS
from jax_npu.compiler.plan.weights.repeats import blocks_of, runs_of

_MOST_INDICES = 1 << 17


def derived_weights(
    program: Program, residents: set[Op], steady: set[Op], folded: set[Op], views: Collection[Op]
) -> list[Op]:
    """The ops to derive. `views` show residents as they are.

    What is made from integers or narrow floats is always derived, since the device could not compute it. A matrix that
    is made from floats is derived if they are all `steady`, that is, likely to be the same in the next call.
    """
    ops = list(program.main.all_ops())
    of_weights = decided_by(program, folded | residents) - downstream(ops, (op for op in ops if op.name == "call"))
    coded, changing = downstream(ops, filter(is_coded, residents)), downstream(ops, residents - steady)
    found: dict[Op, None] = {}
    for op in (op for op in ops if op not in of_weights):
        is_layer = op.is_dot or op.picks_experts
        for x in op.inputs:
            if x in of_weights and x.dtype in FLOATS and x.size and (x in coded or (is_layer and x not in changing)):
                while x.name in EXCERPTS and x.inputs[0].dtype in FLOATS and folded.issuperset(x.inputs[1:]):
                    x = x.inputs[0]
                found[x] = None
    computed = (op for op in found if op.inputs and op not in folded and op not in views)
    return [op for op in computed if not _is_scaled_view(op, folded, views) or _is_int4_in_groups(op, steady)]


def _is_int4_in_groups(weight: Op, steady: set[Op]) -> bool:
    """Such scales must be a device copy. As a constant beside resident levels they are slow, and 3720 refuses them."""
    before = upstream([weight])
    has_groups = any(op.name == "broadcast_in_dim" and len(long_axes(op.inputs[0].shape)) > 1 for op in before)
    return has_groups and any(op in steady and op.dtype.name == "int4" for op in before)


def _is_scaled_view(op: Op, folded: set[Op], views: Collection[Op], is_shifted: bool = False) -> bool:
    """Whether it is like `integers * scales[None, :]`, which the device computes at no cost from its arrays' copies.

    Four bits count only if they are signed and have no zero point. `is_shifted` says that a later op adds one.
    """
    if op in views:
        kind = viewed(op, EXCERPTS).dtype.name
        return kind in ("int8", "uint8") or (kind == "int4" and not is_shifted)
    if op.name not in SUMS | SCALINGS | {"convert"} or op.dtype not in FLOATS:
        return False
    spread = [x for x in op.inputs if viewed(x, ["convert"]).name == "broadcast_in_dim" and (x in folded or x in views)]
    rest = [x for x in op.inputs if x not in spread]
    return len(rest) == 1 and _is_scaled_view(rest[0], folded, views, is_shifted or op.name in SUMS)


def telling_constants(layers: Iterable[Op], derived: Iterable[Op], folded: set[Op]) -> list[Op]:
    """The constants from whose values the form of weights is proved: tables of levels, and indices of groups.

    The `layers` are constant weights, whose groups show in their scales.
    """
    before = upstream(derived)
    tables = (op.inputs[0] for op in (*upstream(layers), *before) if op.name == "gather")
    choices = (viewed(op.inputs[op.name == "gather"], RECASTS) for op in before if op.name in ("gather", "select"))
    small = [*(op for op in tables if op.size <= MOST_LEVELS), *(op for op in choices if op.size <= _MOST_INDICES)]
    return [op for op in small if op in folded]


def derivation_of(
    weight: Op, known: Mapping[Op, np.ndarray], kinds: Collection[str], numbers: Mapping[Op, int]
) -> Derivation:
    """`known` has the `telling_constants`, and `kinds` the types of levels that the device takes."""
    ops = upstream([weight])
    arguments, digest = tuple(op.index for op in ops if op.name == "argument"), _digest(ops)
    found = dequantisation(weight, known, kinds)
    # A scale that is computed from the levels themselves varies as they do.
    if not found or not found.kind or found.steps[0] in upstream(operands_of(found.steps)):
        return Derivation(digest, arguments, (numbers[weight],))
    has_scale, has_zero = (bool(operands_of(found.steps, names)) for names in (SCALINGS, SUMS))
    has_zero |= signed(found.kind) != found.kind
    part: Final = "whole" if has_scale or has_zero or found.kind not in NARROW else "levels"
    steps, runs = tuple(numbers[op] for op in found.steps), runs_of(weight.shape, blocks_of(found.steps, known))
    return Derivation(digest, arguments, steps, found.kind, part, has_scale, has_zero, runs)


def _digest(ops: list[Op]) -> str:
    """It is equal for the same expression in any program, so that a prompt and a token share their device copies."""
    numbers = {op: number for number, op in enumerate(ops)}

    def described(op: Op) -> tuple[object, ...]:
        if op.operation is None:
            return op.name, *map(str, op.types), op.index if op.name == "result" else None
        attributes = {name: op.attribute(name) for name in (getattr(x, "name", x) for x in op.operation.attributes)}
        body = len(op.operation.regions) and ((op.name == "reduce" and combines_by(op)) or op.operation.get_asm())
        return op.name, *map(str, op.types), *(f"{name}={value}" for name, value in attributes.items()), body

    return hashlib.sha256(repr([(*described(op), *map(numbers.get, op.inputs)) for op in ops]).encode()).hexdigest()[
        :32
    ]
