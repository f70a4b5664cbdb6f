"""Collected only by run.py."""

import pytest

from conformance.agreement import all_harnesses, assert_agrees


@pytest.mark.parametrize("harness", all_harnesses(), ids=str)
def test_agrees(harness):
    assert_agrees(harness)
