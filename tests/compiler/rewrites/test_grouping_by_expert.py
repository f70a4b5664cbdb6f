"""Grouping the rows of a mixture of experts by expert."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_npu.compiler.hlo.dots import flops_of, picked_from
from rewriting import cases, compared
from support import normal

rewritten = partial(compared, "group-by-expert")
EXPERTS, INPUTS, OUTPUTS = 6, 8, 5
W = normal(EXPERTS, INPUTS, OUTPUTS)


def dots_of(program):
    return [op for op in program.main.all_ops() if op.is_dot]


def group_sizes(rows):
    """Even, all in one group, too few, too many, none, and the most tiles: one row in each group but one."""
    sizes = [[rows // 6] * 6, [0, 0, rows, 0, 0, 0], [1, 0, 0, 1, 0, 0], [0, rows - 1, 0, 3, 2, 0], [0] * 6]
    return np.array([*sizes, [1] * 5 + [max(0, rows - 5)]], np.int32)


def ragged(numbers, x, y, sizes):
    return lax.ragged_dot_general(x, y, sizes, lax.RaggedDotDimensionNumbers(*numbers))


def gradients(x, w, sizes):
    return jax.grad(lambda x, w: jnp.sin(lax.ragged_dot(x, w, sizes)).sum(), (0, 1))(x, w)


def vmapped(function):
    return lambda *each: jax.vmap(function)(*(jnp.stack([x, x[::-1]]) for x in each))


RAGGED = {  # Each function of x, w and the sizes, and its rows.
    "a token": (lax.ragged_dot, 2),
    "a prompt": (lax.ragged_dot, 29),
    "transposed": (lambda x, w, sizes: ragged(((([0], [1]), ([], [])), [1], [2]), x.T, w.T, sizes), 20),
    "bf16": (lambda x, w, s: lax.ragged_dot(x.astype("bfloat16"), w.astype("bfloat16"), s, None, "float32"), 20),
    "vmap": (vmapped(lax.ragged_dot), 20),
    "gradients": (gradients, 40),
    "vmap of gradients": (vmapped(gradients), 40),
    "exported for the CPU": (
        lambda *args: jax.export.export(jax.jit(lax.ragged_dot), platforms=["cpu", "npu"])(*args).call(*args),
        20,
    ),
}


@cases(RAGGED)
def test_ragged_groups_cost_at_most_three_times_their_rows(case):
    function, rows = case
    calls = [(normal(rows, INPUTS), W, sizes) for sizes in group_sizes(rows)]
    for dot in dots_of(rewritten(function, *calls, tolerance=1e-5)):
        members = 2 if function.__qualname__.startswith("vmapped") else 1
        assert flops_of(dot) <= (1 if rows < EXPERTS else 3) * 2 * members * rows * INPUTS * OUTPUTS


def test_a_nan_stays_in_its_row_and_its_group():
    x = normal(40, INPUTS)
    x[[0, -1]] = np.nan
    rewritten(gradients, (x, W, np.array([3, 9, 0, 11, 7, 2], np.int32)), tolerance=1e-5)


STARTS = {  # Where each group starts, and whether the groups are those of a ragged dot.
    "by a difference": (lambda ends, sizes: ends - sizes, True),
    "by a shift": (lambda ends, sizes: jnp.concatenate([jnp.zeros(1, int), ends[:-1]]), True),
    "overlapping": (lambda ends, sizes: ends - 2 * sizes, False),
    "not from the first row": (lambda ends, sizes: jnp.concatenate([jnp.ones(1, int), ends[:-1]]), False),
}


@cases(STARTS)
def test_only_masks_that_share_out_the_rows_are_groups(case):
    starts_of, is_ragged = case

    def function(x, w, sizes):
        ends, rows = jnp.cumsum(sizes), lax.broadcasted_iota("int32", (EXPERTS, *x.shape), 1)
        mask = (starts_of(ends, sizes)[:, None, None] <= rows) & (rows < ends[:, None, None])
        return jnp.einsum("gmk,gkn->mn", jnp.where(mask, x, 0), w)

    program = rewritten(function, (normal(4, INPUTS), W, group_sizes(4)[2]), tolerance=1e-5)
    assert any(map(picked_from, dots_of(program))) == is_ragged


def each_choice(x, matrices):
    return jnp.einsum("td,tkdf->tkf", x, matrices)


def integers(w):
    return (w * 20).astype("int8")


def by_vmap(x, w, ids):
    one = lambda row, expert: row @ lax.dynamic_index_in_dim(w, expert, keepdims=False)  # noqa: E731
    return jax.vmap(jax.vmap(one, (None, 0)))(x, ids)


def in_groups(x, w, ids):
    weights = (integers(w)[ids].reshape(*ids.shape, 2, 4, OUTPUTS) - 3) * w[:, :2, None][ids]
    return each_choice(x, weights.reshape(*ids.shape, INPUTS, OUTPUTS) / 7)


def packed(x, w, ids):
    pairs = integers(w[:, :4]).astype("uint8")[ids]
    nibbles = jnp.stack([pairs & 15, pairs >> 4], -2).reshape(*ids.shape, INPUTS, OUTPUTS).astype("int8")
    return each_choice(x, jnp.where(nibbles > 7, nibbles - 16, nibbles) * w[:, :1][ids])


GATHERED = {
    "index": lambda x, w, ids: each_choice(x, w[ids]),
    "take": lambda x, w, ids: each_choice(x, jnp.take(w, ids, 0)),
    "take along an axis": lambda x, w, ids: each_choice(x, jnp.take_along_axis(w[None], ids[..., None, None], 1)),
    "vmap of a slice": by_vmap,
    "weights first": lambda x, w, ids: (w[ids].mT @ x[:, None, :, None])[..., 0],
    "experts in the middle": lambda x, w, ids: jnp.einsum("td,dtkf->ftk", x, w.swapaxes(0, 1)[:, ids]),
    "summed over choices": lambda x, w, ids: jnp.einsum("tkd,tkdf->tf", jnp.stack([x, x * x], 1), w[ids]),
    "choices first, and cut": lambda x, w, ids: jnp.einsum("td,ktdf->tkf", x, w[ids].swapaxes(0, 1)[..., 1:4]),
    "rows that share a choice": lambda x, w, ids: jnp.stack([x, -x, x * x], 1) @ w[ids[:, 0]],
    "two indices": lambda x, w, ids: each_choice(x, w.reshape(2, 3, INPUTS, OUTPUTS)[ids % 2, ids]),
    "scaled integers": lambda x, w, ids: each_choice(x, jnp.take(integers(w), ids, 0) * jnp.take(w[:, :1], ids, 0)),
    "integers in groups": in_groups,
    "packed integers": packed,
    "words": lambda x, w, ids: each_choice(x, lax.bitcast_convert_type(w[..., 0].astype("float16")[ids], "int8") / 9),
}


def choices(tokens):
    ids = np.random.default_rng(0).integers(-8, 9, (tokens, 2), np.int32)  # Some are out of range.
    return [(normal(tokens, INPUTS), W, each) for each in (ids, ids % EXPERTS, ids * 0 + 4)]


@cases(GATHERED)
def test_a_prompt_gathers_few_matrices(case):
    program = rewritten(case, *choices(24), tolerance=1e-5)
    own, spare = dots_of(program)
    assert picked_from(spare) and spare.shape[0] <= own.shape[0] == EXPERTS
    assert max(op.size for op in program.main.all_ops()) < 24 * 2 * INPUTS * OUTPUTS


@cases({name: GATHERED[name] for name in ("take", "summed over choices")} | {"one": lambda x, w, ids: x @ w[ids[0, 0]]})
def test_a_token_costs_its_experts(case):
    (dot,) = dots_of(rewritten(case, *choices(1), tolerance=1e-5))
    assert picked_from(dot) and flops_of(dot) <= 2 * 2 * INPUTS * OUTPUTS


NO_EXPERTS = {
    "a look-up": lambda x, w, ids: w[:, 0][ids] @ w[0].T,
    "a batch of a data set": lambda x, w, ids: w[ids] @ w[0].T,
    "a cache": lambda x, w, ids: each_choice(x, w.at[0, 0].set(x[0, :OUTPUTS])[ids]),
    "scales of other experts": lambda x, w, ids: each_choice(x, w[ids] * w[ids[::-1]]),
    "scales of each token": lambda x, w, ids: each_choice(x, w[ids] * x[:, None, :, None]),
    "picks joined to each other": lambda x, w, ids: each_choice(x, jnp.concatenate([w[ids], w[ids]], 1)),
    "a fill of zeros": lambda x, w, ids: each_choice(x, jnp.take(w, ids, 0, fill_value=0)),
    "steps in time": lambda x, w, ids: lax.fori_loop(0, 6, lambda i, y: y + x @ w[i], x[:, :OUTPUTS]),
}


@cases(NO_EXPERTS)
def test_other_picks_are_left_alone(case):
    assert not any(map(picked_from, dots_of(rewritten(case, choices(4)[0]))))
