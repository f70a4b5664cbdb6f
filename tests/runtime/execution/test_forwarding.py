"""A result that is an argument is the same array."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_npu
from jax_npu.runtime.arrays.handles import handle_of
from programs import PROGRAMS, batch, weights
from support import assert_close, counting, on_cpu, on_npu


def serials(tree):
    return [handle_of(leaf).serial for leaf in jax.tree.leaves(tree)]


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
@pytest.mark.parametrize("donated", [(), (0,), (0, 1)])
def test_weights_that_are_returned_keep_their_identity(program, donated):
    function, params = jax.jit(lambda p, x: (program(p, x), p), donate_argnums=donated), on_npu(weights())
    before = serials(params)
    with counting() as grown:
        for seed in range(3):
            old, (actual, params) = params, function(params, on_npu(batch(seed)))
            assert old["w"].is_deleted() == bool(donated)
            assert_close((actual, params), (on_cpu(program, weights(), batch(seed)), weights()))
    assert serials(params) == before
    assert grown["device_compiles"] == (program is not PROGRAMS["host"])


def test_donating_one_of_two_owners_leaves_the_other_alone():
    increment = jax.jit(lambda x: x.at[0].add(1), donate_argnums=0)
    first = increment(on_npu(np.zeros(4096, np.float32)))  # XLA owns this memory, and would write to it in place.
    second, third = jax.jit(lambda x: (x, x))(first)
    assert serials(first) == serials(second) == serials(third)
    assert [increment(second)[0], first[0], third[0]] == [2, 1, 1]
    assert jax.jit(lambda a, b: a.at[0].add(1) * b, donate_argnums=0)(first, third)[0] == 2
    assert third[0] == 1


def test_donated_arguments_that_change_places():
    function = jax.jit(lambda a, b, c: (b, a + c, c + 1), donate_argnums=(0, 1, 2))
    values = on_npu(tuple(np.full(64, n, np.float32) for n in (1, 2, 3)))
    for _ in range(3):
        values = function(*values)
    assert [x[0] for x in values] == [6, 9, 6]


def test_the_compiled_function_still_shows_every_result():
    compiled = jax.jit(lambda p, x: (PROGRAMS["mixed"](p, x), p)).lower(on_npu(weights()), batch()).compile()
    assert len(jax.tree.leaves(compiled.output_shardings)) == 3
    assert_close(compiled(on_npu(weights()), batch())[1], weights())


def test_freezing_a_copy_does_not_touch_the_original():
    original = on_npu(batch(width=1024))
    assert handle_of(jax_npu.freeze(jnp.copy(original))).tag and not handle_of(original).tag


def test_a_counter_comes_back_as_a_new_array():
    arguments = on_npu((np.arange(3, dtype=np.int32), np.arange(3, dtype=np.int8), np.arange(2048, dtype=np.int32)))
    results = jax.jit(lambda *arrays: arrays)(*arguments)
    assert list(np.equal(serials(results), serials(arguments))) == [False, True, True]
    assert_close(results, arguments)


@pytest.mark.parametrize("copy", [jnp.copy, jax.jit(jnp.asarray)])
@pytest.mark.parametrize("size", [10, 2048])
def test_a_copy_has_memory_of_its_own_only_if_it_is_small(copy, size):
    original = on_npu(np.arange(size, dtype=np.float32))
    result = copy(original)
    assert (result.unsafe_buffer_pointer() != original.unsafe_buffer_pointer()) == (size == 10)
    original.delete()
    assert_close(result, np.arange(size, dtype=np.float32))
