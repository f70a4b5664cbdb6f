"""Each rewrite of the program against the original, on XLA:CPU. No check at run time could see a wrong one."""

from collections import Counter
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_npu.compiler.hlo.dots import asks_for_highest
from jax_npu.compiler.hlo.program import downstream
from jax_npu.compiler.hlo.read import read_program
from jax_npu.compiler.hlo.write import Writer, module_of
from jax_npu.compiler.ir.types import FLOATS
from jax_npu.compiler.rewrites.pipeline import prepare
from jax_npu.jax_bridge import tracing
from jax_npu.jax_bridge.host import HostExecutable
from support import assert_close, normal, on_the_host


@pytest.fixture
def fresh_programs():
    """Keeps JAX's caches, which saves tracing. No option matters here."""


def cases(table):
    return pytest.mark.parametrize("case", table.values(), ids=table)


def prepared(function, *calls, tolerance=0, parts=list):
    """Asserts that the rewrites keep the function's results, for each tuple of arguments. Returns the program.

    The tolerance is relative to the largest element in each of the results' `parts`.
    """
    module, leaves = tracing.lower(jax.jit(function, keep_unused=True), calls[0], {})
    program = prepare(module)
    main, writer = program.main, Writer()
    rewritten = module_of(program, writer, main.arguments, main.ops, main.results)
    runs = [HostExecutable(each, main.arguments, main.results) for each in (rewritten, module)]
    for arguments in calls:
        assert len(leaves) == len(jax.tree.leaves(arguments))
        assert_close(*(parts(run(jax.tree.leaves(arguments))) for run in runs), tolerance)
    return program


def count(program):
    return Counter(op.name for op in program.main.all_ops())


# Unrolling

STACK, X = normal(3, 8, 8, scale=0.3), normal(4, 8)


def layers(start, test, step=lambda i: i + 1):
    def function(w, x):
        return lax.while_loop(lambda c: test(c[0]), lambda c: (step(c[0]), jnp.tanh(c[1] @ w[c[0] % 3])), (start, x))

    return function


def with_noise(w, x):
    def layer(carry, weights):
        key, own = jax.random.split(carry[0])
        return (key, carry[1] @ weights + jax.random.uniform(own, x.shape)), None

    return lax.scan(layer, (jax.random.key(0, impl="rbg"), x), w)[0][1]


LOOPS = {  # Each function, and how many dots it has afterwards.
    "scan": (lambda w, x: lax.scan(lambda h, a: (h @ a, h), x, w, reverse=True), 3),
    "nested": (lambda w, x: lax.scan(lambda h, _: (lax.scan(lambda g, a: (g @ a, None), h, w)[0], h), x, length=2), 3),
    "beyond the stack": (lambda w, x: lax.fori_loop(-5, 5, lambda i, h: h @ w[i], x), 10),
    "up to the largest int8": (layers(np.int8(123), lambda i: i < 127), 4),
    "past the sign bit": (layers(np.uint32(2**31 - 2), lambda i: i < np.uint32(2**31 + 2)), 4),
    "a uint8 above 127": (layers(np.uint8(126), lambda i: i < 130), 4),
    "random": (with_noise, 3),
    "on the host": (on_the_host(jax.jit(layers(np.int32(0), lambda i: i < 3))), 0),
    "no trip": (layers(np.int32(3), lambda i: i < -1), 1),
    "inclusive": (layers(np.int32(0), lambda i: i <= 2), 1),
    "until it wraps": (layers(np.int8(125), lambda i: i > 0), 1),
    "bound on the left": (layers(np.int8(125), lambda i: lax.lt(np.int8(0), i)), 1),
    "in twos": (layers(np.int32(0), lambda i: i < 5, lambda i: i + 2), 1),
    "downwards": (layers(np.uint8(2), lambda i: i < 5, lambda i: i - 1), 1),
    "a second test": (layers(np.int32(0), lambda i: (i < 5) & (i != 2)), 1),
}


