"""A seeded sample of what `make conformance` runs."""

import random

import pytest

from conformance import meaning
from conformance.agreement import all_harnesses, assert_agrees
from conformance.compiled_programs import small_programs
from conformance.placement import IN_A_REGION, Placement


@pytest.mark.parametrize(
    "groups", [("dot_general",), ("conv_general_dilated",), ()], ids=["dots", "convolutions", "any"]
)
def test_harnesses_agree(groups, monkeypatch, subtests):
    monkeypatch.setenv("JAX_NPU_VERIFY", "off")
    placement = Placement(monkeypatch)
    harnesses = [harness for harness in all_harnesses() if harness.group_name in groups or not groups]
    for harness in random.Random(0).sample(harnesses, 12 if groups else 25):
        with subtests.test(harness.fullname):
            assert_agrees(harness)
    places = placement.take()
    del places["it has an empty array"]  # There is nothing to run, and a sample is too small to absorb them.
    assert not groups or places[IN_A_REGION] >= max(1, 0.9 * places.total()), places


@pytest.mark.emulator
def test_intels_compiler_keeps_the_meaning(intel_compiler, monkeypatch):
    monkeypatch.setenv("JAX_NPU_COMPILER", intel_compiler)
    with meaning.in_a_scratch_folder():
        for name in ("unclamp_divisor-of-rows", "queries_first", "shift_after_relu"):
            assert not list(meaning.pair_faults(name, "4000"))
            assert list(meaning.pair_faults(name, "4000", keep=lambda outputs, target: outputs))
        assert not list(meaning.program_faults(dict(small_programs())["case-power-negative"], "5010"))
