"""Programs of the ops that the plugin leaves to the host, for the tests of exported models.

Each returns its results by name. Its `examples` are tame, since they must pass the check in f16. Its `others` are not.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

NAN, INF = np.nan, np.inf
LEAST, LARGEST = -(2**31), 2**31 - 1


class Program(NamedTuple):
    fn: Callable
    examples: tuple
    others: tuple


def floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def ints(*values):
    return np.array(values, np.int32)


EDGES = ints(LEAST, LEAST + 1, -(2**24) - 1, -65537, -129, -7, -1, 0, 1, 3, 7, 32, 127, 2**24 + 1, 2**30 + 5, LARGEST)
PAIRS = tuple(x.ravel() for x in np.meshgrid(EDGES, EDGES))


def arithmetic(a, b):
    results = {}
    for dtype in (jnp.int32, jnp.uint32, jnp.int8):
        x, y = a.astype(dtype), b.astype(dtype)
        results[dtype.__name__] = {
            "sums": (x + y) * x - y,
            "div": lax.div(x, y),
            "rem": lax.rem(x, y),
            "shifts": (x << y, lax.shift_right_logical(x, y), lax.shift_right_arithmetic(x, y)),
            "max": jnp.maximum(x, y),
            "less": x < y,
        }
    results |= {
        "floor": (a // b, a % b),
        "by a constant": [(a // n, a % n, lax.div(a, n)) for n in (8, 10, 2**24 + 1, -3)],
        "unsigned": (a.astype(jnp.uint32) // 10, (a.astype(jnp.uint8) - b.astype(jnp.uint8)) >> 1),
        "after logic": jnp.where((a > 0) ^ (b > 0), a, b),
        "among booleans": jnp.where(a > 0, a > 0, b > 0),
        "after floats": jnp.where((a & 255).astype(jnp.float32) > 9, a, b),
        "clips": (jnp.maximum(a, 0), jnp.clip(a, -3, 151935), jnp.clip(a, 5, 2**24 + 1), jnp.sign(a), abs(a)),
        "bits": lax.bitcast_convert_type(-a, jnp.uint32) > 7,
    }
    return jax.tree.map(lambda x: x.astype(jnp.int32), results)  # Intel's compiler has no ports for the other types.


def reductions(a, x):
    flags = a > 0
    return {
        "integers": (a.sum(), a.max(1), a.min(0), a.prod(1), lax.reduce(a, 0, lax.bitwise_xor, [1])),
        "bytes": (a.astype(jnp.int8).sum(1, dtype=jnp.int8), a.astype(jnp.uint32).max().astype(jnp.int32)),
        "booleans": (flags.any(1), flags.all(0), flags[:, :1].all(1)),
        "floats": (x.prod(1), x.max(1, initial=0.5), lax.reduce(x, 3.0, lax.add, [0])),
        "running integers": (a.cumsum(1), lax.cumsum(a, 0, reverse=True), lax.cummax(a, 1), lax.cumprod(a, 0)),
        "running floats": (x.cumsum(1), lax.cummin(x, 1, reverse=True), x.cumprod(0)),
        "pools": (
            lax.reduce_window(x, -INF, lax.max, (1, 19), (1, 2), "SAME"),
            lax.reduce_window(x, 0.0, lax.add, (2, 3), (1, 1), "SAME", window_dilation=(1, 2)),
            lax.reduce_window(flags, False, lax.bitwise_or, (3, 3), (1, 1), "SAME"),
        ),
        "dots": (a @ a.T, flags @ flags.T, a[0] @ ints(*range(21))),
    }


def scatters(x, rows, i, j):
    counts, members = (x * 100).astype(jnp.int32), jnp.arange(3)[:, None]
    few = x[:, 0, :]
    return {
        "cache": x.at[members, i].set(rows),
        "heads first": x.transpose(0, 2, 1).at[members, :, i].set(rows),
        "rows": x.at[:, i[0]].set(rows),
        "points": x.at[j, i].set(rows),
        "vmap": jax.vmap(lambda x, i, rows: x.at[i].add(rows))(x, i, rows),
        "extremes": (x.at[j, i].max(rows), counts.at[j, i].min(-counts[:, :4])),
        "products": (x.at[j, i].multiply(rows), x.at[j, i].subtract(rows)),
        "integers": (counts.at[j, i].set(LARGEST - counts[:, :4]), counts.astype(jnp.int8).at[j].add(100)),
        "booleans": (jnp.zeros(6, bool).at[i].set(True), (x > 0).at[j, i].max(rows > 0)),
        "bincount": jnp.bincount(i.ravel(), length=6),
        "segments": [jax.ops.segment_sum(y, jnp.resize(i, y.size), 5) for y in (few.ravel(), x.ravel())],
        "window": lax.dynamic_update_slice(counts, counts[:2, :2], (i[0, 0], j[0, 1], 0)),
        "one place": (counts.at[i[0, 0], 1:3].set(7), x.at[i[0, 1], j[0, 1]].add(1.0)),
        "fixed places": (x.at[..., :2].add(1.0), x.at[:, ::2].set(0.5), few.at[ints(2, 0, 2)].add(few), x.at[:].max(0)),
    }


def gathers(x, rows, i, j):
    counts = (x * 1e3).astype(jnp.int32) * 99991
    return {
        "points": (counts[j, i], (x > 0)[j, i], x.at[j, i].get(mode="fill", fill_value=2)),
        "take": (jnp.take(x, i, 1), jnp.take(counts, i, 1), jnp.take_along_axis(x[..., 0], i, 1)),
        "window": lax.dynamic_slice(counts, (i[0, 0], j[0, 1], 1), (2, 2, 2)),
        "one hot": jax.nn.one_hot(i, 6),
        "pads": (jnp.pad(x, 1, constant_values=rows[0, 0, 0]), lax.pad(i, LARGEST - 1, [(1, -1, 1), (0, 2, 0)])),
        "joined booleans": (jnp.pad(i > 0, 1, constant_values=True), jnp.stack([i[2] > 0, i[0] > j[0]])),
        "stacked rows": jnp.stack([i[2], i[0]]),
        "empty": (jnp.concatenate([i, i[:0], j]), x[:0].sum(0), jnp.pad(i[:0], 1), x[0, :, :0] @ x[1, :0]),
        "repeat": jnp.repeat(jnp.arange(4), i[0] & 3, total_repeat_length=8),
        "five axes": (i[:, None, None, :, None] * j[None, :, :, None, None] + i[0]) % 5 > 1,
    }


def choices(x, a):
    return {
        "argmax": (x.argmax(1), x.argmin(1), a.argmax(1), (a > 0).argmax(1)),
        "top_k": (lax.top_k(x, 3), lax.top_k(a, 2)),
        "sort": (jnp.sort(x), jnp.argsort(x), jnp.argsort(a, 0, descending=True), jnp.lexsort((x, a))),
        "searchsorted": (jnp.searchsorted(jnp.sort(x[0]), x), jnp.searchsorted(ints(-1, 0, 0, 4), a, side="right")),
        "conversions": (x.astype(jnp.int32), x.astype(jnp.uint8), x.astype(bool)),
    }


def functions(x, y):
    unit = jnp.tanh(x) * 0.9
    return {
        "remainders": (x % y, x // y, jnp.fmod(x, 1.5), lax.round(x)),
        "powers": (abs(x) ** y, 2.0**x, jnp.cbrt(x)),
        "angles": (jnp.arctan2(x, y), jnp.arctan(x), jnp.tan(unit), jnp.arcsin(unit), jnp.arccos(unit)),
        "hyperbolic": (jnp.sinh(x), jnp.cosh(x), jnp.arcsinh(x), jnp.arccosh(2 + unit), jnp.arctanh(unit)),
    }


def not_numbers(x):
    results = {name: getattr(jax.nn, name)(x) for name in ("relu", "relu6", "hard_sigmoid", "sigmoid", "softplus")}
    return results | {
        "functions": (jnp.exp(x), jnp.tanh(x), jnp.sign(x), jax.nn.leaky_relu(x), jax.nn.elu(x)),
        "extremes": (jnp.maximum(x, x[::-1]), jnp.minimum(1, x), x.max(1), x.min(0)),
        "pool": lax.reduce_window(jnp.tanh(x), -INF, lax.max, (2, 2), (1, 1), "VALID"),
        "softmax": (jax.nn.softmax(x[0]), jax.nn.log_softmax(x[0])),
        "tests": (jnp.isnan(x), jnp.isfinite(x), jnp.isinf(x), x != -INF, x > 0, x >= 0),
        "replaced": (jnp.nan_to_num(x, nan=1, posinf=2, neginf=3), jnp.nanmax(x, 1), jnp.nan_to_num(x)),
    }


def control(x, n):
    def triangle(i, total):
        return lax.fori_loop(0, i, lambda j, total: total + x[j] * i, total)

    def halving(carry):
        return carry[0] // 2, carry[1] * 0.5 + 1

    def inner(x):
        return lax.cond(n > 1, lambda: (x, n), lambda: (lax.fori_loop(0, 2, lambda _, y: y * x, x), -n))

    first, _ = lax.cond(n > 0, inner, lambda x: (jnp.sqrt(-abs(x) * n), n), x)
    return {
        "cond": lax.cond(x.sum() > 0, lambda: first, lambda: -x),
        "switch": lax.switch(n, [jnp.sin, jnp.abs, jnp.square], x),
        "cond in a scan": lax.scan(lambda c, y: (lax.cond(y > 0, lambda: c + y, lambda: c), c), 0.0, x),
        "no trips": lax.while_loop(lambda c: c[0] < 0, lambda c: (c[0] + 1, c[1] + 1), (0, x))[1],
        "halving": lax.while_loop(lambda c: c[0] > 0, halving, (20, x))[1],
        "by twos": lax.while_loop(lambda c: c[0] != 6, lambda c: (c[0] + 2, c[1] * n), (0, n))[1],
        "triangle": lax.fori_loop(0, 4, triangle, 0.0),
    }


_WILD = np.array([[1, NAN, 3, INF, NAN], [2, 2, -3e9, 2, 3e9], [-INF] * 5, [-0.5, 0, 300, -INF, 0]], np.float32)
_HALVES = np.round(floats(3, 6, 5) * 4) / 4
_PLACES = (_HALVES, _HALVES[:, 2:] + 1, np.arange(12, dtype=np.int32).reshape(3, 4) % 6, np.ones((3, 4), np.int32))
_WILD_PLACES = (
    floats(3, 6, 5),
    floats(3, 4, 5, seed=1),
    ints([5, 1, 6, 1], [-1, -7, LARGEST, 0], [2, 2, LEAST, 2]),
    ints([0, 2, 1, 2], [3, 0, 1, -1], [1, 1, 0, -4]),
)
_COUNTS = np.random.default_rng(0).choice(EDGES, (4, 21))
_QUARTERS = np.arange(-8, 8, dtype=np.float32) / 4

PROGRAMS = {
    "arithmetic": Program(arithmetic, PAIRS, PAIRS[::-1]),
    "reductions": Program(reductions, (_COUNTS, floats(4, 21)), (_COUNTS[::-1], floats(4, 21, seed=1))),
    "scatters": Program(scatters, _PLACES, _WILD_PLACES),
    "gathers": Program(gathers, _PLACES, _WILD_PLACES),
    "choices": Program(choices, (_HALVES[0, :4], _COUNTS[:, :5]), (_WILD, _COUNTS[:, 5:10] % 3)),
    "functions": Program(functions, (_QUARTERS + 0.125, np.float32([1, -2] * 8)), (_QUARTERS * 2, floats(16))),
    "not_numbers": Program(not_numbers, (floats(4, 5),), (np.where(np.isinf(_WILD), _WILD, _WILD.clip(-9, 9)),)),
    "control": Program(control, (abs(floats(4)), np.int32(1)), (floats(4, seed=3), np.int32(7))),
}