@cases(LOOPS)
def test_unrolling(case):
    function, dots = case
    assert count(prepared(function, (STACK, X), tolerance=1e-6))["dot_general"] == dots


def test_a_loop_with_an_effect_is_not_unrolled():
    def function(w, x):
        return lax.scan(lambda h, a: (h @ a + lax.rng_uniform(0.0, 1.0, ()), None), x, w)[0]

    assert count(prepare(tracing.lower(function, (STACK, X), {})[0]))["while"] == 1


# Writes of rows

CACHE = np.where(normal(4, 4, 3) > 1, np.nan, normal(4, 4, 3))
ROW = np.where(normal(4, 1, 3) > 0, np.inf, normal(4, 1, 3))
POSITIONS = [[0, 1, 2, 3], [3, 3, 0, 0], [-1, 4, -4, 5], [4, -1, 2**31 - 1, -(2**31)], [-(2**31), 0, 0, 0]]

MASKS = {  # Each mask of the first two axes, and whether it is a write of rows.
    "one position": (lambda p: (jnp.arange(4) == p[0])[None], True),
    "a position each": (lambda p: p[:, None] == jnp.arange(4), True),
    "one hot": (lambda p: jax.nn.one_hot(p, 4) > 0, True),
    "constant counter": (lambda p: p[:, None] == np.arange(4), True),
    "positions that wrap": (lambda p: p.astype(np.uint8)[:, None] == np.arange(4, dtype=np.int32), True),
    "narrow": (lambda p: p.astype(np.int8)[:, None] == jnp.arange(4, dtype=np.int8), False),
    "unsigned": (lambda p: p.astype(np.uint32)[:, None] == jnp.arange(4, dtype=np.uint32), False),
    "shifted counter": (lambda p: p[:, None] == np.arange(1, 5), False),
    "along the same axis": (lambda p: (p == jnp.arange(4))[None], False),
    "all other rows": (lambda p: p[:, None] != jnp.arange(4), False),
    "all rows up to it": (lambda p: p[:, None] >= jnp.arange(4), False),
    "one hot above one": (lambda p: jax.nn.one_hot(p, 4) > 1, False),
    "along the rows' own axis": (lambda p: jnp.arange(4)[:, None] == p, False),
}


@cases(MASKS)
def test_row_writes(case):
    mask, is_a_write = case
    calls = [(CACHE, ROW, np.int32(positions)) for positions in POSITIONS]
    program = prepared(lambda cache, row, p: jnp.where(mask(p)[..., None], row, cache), *calls)
    assert count(program)["scatter"] == is_a_write


@pytest.mark.parametrize("shape", [(), (4, 1, 1)])
def test_a_row_write_at_a_position_beyond_32_bits(shape):
    calls = [(CACHE, ROW, np.full(shape, position, np.int64)) for position in (1, 2**32 + 1, 1 - 2**32)]
    with jax.enable_x64():
        program = prepared(lambda cache, row, p: jnp.where(jnp.arange(4)[:, None] == p, row, cache), *calls)
    assert count(program)["scatter"] == 1


# Duplicates

PAIRS = {  # Each pair of values, the op that gives them, and how many of that are left.
    "equal": (lambda i: [jnp.sin(i * 0.5), jnp.sin(i * 0.5)], "sine", 1),
    "other constants": (lambda i: [jnp.sin(i * 0.5), jnp.sin(i * 0.25)], "sine", 2),
    "signed zeros": (lambda i: [1 / (i * 0.0), 1 / (i * -0.0)], "divide", 2),
    "directions": (lambda i: [i < 1, i <= 1], "compare", 2),
    "order": (lambda i: [i - i.T, i.T - i], "subtract", 2),
    "axes": (lambda i: [i + lax.broadcasted_iota(i.dtype, i.shape, axis) for axis in (0, 1)], "iota", 2),
    "slices": (lambda i: [i[:1], i[1:]], "slice", 2),
    "signedness": (lambda i: [i.astype(np.int8), i.astype(np.uint8)], "convert", 2),
    "reducers": (lambda i: [i.max(0), i.min(0)], "reduce", 2),
    "branches": (lambda i: lax.cond(i[0, 0] > 0, lambda: i * i + 1, lambda: i * i), "multiply", 2),
    "trips": (lambda i: [i * i, lax.fori_loop(0, 2, lambda _, j: j * j, i)], "multiply", 2),
}


