import pytest

from jax_npu.runtime.arrays import copying


@pytest.fixture
def arranged_in_python(monkeypatch):
    """Grows by one for each device copy that Python lays out."""
    copies, arranged = [], copying.arranged
    monkeypatch.setattr(copying, "arranged", lambda copy, array: copies.append(copy) or arranged(copy, array))
    return copies
