"""A bundle's reader gives back what was written, or nothing."""

import json
import random

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jax_npu
from jax_npu.runtime import bundle
from jax_npu.runtime.execution import binding
from jax_npu.runtime.storage import cache
from support import normal

ODD_VALUES = [None, -1, 2**70, 0.5, "", "AA=", [], {}, [[[]]], True, {"0": []}]


def step(p, rows, image, at):
    x = lax.conv(image, p["kernel"], (1, 1), "SAME").reshape(1, -1)[:, :64] @ p["w"]
    rows = lax.dynamic_update_slice(rows, x, (at, 0))
    return jnp.sort(jax.nn.softmax(x @ rows.T) @ rows), rows


@pytest.fixture
def stored(cache_folder, monkeypatch):
    """The key and the content of a bundle that has a host program, state, and compressed resident weights."""
    monkeypatch.setattr(binding, "LARGE_MODEL_BYTES", 0)
    written, encode = [], bundle.encode
    monkeypatch.setattr(bundle, "encode", lambda made: written.append(made) or encode(made))
    params = jax_npu.freeze({"kernel": normal(4, 4, 3, 3, scale=0.2), "w": normal(64, 64, scale=0.1)}, "int8")
    jax.jit(step, donate_argnums=1)(params, normal(8, 64), normal(1, 4, 4, 4), 2)
    (made,) = written
    return made, cache.read(made.key, cache.PLAN)


def test_it_reads_back_as_it_was_written(stored):
    made, content = stored
    (region,) = made.regions
    assert made.host_module and made.ranges and region.quantised and any(x.writes for x in region.interface.inputs)
    assert bundle.decode(content, made.key) == made


def test_another_version_or_key_is_not_read(stored):
    made, content = stored
    assert bundle.decode(json.dumps(json.loads(content) | {"version": 2}).encode(), made.key) is None
    assert bundle.decode(content, "another") is None


def test_no_damage_makes_the_reader_raise(stored):
    made, content = stored
    generator = random.Random(0)

    def with_an_odd_value(tree):
        if not (isinstance(tree, dict | list) and tree) or generator.random() < 0.1:
            return generator.choice(ODD_VALUES)
        place = generator.choice(list(tree) if isinstance(tree, dict) else range(len(tree)))
        changed = tree.copy()
        changed[place] = with_an_odd_value(tree[place])
        return changed

    def with_odd_bytes():
        start = generator.randrange(len(content))
        return content[:start] + generator.randbytes(generator.randrange(4)) + content[start + generator.randrange(9) :]

    damaged = [json.dumps(with_an_odd_value(json.loads(content))).encode() for _ in range(400)]
    damaged += [with_odd_bytes() for _ in range(400)] + [b"[" * 100_000, b""]
    read = [bundle.decode(each, made.key) for each in damaged]
    assert all(each is None or isinstance(each, bundle.Bundle) for each in read)
    assert read.count(None) > len(read) / 2
