"""Finds, by the program's structure, the ops that half precision would spoil in ways that no comparison could see.

A comparison sees one call. It misses an update that is rounded away in every call, and it misses the later call whose
input has a smaller spread, or a larger position, than the first.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable

from jax_npu.compiler.hlo.dots import terms
from jax_npu.compiler.hlo.program import VIEWS, Block, Op, downstream, viewed
from jax_npu.compiler.ir.graph import walk
from jax_npu.compiler.ir.types import F32, Shape
from jax_npu.compiler.plan.choices import choices_of, routers_of

_CARRIED = "it adds a change to a value that is carried on, and half precision would round a small change away"
_CANCELS = "its input is exact on the host, and may have an offset that cancels"
_MAGNIFIED = "its result is exact on the host, and a sine, a logarithm or a jump would magnify its rounding"
_ROUTES = "it gives the scores for a choice, which half precision could tip"

JUMPS = ("ceil", "floor", "round_nearest_even", "sign")
_SUMS = ("add", "subtract")
_PARTS = ("concatenate", "dynamic_slice", "dynamic_update_slice", "pad", "reverse", "slice")
_SCALINGS = ("divide", "multiply", "negate")
# The result of these still holds every digit of an operand, at least in some elements.
_KEEPING = (*_SUMS, *_SCALINGS, *VIEWS, *_PARTS, "clamp", "convert", "fma", "maximum", "minimum", "select")
_SQUASHING = ("erf", "erfc", "exponential", "tanh")  # Their tails are too flat for half precision to tell apart.
_MAGNIFYING = ("atan2", "log", "log_plus_one", "power", "remainder", "rsqrt", "sqrt", "tan", *JUMPS)
_LONGEST_CHEAP_SUM = 3  # A dot that sums so few terms costs the host about as much as an elementwise op.


class Exactness:
    """Finds the ops of one block that must be computed in f32."""

    def __init__(self, block: Block, constants: Collection[Op], quantising: set[Op]) -> None:
        """The `quantising` ops are those that the device does as one rounding to int8."""
        self.block, self.constants, own = block, constants, set(block.ops)
        self.ops = [op for op in block.ops if op not in constants]
        outside = [x for op in block.ops for x in op.inputs if x not in own]
        loop_results = [op for op in block.ops if op.blocks or op.name == "result"]
        self.f32_inputs = {op for op in (*outside, *loop_results) if op.dtype == F32 and op.name != "constant"}
        self.after_a_dot = downstream(self.ops, (op for op in self.ops if op.is_dot))
        self.quantising, self.carried, self.choices = quantising, self._carried_sums(), choices_of(self.ops)
        self.routers = routers_of(self.ops, self.choices)
        self.cheap_dots = self._cheap_dots_before_jumps() | self.routers
        self.roots, self.cancelling = self._roots_before(self.carried), self._cancelling()

    def only_on_host(self) -> dict[Op, str]:
        """The ops that no region may have, each with its reason."""
        reasons = dict.fromkeys(self.cancelling, _CANCELS) | dict.fromkeys(self.cheap_dots, _MAGNIFIED)
        return reasons | dict.fromkeys(self.roots, _CARRIED) | dict.fromkeys(self.routers, _ROUTES)

    def never_returned(self, members: Collection[Op], epilogue: set[Op]) -> dict[Op, str]:
        """The `members` of regions that a region may compute only for its own use. `epilogue` ops feed no dot in it."""
        factors = (x for op in self.carried if op.name == "multiply" for x in op.inputs if self._is_near_one(x))
        restored = self._restored_offsets(self.cancelling) & epilogue
        sums = _scalings_before([*self.carried, *factors, *_moments_before(self.roots), *restored])
        return dict.fromkeys(self._magnified(members, epilogue), _MAGNIFIED) | dict.fromkeys(sums, _CARRIED)

    def _magnified(self, members: Collection[Op], epilogue: set[Op]) -> list[Op]:
        """The ops from a region's last dots to a jump, or to a logarithm, a choice or the like on the host.

        Half precision would round `index + flow` before a `floor`, and flush a small probability before its logarithm.
        """
        ends = epilogue - self.quantising
        squashed = downstream(self.ops, (op for op in ends if op.name in _SQUASHING))
        magnified = [op for op in ends if op.name in JUMPS]
        for op in self.ops:
            if op.name == "compare" and not epilogue.isdisjoint(op.inputs) and op.inputs[0] is not op.inputs[1]:
                magnified += squashed.intersection(op.inputs)
            elif op not in members and op not in self.quantising:
                is_truncation = op.name == "convert" and op.dtype.kind in "iu"
                magnified += op.inputs if is_truncation or op in self.choices or op.name in _MAGNIFYING else ()
                magnified += op.inputs[1:] if op.name == "divide" else ()

        def before(op: Op) -> tuple[Op, ...]:
            is_passed = op in ends or (op in self.after_a_dot and op not in members and not op.is_dot)
            return op.inputs if is_passed and op.dtype is not None else ()

        operands = {viewed(x) for op in members if op.is_dot for x in op.inputs}

        def is_as_exact_as_a_dot(op: Op) -> bool:
            """Whether it is a view of a dot, or reduces what a dot reads in f16 anyway, as a bias's gradient does."""
            core = viewed(op, ("reshape", "transpose"))
            return core.is_dot or (core.name == "reduce" and viewed(core.inputs[0]) in operands)

        ends = {op for op in ends if not is_as_exact_as_a_dot(op)}
        return [op for op in walk(magnified, before) if op in ends]

    def _is_near_one(self, op: Op) -> bool:
        """Whether the op may be a factor such as `1 + h * f` or `exp(h * f)`, which changes the value it scales."""
        is_shift = op.name in _SUMS and any(viewed(x).size == 1 for x in op.inputs)
        return op in self.after_a_dot and op not in self.f32_inputs and (is_shift or op.name == "exponential")

    def _carried_sums(self) -> set[Op]:
        """The ops by which a given f32 value has a change added, and becomes a result of its own shape.

        That is how a parameter is updated, an ODE is stepped and a running mean is kept, with or without a loop.
        """
        # For each op, the shapes of the f32 inputs whose digits it still carries.
        shapes = defaultdict(frozenset, {op: frozenset([op.shape]) for op in self.f32_inputs})
        for op in self.block.ops:
            if op.dtype == F32 and op not in self.f32_inputs:
                is_kept = op.name in _KEEPING and not self._normalises(op)
                held = [shapes[x] for x in op.inputs if x.size == op.size or op.name in _PARTS]
                shapes[op] = frozenset().union(*held) if is_kept else frozenset()

        def before(op: Op) -> list[Op]:
            is_passed = not op.is_dot and op not in self.f32_inputs
            return [x for x in op.inputs if is_passed and (x.size == op.size or op.name in _PARTS)]

        results: dict[Shape, list[Op]] = defaultdict(list)
        for op in self.block.results:
            results[op.shape] += [op] if op.dtype == F32 else []
        on_path = {op for shape in results for op in walk(results[shape], before) if shape in shapes[op]}
        changes = [op for op in on_path if op.name in (*_SUMS, "fma") and op in self.after_a_dot]
        changes += [op for op in on_path if op.name == "multiply" and any(map(self._is_near_one, op.inputs))]
        changed = downstream([op for op in self.ops if op in on_path], changes)
        return {op for chain in _connected(changed) if not self._is_a_stack(chain) for op in chain}

    def _is_a_stack(self, chain: set[Op]) -> bool:
        """Whether the sums are those of a residual network, whose changes are neither small nor cheap to return.

        A network's layers read the sum. Unlike an integrator's steps, they have their own weights, or end in a norm.
        """
        changes = [x for op in chain if op.name in _SUMS for x in op.inputs if x not in chain and x in self.after_a_dot]
        weights, reads_a_sum = list[Op](), False
        for change in (x for x in changes if viewed(x).size == x.size):
            last = walk([change], lambda op: () if op.is_dot or op in chain else op.inputs)
            operands = (x for op in last if op.is_dot and op not in self.constants for x in op.inputs)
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
        """True if the op scales rows by a computed factor, as a norm does. A carried sum ends there."""
        factors = (x for x in op.inputs if x.name == "broadcast_in_dim" and x.inputs[0].size < x.size)
        return op.name in _SCALINGS and any(x in self.after_a_dot for x in factors)

    def _roots_before(self, carried: Collection[Op]) -> list[Op]:
        """The square roots that feed a carried sum. An optimiser takes them of mean squares, which f16 cannot hold."""

        def before(op: Op) -> list[Op]:
            return [x for x in op.inputs if x in self.after_a_dot and x.size == op.size and not x.is_dot]

        # A batch norm's root scales the gradient of its gain too. Unlike an optimiser's, it leads straight to a dot.
        in_layers = set(walk((op for op in self.ops if op.is_dot), lambda op: () if op in carried else op.inputs))
        return [op for op in walk(carried, before) if op.name in ("rsqrt", "sqrt") and op not in in_layers]

    def _cancelling(self) -> set[Op]:
        """The sums and differences of the user's data before any dot, and the arithmetic that follows them there.

        A mean or a baseline may be far larger than what is left after it is subtracted. What follows a rounding to
        int8 is no longer exact.
        """
        counts = (op for op in self.ops if op.name == "convert" and op.dtype == F32 and _is_wide(op.inputs[0]))
        sources = (*(op for op in self.f32_inputs if op not in self.constants), *counts)
        rounded = self.after_a_dot | downstream(self.ops, self.quantising)
        early = [op for op in self.ops if op not in rounded]
        with_epsilon = {op.inputs[0] for op in early if op.name in ("power", "rsqrt", "sqrt")}
        data = downstream(early, sources)
        sums = (op for op in early if op in data and op.dtype == F32 and op.name in (*_SUMS, "fma"))
        sums = (op for op in sums if op.name == "subtract" or op not in with_epsilon)
        return {op for op in downstream(early, sums) if op.name not in (*VIEWS, *_PARTS)}

    def _restored_offsets(self, cancelling: Collection[Op]) -> set[Op]:
        """The sums that add back to a dot's result what was subtracted from the input, as a forecaster does."""
        offsets = {viewed(x) for op in cancelling if op.name == "subtract" for x in op.inputs[1:]}
        return {op for op in self.after_a_dot if op.name == "add" and not offsets.isdisjoint(map(viewed, op.inputs))}

    def _cheap_dots_before_jumps(self) -> set[Op]:
        """The small first dots that feed a sine or a rounding, such as the outer product that makes rotary angles."""
        first = {op for op in self.ops if op.name == "dot_general" and self.after_a_dot.isdisjoint(op.inputs)}
        magnifying = (op for op in self.ops if op.name in ("cosine", "sine", *JUMPS))
        sources = walk(magnifying, lambda op: op.inputs if op in self.after_a_dot and not op.is_dot else ())
        return {op for op in sources if op in first and terms(op) <= _LONGEST_CHEAP_SUM}


def _scalings_before(ops: Iterable[Op]) -> list[Op]:
    """These ops, and the learning rates and squares that lead to them. Their products are too small for f16."""
    return walk(ops, lambda op: filter(_scales, op.inputs))


def _moments_before(roots: Iterable[Op]) -> list[Op]:
    """The roots, and the weighted sums of squares under them."""
    return walk(roots, lambda op: (x for x in op.inputs if x.name == "add" or _scales(x)))


def _scales(op: Op) -> bool:
    """Whether the op multiplies one array by numbers, or by itself."""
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


def _is_wide(op: Op) -> bool:
    return op.dtype.kind in "iuf" and op.dtype.itemsize > 1 and op.dtype != "float16"
