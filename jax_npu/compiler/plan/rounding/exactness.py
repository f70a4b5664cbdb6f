"""Finds the dots, and the ops on their way to a dot, that f16 would spoil although a TPU's precision would not.

A comparison with the host sees one call. It would miss the later call whose input has a smaller spread, a larger
position or a worse condition than the first, so these ops are found by the program's structure.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence

from jax_npu.compiler.hlo.dots import asks_for_highest, flops_of, terms
from jax_npu.compiler.hlo.groups import LAYOUTS, ROOTS, SENSITIVE
from jax_npu.compiler.hlo.program import Block, Op, Program, after_dots, downstream, upstream
from jax_npu.compiler.hlo.streams import f32_inputs
from jax_npu.compiler.ir.graph import walk
from jax_npu.compiler.ir.types import F32, HALF_WHOLE
from jax_npu.compiler.plan.rounding.whole_numbers import whole_ranges

_CANCELS = "it adds or subtracts inputs before the first dot, as in `x - mean`, so it stays in f32"
_BEFORE_A_JUMP = "it is small, and a sine or a step function after it would magnify its rounding"
_ROUTES = "it gives the scores for a choice, which half precision could tip"
_FACTORISED = "a factorisation or a solve reads its result, and would magnify the rounding"
_COUNTS = f"it sums whole numbers, and half precision cannot count past {HALF_WHOLE}"
_SCALES_A_COUNT = "it scales a count, which may be beyond half precision until then"

_LONGEST_CHEAP_SUM = 3  # A dot that sums so few terms costs the host about as much as an elementwise op.
_MOST_ROUTING = 0.05  # The share of a block's FLOPs that its routers may bring to the host.


def exact_dots(program: Program) -> dict[Op, str]:
    """The dots whose result must not be rounded, each with its reason. The NPU rounds it, and a TPU does not."""
    ops = list(program.main.all_ops())
    whole = whole_ranges(ops).items()
    counting = (op for op, (low, high) in whole if op.is_dot and op.dtype == F32 and max(-low, high) > HALF_WHOLE)
    return dict.fromkeys(counting, _COUNTS) | dict.fromkeys(_dots_before_factorisations(ops), _FACTORISED)


def _dots_before_factorisations(ops: Sequence[Op]) -> list[Op]:
    """The last dots before each Cholesky, LU, QR, SVD, eigendecomposition or triangular solve, also across loops."""
    passed: dict[Op, list[Op]] = defaultdict(list)  # What a loop or a branch hands to each argument and result.
    for op in ops:
        for block in op.blocks if op.name == "while" else ():
            for x in block.arguments:
                passed[x] += op.inputs[x.index], op.blocks[1].results[x.index]
        holder = op.holder
        if holder.blocks and len(op.types) == 1:
            if holder.name == "while":
                passed[op].append(holder.blocks[1].arguments[op.index])
            else:
                passed[op] += (block.results[op.index] for block in holder.blocks)

    def sources(op: Op) -> Sequence[Op]:
        return () if op.is_dot and not asks_for_highest(op) else passed.get(op) or op.inputs

    return [op for op in walk(filter(_factorises, ops), sources) if op.is_dot and op.dtype == F32]


def _factorises(op: Op) -> bool:
    is_lapack = op.name == "custom_call" and op.attribute("call_target_name").value.startswith(("lapack_", "blas_"))
    return is_lapack or op.name in ("cholesky", "triangular_solve")


def small_dots_before_jumps(ops: Sequence[Op]) -> dict[Op, str]:
    """The dots that cost the host little, and whose rounding a choice, a sine or a step would magnify.

    Examples are the router of a mixture of experts, and the outer product that makes rotary angles.
    """
    after_a_dot = after_dots(ops)
    first = {op for op in ops if op.name == "dot_general" and after_a_dot.isdisjoint(op.inputs)}
    magnifying = (op for op in ops if op.name in SENSITIVE)
    sources = upstream(magnifying, lambda op: op not in after_a_dot or op.is_dot)
    cheap = (op for op in sources if op in first and terms(op) <= _LONGEST_CHEAP_SUM)
    return dict.fromkeys(cheap, _BEFORE_A_JUMP) | dict.fromkeys(_routers(ops), _ROUTES)


def _routers(ops: Sequence[Op]) -> set[Op]:
    """The last dots before each choice between layers, such as that of an expert, if the host can afford them."""
    # With a second result, a reduction is an argmax and a sort is an argsort.
    choices = (op for op in ops if op.name == "top_k" or (op.name in ("reduce", "sort") and len(op.types) > 1))
    dots = {op for op in ops if op.is_dot}
    routers = dots.intersection(upstream((op for op in choices if _steers_a_dot(op, ops)), lambda op: op.is_dot))
    return routers if sum(map(flops_of, routers)) <= _MOST_ROUTING * sum(map(flops_of, dots)) else set()


def _steers_a_dot(choice: Op, ops: Sequence[Op]) -> bool:
    """Whether the choice feeds a dot, or is combined with the result of a dot that it does not depend on."""
    before = set(upstream([choice]))
    others = downstream(ops, (op for op in ops if op.is_dot and op not in before))
    return not others.isdisjoint(downstream(ops, [choice]))


def cancelling_ops(block: Block, constants: Collection[Op], quantising: Collection[Op]) -> dict[Op, str]:
    """The sums and differences of the user's data before any dot, and the arithmetic that follows them there.

    A mean or a baseline may be far larger than what is left after it is subtracted. The `quantising` ops round to
    int8, so what follows them is no longer exact. Also lists each division of one count by a constant.
    """
    ops = [op for op in block.ops if op not in constants]
    counts = {op for op in ops if op.name == "convert" and op.dtype == F32 and _is_wide(op.inputs[0])}
    sources = (*(op for op in f32_inputs(block) if op not in constants), *counts)
    rounded = downstream(ops, (*(op for op in ops if op.is_dot), *quantising))
    early = [op for op in ops if op not in rounded]
    with_epsilon = {op.inputs[0] for op in early if op.name in ROOTS}
    data = downstream(early, sources)
    sums = (op for op in early if op in data and op.dtype == F32 and op.name in ("add", "fma", "subtract"))
    sums = (op for op in sums if op.name == "subtract" or op not in with_epsilon)
    scalars = (op for op in early if op.name == "divide" and not op.shape)
    scaled = {op: _SCALES_A_COUNT for op in scalars if op.inputs[0] in counts and op.inputs[1] in constants}
    return scaled | {op: _CANCELS for op in downstream(early, sums) if op.name not in LAYOUTS}


def _is_wide(op: Op) -> bool:
    return op.dtype.kind in "iuf" and op.dtype.itemsize > 1 and op.dtype != "float16"
