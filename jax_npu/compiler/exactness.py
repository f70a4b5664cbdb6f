"""Finds, by the program's structure, the ops that half precision would spoil in ways that no comparison could see.

A comparison sees one call. It misses an update that is rounded away in every call, and it misses the later call whose
input has a smaller spread, or a larger position, than the first.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable

from jax_npu.compiler.cost import SEEDS, terms
from jax_npu.compiler.program import Block, Op, walk
from jax_npu.compiler.types import F32, Shape

CARRIED = "it adds a change to a value that is carried on, and half precision would round a small change away"
CANCELS = "its input is exact on the host, and may have an offset that cancels"
FEEDS_A_STEP = "its result is exact on the host, and a sine or a step would magnify its rounding"

VIEWS = ("broadcast_in_dim", "reshape", "transpose")
STEPS = ("ceil", "floor", "round_nearest_afz", "round_nearest_even", "sign")
SUMS = ("add", "subtract")
_PARTS = ("concatenate", "dynamic_slice", "dynamic_update_slice", "pad", "reverse", "slice")
_SCALINGS = ("divide", "multiply", "negate")
# The result of these still holds every digit of an operand, at least in some elements.
_KEEPING = (*SUMS, *_SCALINGS, *VIEWS, *_PARTS, "clamp", "convert", "fma", "maximum", "minimum", "select")
_LONGEST_CHEAP_SUM = 4  # A dot that sums so few terms costs the host about as much as an elementwise op.


class Exactness:
    """What one block's structure says."""

    def __init__(self, block: Block, fixed: Collection[Op]) -> None:
        self.block, self.fixed, own = block, fixed, set(block.ops)
        self.ops = [op for op in block.ops if op not in fixed]
        outside = [x for op in block.ops for x in op.inputs if x not in own]
        loop_results = [op for op in block.ops if op.blocks or op.name == "result"]
        self.given = {op for op in (*outside, *loop_results) if op.dtype == F32 and op.name != "constant"}
        self.after_a_dot = _downstream(self.ops, (op for op in self.ops if op.name in SEEDS))

    def carried_sums(self) -> set[Op]:
        """The ops by which a given f32 value has a change added, and becomes a result of its own shape.

        That is how a parameter is updated, an ODE is stepped and a running mean is kept, with or without a loop.
        """
        shapes = defaultdict(
            frozenset, {op: frozenset([op.shape]) for op in self.given}
        )  # Of the values that it holds.
        for op in self.block.ops:
            if op.dtype == F32 and op not in self.given:
                is_kept = op.name in _KEEPING and not self._normalises(op)
                held = [shapes[x] for x in op.inputs if x.size == op.size or op.name in _PARTS]
                shapes[op] = frozenset().union(*held) if is_kept else frozenset()

        def before(op: Op) -> list[Op]:
            is_passed = op.name not in SEEDS and op not in self.given
            return [x for x in op.inputs if is_passed and (x.size == op.size or op.name in _PARTS)]

        results: dict[Shape, list[Op]] = defaultdict(list)
        for op in self.block.results:
            results[op.shape] += [op] if op.dtype == F32 else []
        on_path = {op for shape in results for op in walk(results[shape], before) if shape in shapes[op]}
        changes = (op for op in on_path if op.name in (*SUMS, "fma") and op in self.after_a_dot)
        changed = _downstream([op for op in self.ops if op in on_path], changes)
        return {op for chain in _connected(changed) if not self._is_a_stack(chain) for op in chain}

    def _is_a_stack(self, chain: set[Op]) -> bool:
        """Whether the sums are those of a residual network, whose changes are neither small nor cheap to return.

        Its layers read the sum. Unlike the steps of an integrator, they have their own weights, or end in a norm.
        """
        changes = [x for op in chain if op.name in SUMS for x in op.inputs if x not in chain and x in self.after_a_dot]
        weights, reads_a_sum = list[Op](), False
        for change in (x for x in changes if viewed(x).size == x.size):
            last = walk([change], lambda op: () if op.name in SEEDS or op in chain else op.inputs)
            operands = (x for op in last if op.name in SEEDS and op not in self.fixed for x in op.inputs)
            weights += {viewed(x) for x in operands if x not in self.after_a_dot}
            reads_a_sum = reads_a_sum or (not _scales(change) and self._reads(change, chain))
        norms = (op for op in self.ops if self._normalises(op) and not chain.isdisjoint(op.inputs))
        ends_in_a_norm = chain.isdisjoint(self.block.results) and any(norms)
        return reads_a_sum and (ends_in_a_norm or len(weights) == len(set(weights)))

    def _reads(self, change: Op, chain: set[Op]) -> bool:
        return not chain.isdisjoint(
            walk([change], lambda op: op.inputs if op in self.after_a_dot and op not in chain else ())
        )

    def _normalises(self, op: Op) -> bool:
        """A norm's factor rescales a whole row in each layer, so no change builds up across it."""
        factors = (x for x in op.inputs if x.name == "broadcast_in_dim" and x.inputs[0].size < x.size)
        return op.name in _SCALINGS and any(x in self.after_a_dot for x in factors)

    def roots_before(self, carried: Collection[Op]) -> list[Op]:
        """An optimiser divides each change by the root of its mean square, which half precision cannot hold."""

        def before(op: Op) -> list[Op]:
            return [x for x in op.inputs if x in self.after_a_dot and x.size == op.size and x.name not in SEEDS]

        return [op for op in walk(carried, before) if op.name in ("rsqrt", "sqrt")]

    def cancelling(self, quantising: Iterable[Op]) -> set[Op]:
        """The sums and differences of the user's data before any dot, and the arithmetic that follows them there.

        A mean or a baseline may be far larger than what is left after it is subtracted. The `quantising` ops
        round far more coarsely than f16 does, so what follows them is not exact.
        """
        counts = (op for op in self.ops if op.name == "convert" and op.dtype == F32 and _is_wide(op.inputs[0]))
        sources = (*(op for op in self.given if op not in self.fixed), *counts)
        rounded = self.after_a_dot | _downstream(self.ops, quantising)
        early = [op for op in self.ops if op not in rounded]
        with_epsilon = {op.inputs[0] for op in early if op.name in ("power", "rsqrt", "sqrt")}
        data = _downstream([op for op in early if not _is_look_up(op)], sources)
        sums = (op for op in early if op in data and op.dtype == F32 and op.name in (*SUMS, "fma"))
        sums = (op for op in sums if op.name == "subtract" or op not in with_epsilon)
        return {op for op in _downstream(early, sums) if op.name not in (*VIEWS, *_PARTS)}

    def restored_offsets(self, cancelling: Collection[Op]) -> set[Op]:
        """The sums that add back to a dot's result what was subtracted from the input, as a forecaster does."""
        offsets = {viewed(x) for op in cancelling if op.name == "subtract" for x in op.inputs[1:]}
        return {op for op in self.after_a_dot if op.name == "add" and not offsets.isdisjoint(map(viewed, op.inputs))}

    def cheap_dots_before_steps(self) -> set[Op]:
        """Such as the outer product of positions and frequencies, whose angles reach thousands."""
        first = {op for op in self.ops if op.name == "dot_general" and self.after_a_dot.isdisjoint(op.inputs)}
        magnifying = (op for op in self.ops if op.name in ("cosine", "sine", *STEPS))
        sources = walk(magnifying, lambda op: op.inputs if op in self.after_a_dot and op.name not in SEEDS else ())
        return {op for op in sources if op in first and terms(op) <= _LONGEST_CHEAP_SUM}