@cases(PAIRS)
def test_merging(case):
    function, name, left = case
    assert count(prepared(function, (np.int32([[1, -2], [200, 0]]),)))[name] == left


def test_two_random_draws_are_not_merged():
    module, _ = tracing.lower(lambda n: [lax.rng_uniform(n, n + 9, (4,)) for _ in range(2)], (np.int32(0),), {})
    assert count(prepare(module))["rng"] == count(read_program(module))["rng"] == 2


# Int8 dots

SIGNS = [np.sign(normal(*shape)).astype(np.int8) for shape in ((8, 30), (30, 8))]  # Many sums tie, and many are 0.
W = normal(8, 8)
ODD_SCALES = np.float32([0, -0.0, np.inf, -np.inf, np.nan, 2.0**-100, 2.0**120, 0.3])


def int_dot(a, b, **options):
    return lax.dot(a, b, preferred_element_type=jnp.int32, **options)


def float_dots(program):
    return sum(op.is_dot and op.inputs[0].dtype in FLOATS for op in program.main.all_ops())


def elements(results):
    return list(results[0].ravel())


SCALINGS = {
    "columns": lambda y, s: y * s,
    "divided": lambda y, s: y / s,
    "rows": lambda y, s: y / s[:, None],
    "constants": lambda y, s: y / ODD_SCALES,
    "zero": lambda y, s: y / s[0],
    "both": lambda y, s: y.T / (s[:, None] * jnp.where(s < 1, 0.5, s)[::-1].clip(1)),
    "guarded": lambda y, s: y / jnp.maximum(s, np.finfo(np.float32).tiny),
}


@cases(SCALINGS)
def test_any_scale_of_an_int8_dot_gives_what_it_gave(case):
    def function(a, b, s):
        return case(int_dot(a, b), s)

    assert float_dots(prepared(function, (*SIGNS, ODD_SCALES), tolerance=1e-6, parts=elements)) == 1


def by_a_step(x, largest):
    return jnp.round(x / (step := largest / 127)), lambda y: y * step


def by_a_gain(x, largest):
    return jnp.round(x * (gain := 127 / largest)).clip(-127, 127), lambda y: y / gain


def by_a_guarded_gain(x, largest):
    return jnp.round(x * (gain := jnp.where(largest > 0, 127 / largest, 1))), lambda y: y / gain


def scaled_twice(x, largest):
    return jnp.round(x / largest), lambda y: y / largest


def along_the_other_axis(x, largest):
    return jnp.round(x / largest.T), lambda y: y * largest


@pytest.mark.parametrize("quantise", [by_a_step, by_a_gain, by_a_guarded_gain, scaled_twice, along_the_other_axis])
def test_rows_of_zeros_infinities_and_nans_through_a_quantised_layer(quantise):
    def function(x, w, s):
        integers, restore = quantise(x, abs(x).max(1, keepdims=True))
        return restore(int_dot(integers.astype(jnp.int8), w)) * s

    x = normal(8, 8) * np.float32([1, 0, 1e-20, 1e20, 1, 1, 1, 1])[:, None]
    x[4:6, 0] = np.inf, np.nan
    assert float_dots(prepared(function, (x, SIGNS[1][:8], normal(8)), tolerance=1e-5, parts=lambda ys: [*ys[0]])) == 1


def test_any_scale_of_an_int8_convolution():
    def function(x, kernel, s):
        return lax.conv(x, kernel, (1,), "SAME", preferred_element_type=jnp.int32) / s[:, None]

    arguments = SIGNS[0].reshape(2, 4, 30), SIGNS[1].reshape(-1, 4, 2)[:8], ODD_SCALES
    assert float_dots(prepared(function, arguments, tolerance=1e-6, parts=elements)) == 1


