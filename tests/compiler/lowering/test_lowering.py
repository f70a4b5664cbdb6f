import jax
import pytest

import jax_npu
from jax_npu.checkup.cases import CASES, run_on
from jax_npu.compiler.lowering import RULES
from support import assert_a_cache_hit_is_exact, assert_close, check, counting, on_npu

every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


def test_every_rule_has_a_case():
    assert {case.op for case in CASES} == set(RULES)


@every_case
def test_with_bound_weights(case, cache_folder):
    weights, x = case.arguments()
    function, placed = jax.jit(case.function), (jax_npu.freeze(weights), on_npu(x))
    if jax.__version_info__ >= case.since:
        assert f".{case.op}" in function.lower(*placed).as_text()
    plan = jax_npu.explain(function, *placed).to_dict()
    assert len(plan["regions"]) == 1
    assert not [op for op in plan["host_ops"] if op["op"] == case.op and "exact on the host" not in op["reason"]]
    expected = run_on(jax.devices("cpu")[0], case)
    with counting() as grown:
        actual = assert_a_cache_hit_is_exact(case.function, *placed)
    assert grown["device_flops"] == 2 * plan["total_flops"]
    assert_close(actual, expected)


@pytest.mark.parametrize(
    "case", [c for c in CASES if c.op in ("dot_general", "convolution")], ids=lambda case: case.name
)
def test_with_free_weights_and_backwards(case):
    check(case.function, *case.arguments())
    check(jax.grad(lambda w, x: (case.function(w, x) ** 2).sum(), (0, 1)), *case.arguments())
