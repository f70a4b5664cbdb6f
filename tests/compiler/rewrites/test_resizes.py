"""Which resizes may run in f16."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from jax_npu.compiler.hlo.dots import asks_for_highest
from rewriting import cases, compared
from support import normal

rewritten = partial(compared, "waive-precision-of-resizes")
W = normal(8, 8)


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
    program = rewritten(function, (W, normal(8), normal(2, 6, 6, 8)), tolerance=1e-5)
    assert {op.waives_precision for op in program.main.all_ops() if op.is_dot and asks_for_highest(op)} == {may_round}
