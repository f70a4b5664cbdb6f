"""Softmaxes that guard against rows which are masked throughout."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.numpy import where

from rewriting import cases
from support import check, normal

LOWEST, TINY, INF = np.finfo(np.float32).min, np.finfo(np.float32).tiny, np.inf
MASK = np.tri(8, k=-2, dtype=bool)  # Its first two rows are empty.


def peak(x):
    return x.max(-1, keepdims=True)


def total(x):
    return x.sum(-1, keepdims=True)


def floored(x):
    return jnp.exp(x - jnp.maximum(peak(x), LOWEST))


def attention(softmax):
    return lambda q, k, v, mask: jnp.einsum("hqk,khd->qhd", softmax(jnp.einsum("qhd,khd->hqk", q, k), mask), v)


def divided_late(q, k, v, mask):
    powers = floored(where(mask, jnp.einsum("qhd,khd->hqk", q, k), -INF))
    return jnp.einsum("hqk,khd->qhd", powers, v) / (powers.sum(-1).T[..., None] + TINY)


def by_tests(s, m):
    x = where(~m, -INF, s)
    powers = jnp.exp(x - where(jnp.isinf(peak(x)), 0, peak(x)))
    return where(total(powers) > 0, powers / total(powers), 0)


GUARDED = {
    "a floor and a tiny sum": attention(lambda s, m: (e := floored(where(m, s, -INF))) / (total(e) + TINY)),
    "the same, where empty rows are uniform": attention(
        lambda s, m: (e := floored(where(MASK, s, LOWEST))) / (total(e) + TINY)
    ),
    "where=": attention(lambda s, m: jax.nn.softmax(s, where=MASK)),
    "NaN to zero": attention(lambda s, m: jnp.nan_to_num(jax.nn.softmax(s + where(m, 0, -INF)))),
    "times the mask": attention(lambda s, m: (e := floored(where(m, s, -1e9)) * m) * (1 / jnp.maximum(total(e), 1e-9))),
    "tests of the peak and the sum": attention(by_tests),
    "a test of all scores": attention(
        lambda s, m: where(((x := where(m, s, -INF)) == -INF).all(-1, keepdims=True), 0, jax.nn.softmax(x))
    ),
    "empty rows cleared first": attention(
        lambda s, m: jax.nn.softmax(where(m.any(-1, keepdims=True), jnp.maximum(where(m, s, -INF), LOWEST), 0))
    ),
    "divided late": divided_late,
    "a mild fill alone": attention(lambda s, m: jax.nn.softmax(where(~m, -1e4, s))),
}
NEAR_MISSES = {
    "a sum plus one": attention(lambda s, m: (e := jnp.exp((x := where(m, s, -1e9)) - peak(x))) / (total(e) + 1)),
    "zeros by another mask": attention(lambda s, m: where(m.T, jax.nn.softmax(where(m, s, -1e9)), 0)),
    "a second mask": attention(lambda s, m: where(m, jax.nn.softmax(where(m, s + where(m.T, 0, -1e9), -1e9)), 0)),
}


def nodes(function):
    def layer(x, mask):
        return function(*jnp.tanh(x @ normal(4, 4)), mask).reshape(8, 32) @ normal(32, 4)

    return check(layer, normal(3, 8, 8, 4), MASK)


@cases(GUARDED)
def test_a_guarded_softmax_reaches_the_attention_op_and_empty_rows_keep_their_values(case):
    assert nodes(case)["attention"] == 1


@cases(NEAR_MISSES)
def test_an_op_that_changes_the_weights_is_no_guard(case):
    assert not nodes(case)["attention"]


JOINED = {
    "a sink": lambda s, m: jnp.concatenate([where(m, s, -1e9), jnp.broadcast_to(normal(8, 1, 1), (8, 8, 1))], -1),
    "two blocks": lambda s, m: jnp.concatenate([where(m, s, LOWEST), s + where(m, 0, LOWEST)], -1),
}


@cases(JOINED)
def test_masked_scores_that_are_joined_to_others_stay_on_the_device(case):
    assert nodes(attention(lambda s, m: jax.nn.softmax(case(s, m))[..., :8]))["softmax"] == 1
