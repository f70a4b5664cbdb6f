"""One small program for each way in which the plugin runs a call. Each returns an array like its `x`."""

import jax.numpy as jnp

from support import into_a_dot, normal


def host(params, x):
    return jnp.tanh(x * params["w"][0] + params["b"])


def region(params, x):
    """The host has nothing to do, since this ends in a dot."""
    return into_a_dot(jnp.tanh(x @ params["w"] + params["b"]))


def mixed(params, x):
    return jnp.sort(region(params, x))


PROGRAMS = {"host": host, "region": region, "mixed": mixed}


def weights(seed=0, width=64):
    return {"w": normal(width, width, seed=seed, scale=0.1), "b": normal(width, seed=seed)}


def batch(seed=0, width=64):
    return normal(4, width, seed=seed)