def scalings_before(ops: Iterable[Op]) -> list[Op]:
    """These ops, and the learning rates and squares that lead to them. Their products are too small for f16."""
    return walk(ops, lambda op: filter(_scales, op.inputs))


def moments_before(roots: Iterable[Op]) -> list[Op]:
    """The roots, and the weighted sums of squares under them."""
    return walk(roots, lambda op: (x for x in op.inputs if x.name == "add" or _scales(x)))


def _scales(op: Op) -> bool:
    """Whether it multiplies one array by numbers, or by itself."""
    arrays = {_unscaled(x) for x in op.inputs if _unscaled(x).size > 1}
    return op.name == "square" or (op.name in _SCALINGS and len(arrays) < 2)


def _unscaled(op: Op) -> Op:
    op = viewed(op)
    arrays = [x for x in op.inputs if viewed(x).size > 1]
    return _unscaled(arrays[0]) if op.name in _SCALINGS and len(arrays) == 1 else op


def _connected(ops: set[Op]) -> list[set[Op]]:
    neighbours = defaultdict(list)
    for op in ops:
        for x in ops.intersection(op.inputs):
            neighbours[op].append(x)
            neighbours[x].append(op)
    groups, left = [], set(ops)
    while left:
        groups.append(set(walk([left.pop()], neighbours.__getitem__)))
        left -= groups[-1]
    return groups


def viewed(op: Op) -> Op:
    return viewed(op.inputs[0]) if op.name in VIEWS else op


def _downstream(ops: Iterable[Op], roots: Iterable[Op]) -> set[Op]:
    """The roots, and those of `ops`, which are in program order, that depend on them."""
    found = set(roots)
    for op in ops:
        if not found.isdisjoint(op.inputs):
            found.add(op)
    return found


def _is_wide(op: Op) -> bool:
    return op.dtype.kind in "iuf" and op.dtype.itemsize > 1 and op.dtype != "float16"


def _is_look_up(op: Op) -> bool:
    """An embedding table holds weights, even if it is not compiled in."""
    return op.name == "gather" and op.inputs[0].name == "argument" and op.size < op.inputs[0].size
