"""Random sequences of calls, donations, branches, edits, deletions, swaps and restarts agree with the CPU backend."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test
from jax import lax

import jax_npu
from jax_npu import cli
from support import assert_close, counting, normal, on_cpu, on_npu

POSITIONS, WIDTH = 8, 16


def step(params, cache, x, at):
    q = jnp.tanh(x @ params["w"] + params["b"])
    cache = lax.dynamic_update_slice(cache, q, (at, 0))
    return jax.nn.softmax(q @ cache.T) @ cache, cache, params


def generate(params, cache, x, at):
    return *lax.fori_loop(at, at + 3, lambda i, carry: step(params, carry[1], carry[0], i)[:2], (x, cache)), params


def peek(params, cache, x, at):
    return (x @ params["w"] + at) @ cache.T, cache, params


def edit(array):
    return array.at[1].multiply(-1.0)


ARRAYS, SEEDS = st.integers(0, 7), st.integers(0, 3)
CALLS = st.tuples(
    st.sampled_from([step, generate, peek]), ARRAYS, ARRAYS, SEEDS, st.integers(0, POSITIONS), st.integers(1, 2)
)


def test_any_sequence_agrees_with_the_cpu(cache_folder, monkeypatch):
    jitted = {
        (f, donated): jax.jit(f, donate_argnums=donated)
        for f in (step, generate, peek)
        for donated in ((), (1,), (0, 1))
    }
    edits = [jax.jit(edit), jax.jit(edit, donate_argnums=0)]

    class Machine(RuleBasedStateMachine):
        """Each array on the NPU is kept beside the value that it must have."""

        def __init__(self):
            super().__init__()
            self.models, self.caches = [], []
            self.new_weights(0), self.new_cache(0)

        def call(self, request, donated=()):
            function, model, cache, seed, at, rows = request
            (params, plain_params), (placed, plain) = pick(self.models, model), pick(self.caches, cache)
            x = normal(rows, WIDTH, seed=seed)
            actual = jitted[function, donated](params, placed, x, at)
            assert_close(actual, on_cpu(function, plain_params, plain, x, at))
            return (actual[2], plain_params), (actual[1], np.array(actual[1]))

        @rule(seed=SEEDS)
        def new_weights(self, seed):
            plain = {"w": normal(WIDTH, WIDTH, seed=seed, scale=0.3), "b": normal(WIDTH, seed=seed)}
            self.models.append((on_npu(plain), plain))

        @rule(request=CALLS, seeds=st.lists(SEEDS, min_size=3, max_size=3))
        def call_with_changing_weights(self, request, seeds):
            for seed in seeds:
                self.new_weights(seed)
                self.call((request[0], 0, *request[2:]))

        @rule(seed=SEEDS)
        def new_cache(self, seed):
            self.caches.append((on_npu(plain := normal(POSITIONS, WIDTH, seed=seed)), plain))

        @rule(request=CALLS, donated=st.sampled_from([(), (1,), (0, 1)]))
        def call_once(self, request, donated):
            model, cache = self.call(request, donated)
            for number, kept, new in ((0, self.models, model), (1, self.caches, cache)):
                if number in donated:
                    kept.pop(-1 - request[1 + number] % len(kept))
                kept.append(new)

        @rule(requests=st.lists(CALLS, min_size=2, max_size=4))
        def call_from_threads(self, requests):
            with ThreadPoolExecutor(4) as threads:
                self.caches += [cache for _, cache in list(threads.map(self.call, requests * 2))]

        @rule(index=ARRAYS, donates=st.booleans())
        def edit_a_cache(self, index, donates):
            placed, plain = self.caches.pop(index % len(self.caches)) if donates else pick(self.caches, index)
            self.caches.append((edits[donates](placed), np.asarray(on_cpu(edit, plain))))

        @rule(index=ARRAYS)
        def edit_a_weight(self, index):
            params, plain = self.models.pop(index % len(self.models))
            self.models.append((params | {"w": edits[True](params["w"])}, plain | {"w": on_cpu(edit, plain["w"])}))

        @precondition(lambda self: min(len(self.models), len(self.caches)) > 1)
        @rule(index=ARRAYS)
        def delete(self, index):
            for kept in (self.models, self.caches):
                jax.tree.map(lambda x: x.delete(), kept.pop(index % len(kept))[0])

        @rule(request=CALLS, is_cold=st.booleans(), calls_meanwhile=st.integers(0, 3))
        def restart(self, request, is_cold, calls_meanwhile):
            """The function loses its variants. It gets new ones from the cache, or else in the background."""
            if is_cold:
                cli.main(["cache", "clear"])
            monkeypatch.setenv("JAX_NPU_BACKGROUND", "1")
            jitted[request[0], (1,)] = jax.jit(partial(request[0]), donate_argnums=1)
            for number in range(calls_meanwhile + 2):
                self.call_once((*request[:2], 0, *request[3:]), (1,))
                if number == calls_meanwhile:
                    jax_npu.wait_for_compiles()

        def teardown(self):
            monkeypatch.setenv("JAX_NPU_BACKGROUND", "0")
            jax_npu.wait_for_compiles()
            for placed, plain in self.models + self.caches:
                assert_close(placed, plain, 0)

    examples = int(os.environ.get("JAX_NPU_TEST_SEQUENCES", "15"))
    chosen = settings(
        max_examples=examples,
        stateful_step_count=25,
        deadline=None,
        derandomize=True,
        suppress_health_check=list(HealthCheck),
    )
    with counting() as grown, jax_npu.profile() as profile:
        run_state_machine_as_test(Machine, settings=chosen)
    assert grown["region_calls"] > 100 and grown["cache_hits"] and not grown["host_fallbacks"]
    assert any(row["calls_while_compiling"] for row in profile.to_dict()["functions"])


def pick(kept, index):
    """Counts from the end, so that calls tend to follow one another."""
    return kept[-1 - index % len(kept)]
