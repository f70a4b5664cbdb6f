"""What a developer sees of the rewrites, with JAX_NPU_DEBUG."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from jax_npu.compiler.hlo.printer import printed
from jax_npu.compiler.rewrites.pipeline import REWRITES, prepare
from jax_npu.jax_bridge import tracing
from support import normal, on_npu

ARGUMENTS = normal(3, 8, 8), normal(4, 8)


def layers(w, x):
    return lax.scan(lambda h, a: (jnp.tanh(h @ a), None), x, w)[0]


def prepared(function):
    return prepare(tracing.lower(function, ARGUMENTS, {})[0])


def test_the_program_is_dumped_as_read_and_after_each_rewrite_that_changes_it(monkeypatch, tmp_path):
    monkeypatch.setenv("JAX_NPU_DUMP_DIR", str(tmp_path / "new"))
    program = prepared(layers)
    (path,) = (tmp_path / "new").iterdir()
    assert re.fullmatch(r"jit_layers_[0-9a-f]{8}\.program\.txt", path.name)
    sections = dict(part.strip().split("\n", 1) for part in path.read_text().split("# ")[1:])
    assert list(sections) == ["as read", "after unroll-layers", "after merge-equal-values"]
    assert [text.count("dot_general") for text in sections.values()] == [1, 3, 3]
    assert sections["after merge-equal-values"].splitlines() == printed(program)


def test_a_user_gets_no_dump_of_the_program(monkeypatch, tmp_path):
    monkeypatch.setenv("JAX_NPU_DUMP_DIR", str(tmp_path))
    monkeypatch.delenv("JAX_NPU_DEBUG")
    prepared(layers)
    assert not list(tmp_path.iterdir())


def test_a_folder_that_cannot_be_written_is_named(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("JAX_NPU_DUMP_DIR", str(tmp_path / "file" / "folder"))
    with pytest.raises(Exception, match="cannot write to JAX_NPU_DUMP_DIR"):
        jax.jit(lambda w, x: x @ w)(*on_npu(ARGUMENTS))


def moved_out_of_its_loop(program):
    (loop,) = (op for op in program.main.ops if op.blocks)
    program.main.ops.append(loop.blocks[1].ops[-1])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda program: program.main.ops.reverse(), "does not come before it"),
        (lambda program: program.main.ops.pop(), "returns an op"),
        (lambda program: program.blocks()[2].arguments.clear(), "does not come before it"),
        (moved_out_of_its_loop, "does not come before it"),
    ],
)
def test_a_rewrite_that_breaks_the_order_is_named(monkeypatch, damage, message):
    monkeypatch.setitem(REWRITES, "add-changes-apart", damage)
    with pytest.raises(RuntimeError, match=f"in the rewrite add-changes-apart.*{message}"):
        prepared(lambda w, x: -lax.fori_loop(0, 2, lambda _, h: jnp.tanh(h), x))