def requantised(y):
    return int_dot(jnp.round(y * 100).astype(jnp.int8), SIGNS[1][:8]) * 0.01


ENDINGS = {  # What follows a scaled int8 dot, and how many float dots there are afterwards.
    "threshold": (lambda y: y > 0.2, 0),
    "equality": (lambda y: y == y.T, 0),
    "argmax": (lambda y: jax.nn.softmax(y).argmax(1), 0),
    "top_k": (lambda y: lax.top_k(y, 3), 0),
    "argsort": (jnp.argsort, 0),
    "round": (lambda y: jnp.round(y * 7.5), 0),
    "sign": (lambda y: jnp.sign(y - 0.2), 0),
    "remainder": (lambda y: y % 0.2, 0),
    "integers": (lambda y: (y * 15).astype(int), 0),
    "kept above a threshold": (lambda y: jnp.where(y > 0.2, y, 0), 0),
    "a choice for a later dot": (lambda y: jnp.asarray(W)[y.argmax(1)] @ W, 1),
    "matches for a later dot": (lambda y: jnp.where(y > 0.2, 1.0, 0) @ W, 1),
    "in a branch": (lambda y: lax.cond(SIGNS[0][0, 0] > 0, lambda: y > 0.2, lambda: y < 0.2), 0),
    "in a loop": (lambda y: lax.fori_loop(0, 2, lambda _, z: jnp.floor(z * 5), y), 0),
    "smooth": (lambda y: jax.nn.log_softmax(jax.nn.softplus(y)), 1),
    "an activation": (lambda y: jax.nn.leaky_relu(y) @ W, 2),
    "another layer": (requantised, 2),
    "a classifier": (lambda y: requantised(y).argmax(1), 2),
}


@cases(ENDINGS)
def test_an_int8_dot_before_a_decision_stays_exact(case):
    ending, dots = case
    assert float_dots(prepared(lambda a, b: ending(int_dot(a, b) / 30), SIGNS, tolerance=1e-6)) == dots


KEPT = {
    "mapped, then ranked": lambda a, b: lax.map(lambda row: int_dot(row, b) / 30, a).argmax(1),
    "highest": lambda a, b: int_dot(a, b, precision="highest") / 30,
    "on the host": on_the_host(jax.jit(lambda a, b: int_dot(a, b) / 30)),
    "wrapping": lambda a, b: lax.dot(a * 100, b) / 30,
    "overflowing f16": lambda a, b: int_dot(a * 127, b * 127).astype(np.float16) / 30,
}


@cases(KEPT)
def test_other_int8_dots_are_kept(case):
    assert not float_dots(prepared(case, SIGNS))


# Recurrences

CELL = normal(8, 4, scale=0.3)


def recurrence(cell=lambda w, h, x: x @ w[:4] + h @ w[4:], pick=lambda xs, i, h: xs[i]):
    def function(w, xs, order):
        return lax.scan(lambda h, i: (h := jnp.tanh(cell(w, h, pick(xs, i, h))), h), jnp.ones_like(xs[0]), order)

    return function


def is_projected(program):
    return count(program)["while"] == 1 and any(op.is_dot for op in program.main.ops)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.uint32, np.int64, np.uint64])
