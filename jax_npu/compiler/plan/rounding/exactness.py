"""Finds the dots, and the ops on their way to a dot, that f16 would spoil although a TPU's precision would not.

A comparison with the host sees one call. It would miss the later call whose input has a smaller spread, a larger
position or a worse condition than the first, so these ops are found by the program's structure.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence

from jax_npu.compiler.hlo.dots import asks_for_highest, terms
from jax_npu.compiler.hlo.groups import JUMPS, SPLICES, VIEWS
from jax_npu.compiler.hlo.program import Block, Op, Program, downstream
from jax_npu.compiler.ir.graph import walk
from jax_npu.compiler.ir.types import F32, HALF_WHOLE
from jax_npu.compiler.plan.rounding.choices import choices_of, routers_of
from jax_npu.compiler.plan.rounding.whole_numbers import whole_ranges
from jax_npu.compiler.rewrites.streams import f32_inputs

_CANCELS = "it adds or subtracts inputs, which are exact on the host and may nearly cancel"
_BEFORE_A_JUMP = "its result is exact on the host, and a sine or a step after it would magnify its rounding"
_ROUTES = "it gives the scores for a choice, which half precision could tip"
_FACTORISED = "a factorisation or a solve reads its result, and would magnify the rounding"
_COUNTS = f"it sums whole numbers, and half precision has only those up to {HALF_WHOLE}"

_LONGEST_CHEAP_SUM = 3  # A dot that sums so few terms costs the host about as much as an elementwise op.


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
        holder = op.inputs[0] if op.name == "result" else op
        if holder.blocks and len(op.types) == 1:
            is_loop = holder.name == "while"
            passed[op] += (
                [holder.blocks[1].arguments[op.index]] if is_loop else [b.results[op.index] for b in holder.blocks]
            )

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
    after_a_dot = downstream(ops, (op for op in ops if op.is_dot))
    first = {op for op in ops if op.name == "dot_general" and after_a_dot.isdisjoint(op.inputs)}
    magnifying = (op for op in ops if op.name in ("cosine", "sine", *JUMPS))
    sources = walk(magnifying, lambda op: op.inputs if op in after_a_dot and not op.is_dot else ())
    cheap = (op for op in sources if op in first and terms(op) <= _LONGEST_CHEAP_SUM)
    return dict.fromkeys(cheap, _BEFORE_A_JUMP) | dict.fromkeys(routers_of(ops, choices_of(ops)), _ROUTES)


def cancelling_ops(block: Block, constants: Collection[Op], quantising: Collection[Op]) -> dict[Op, str]:
    """The sums and differences of the user's data before any dot, and the arithmetic that follows them there.

    A mean or a baseline may be far larger than what is left after it is subtracted. The `quantising` ops round to
    int8, so what follows them is no longer exact.
    """
    ops = [op for op in block.ops if op not in constants]
    counts = (op for op in ops if op.name == "convert" and op.dtype == F32 and _is_wide(op.inputs[0]))
    sources = (*(op for op in f32_inputs(block) if op not in constants), *counts)
    rounded = downstream(ops, (*(op for op in ops if op.is_dot), *quantising))
    early = [op for op in ops if op not in rounded]
    with_epsilon = {op.inputs[0] for op in early if op.name in ("power", "rsqrt", "sqrt")}
    data = downstream(early, sources)
    sums = (op for op in early if op in data and op.dtype == F32 and op.name in ("add", "fma", "subtract"))
    sums = (op for op in sums if op.name == "subtract" or op not in with_epsilon)
    return {op: _CANCELS for op in downstream(early, sums) if op.name not in (*VIEWS, *SPLICES)}


def _is_wide(op: Op) -> bool:
    return op.dtype.kind in "iuf" and op.dtype.itemsize > 1 and op.dtype != "float16"
