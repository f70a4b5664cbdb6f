"""A crash inside the compiler."""

import jax
import jax.numpy as jnp
import pytest

from jax_npu.compiler.emit import openvino_model
from jax_npu.compiler.lowering import RULES
from jax_npu.compiler.passes.normalise import layout
from jax_npu.compiler.rewrites.pipeline import REWRITES
from support import assert_close, check, counting, normal, on_npu

X, W = normal(4, 8), normal(8, 8)
BREAKAGES = {
    "the rule for dot_general": lambda patch, crash: patch.setitem(RULES, "dot_general", crash),
    "the pass sink-transposes": lambda patch, crash: patch.setattr(layout, "sink_transposes", crash),
    "writing the model": lambda patch, crash: patch.setattr(openvino_model, "renumber", crash),
}


@pytest.fixture(params=BREAKAGES)
def broken_stage(request, monkeypatch):
    BREAKAGES[request.param](monkeypatch, lambda *_: [][0])
    return request.param


def test_a_user_gets_a_warning_and_the_right_result(broken_stage, monkeypatch, caplog):
    monkeypatch.delenv("JAX_NPU_DEBUG")
    with counting() as grown:
        actual = jax.jit(jnp.dot)(*on_npu((X, W)))
    assert not grown["region_calls"]
    assert f"a fault in jax-npu, in {broken_stage}" in caplog.text
    assert "IndexError" in caplog.text and "report it" in caplog.text
    assert_close(actual, X @ W)


def test_a_test_fails(broken_stage):
    with pytest.raises(Exception, match=f"in {broken_stage}.*list index out of range"):
        jax.jit(jnp.dot)(*on_npu((X, W)))


def test_a_half_prepared_program_is_read_again(monkeypatch, caplog):
    monkeypatch.delenv("JAX_NPU_DEBUG")
    monkeypatch.setitem(REWRITES, "pick-rows-first", lambda program: program.main.ops.clear() or [][0])
    check(jnp.dot, X, W)
    assert "a fault in jax-npu, in the rewrite pick-rows-first" in caplog.text