def test_a_recurrence_with_any_index(dtype):
    limits = np.iinfo(dtype)
    order = np.array([2, 0, limits.max, limits.min, limits.max // 2 + 2, 9], dtype)
    pick = partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
    with jax.enable_x64(limits.bits == 64):
        function = recurrence(pick=lambda xs, i, h: pick(xs, i))
        assert is_projected(prepared(function, (CELL, normal(6, 300, 4), order), tolerance=1e-5))


RECURRENCES = {  # Each function, and whether its inputs are projected before the loop.
    "negative indices": (recurrence(), True),
    "joined": (recurrence(lambda w, h, x: jnp.concatenate([h, x], 1) @ w), True),
    "weights first": (
        recurrence(lambda w, h, x: lax.dot_general(w[:4], x, (([0], [1]), ([], []))).T + h @ w[4:]),
        True,
    ),
    "through integers": (recurrence(pick=lambda xs, i, h: xs[i].astype(np.int8).astype(np.float32)), True),
    "picked by the state": (recurrence(pick=lambda xs, i, h: xs[h.argmax() % 4]), True),
    "a changing sequence": (recurrence(pick=lambda xs, i, h: (xs + h)[i]), False),
    "changing weights": (recurrence(lambda w, h, x: x @ (w[:4] + h) + x @ h), False),
    "weights from a branch": (
        recurrence(lambda w, h, x: x @ lax.cond(h[0, 0] > 0, lambda: h, lambda: -h) + x @ h),
        False,
    ),
    "along another axis": (recurrence(pick=lambda xs, i, h: xs[:, i]), False),
    "joined along the batch": (recurrence(lambda w, h, x: (jnp.concatenate([h, x]) @ w[4:])[2:6]), False),
    "batch axes": (recurrence(lambda w, h, x: jnp.einsum("bi,bi->b", x, w[:4]) + h @ w[4:]), False),
}


@cases(RECURRENCES)
def test_recurrences(case):
    function, is_hoisted = case
    xs = normal(4, 4, 4, scale=2)
    with_nan = np.where(np.arange(4)[:, None, None] == 1, np.nan, xs)  # The order below never picks this step.
    order = np.int32([-1, 7, -9, 2])
    assert is_projected(prepared(function, (CELL, xs, order), (CELL, with_nan, order), tolerance=1e-5)) == is_hoisted


# Resizes


def up(x, method="linear"):
    return jax.image.resize(x, (2, 12, 12, 8), method, antialias=False)


def shifted(x):
    return jax.image.scale_and_translate(x, (2, 12, 12, 8), (1, 2), jnp.ones(2) * 2, jnp.ones(2) * 3, "cubic")


RESIZES = {  # Each function of weights, a bias and images, and whether its resizes may run in f16.
    "before a layer": (lambda w, b, x: up(x) @ w, True),
    "between layers": (lambda w, b, x: up(jnp.tanh(x @ w + b)) @ w, True),
    "logits": (lambda w, b, x: jax.nn.softmax(up(x @ w)), True),
    "logits with a bias": (lambda w, b, x: up(x @ w + b, "cubic"), True),
    "with an offset": (lambda w, b, x: up(b[0] + x @ w), True),
    "a bias, and a margin of zeros": (lambda w, b, x: shifted(x @ w + b), True),
    "features": (lambda w, b, x: up(jax.nn.relu(x @ w * b + b)), True),
    "a residual stream": (lambda w, b, x: (y := up(x @ w + b)) + y @ w, True),
    "a gradient": (jax.grad(lambda w, b, x: jnp.tanh(up(x @ w + b)).sum(), (0, 1)), True),
    "data": (lambda w, b, x: (up(x), x @ w), False),
    "data plus a layer": (lambda w, b, x: up(x) + jnp.tile(x @ w, (1, 2, 2, 1)), False),
    "data plus a layer on it": (lambda w, b, x: (y := up(x)) + y @ w, False),
    "a layer plus data": (lambda w, b, x: up(x @ w + x), False),
    "the same before a ReLU": (lambda w, b, x: up(jax.nn.relu(x @ w + x)), False),
    "data plus a mean": (lambda w, b, x: up(x + (x @ w).mean((0, 1, 2))), False),
    "a bias and an offset": (lambda w, b, x: up(x @ w + b + 2500), False),
    "an offset before a ReLU": (lambda w, b, x: up(jax.nn.relu(x @ w + 2500)), False),
    "squashed": (lambda w, b, x: up(jax.nn.sigmoid(x @ w)), False),
    "a threshold before a layer": (lambda w, b, x: (up(x) > 0.5) @ w, False),
    "an exact layer": (lambda w, b, x: up(jnp.dot(x, w, precision="highest")), False),
    "from a loop": (lambda w, b, x: lax.map(lambda y: (z := up(y)) + z @ w, jnp.stack([x, x])), False),
}


@cases(RESIZES)
def test_resizes(case):
    function, may_round = case
    program = prepared(function, (W, normal(8), normal(2, 6, 6, 8)), tolerance=1e-5)
    assert {op.waives_precision for op in program.main.all_ops() if op.is_dot and asks_for_highest(op)} == {may_round}


# Picking rows first


def logits_computed(program):
    """How many elements the largest op after the last dot has, but for broadcasts and the pick itself."""
    last = downstream(program.main.ops, [op for op in program.main.ops if op.is_dot][-1:])
    return max(op.size for op in last if not op.is_dot and op.name != "broadcast_in_dim")


PICKS = {  # Each, and whether the pick moves.
    "bias": (lambda y, at: (y + 1)[:, -1], True),
    "capped, at an index": (lambda y, at: (3 * jnp.tanh(y / 3))[:, at], True),
    "log-softmax": (lambda y, at: jax.nn.log_softmax(y)[:, at], True),
    "gathered": (lambda y, at: jnp.where(y > 0, y, y / 2).at[:, jnp.array([at, 2])].get(mode="clip"), True),
    "strided": (lambda y, at: jax.nn.softmax(y)[:, 1::3], True),
    "rows that a softmax mixes": (lambda y, at: jax.nn.softmax(y, 1)[:, -1], False),
    "classes of a softmax": (lambda y, at: jax.nn.softmax(y)[..., :2], False),
    "rows that are reversed": (lambda y, at: jnp.tanh(y)[:, ::-1][:, at], False),
    "rows that are read again": (lambda y, at: ((z := jnp.tanh(y))[:, -1], z), False),
    "sums that are read along another axis too": (
        lambda y, at: ((e := jnp.exp(y @ y.mT)) / (sums := e.sum(2))[..., None] / sums[:, None])[:, :2],
        False,
    ),
    "a mean over the batch": (lambda y, at: (y - y.mean(0))[1], False),
}


@cases(PICKS)
def test_rows_are_picked_before_what_treats_them_apart(case):
    pick, moves = case
    calls = [(normal(8, 5), normal(2, 6, 8), np.int32(at)) for at in (3, -1, 99)]
    program = prepared(lambda w, x, at: pick(x @ w, at), *calls, tolerance=1e-6)
    assert (logits_computed(program) < 2 * 6 * 5) == moves


# Adding changes apart


def stream(step, count):
    def function(w, x):
        states = [x]
        for index in range(count):
            states.append(step(states[-1], jnp.tanh(states[-1] @ w[index % 3])))
        return states[-1], states[count // 2]

    return function


STREAMS = {  # Each, and whether its changes are summed apart.
    "plain": (stream(lambda x, change: x + change, 12), True),
    "change first, with a bias": (stream(lambda x, change: change + x + X[0], 12), True),
    "short": (stream(lambda x, change: x + change, 4), False),
    "doubled": (stream(lambda x, change: (y := x + change) + y, 12), True),
    "subtracted": (stream(lambda x, change: change - x, 12), False),
    "small steps": (stream(lambda x, change: x + 1e-5 * change, 12), False),
}


@cases(STREAMS)
def test_the_changes_of_a_long_stream_are_summed_apart(case):
    function, fires = case
    program = prepared(function, (STACK, X), (STACK, 1e3 * X), tolerance=1e-5)
    assert any(op.waives_precision for op in program.main.ops) == fires


@pytest.mark.parametrize(("uses", "is_regrouped"), [(1, False), (3, True)])
def test_the_gradients_from_dots_are_summed_before_any_other(uses, is_regrouped):
    def loss(x, w, c):
        return sum(jnp.tanh(x @ w[i]).sum() for i in range(uses)) + (x * c).sum()

    program = prepared(jax.grad(loss), (X, STACK, X[::-1]), tolerance=1e-6)
    after_a_dot = downstream(program.main.ops, [op for op in program.main.ops if op.is_dot])
    (total,) = program.main.results
    assert [x.name == "add" for x in total.inputs if x in after_a_dot] == [is_regrouped]
