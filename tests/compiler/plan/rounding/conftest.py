import pytest


@pytest.fixture
def unchecked_half_precision(monkeypatch):
    monkeypatch.setenv("JAX_NPU_DEVICE", "emulator-fp16")
    monkeypatch.setenv("JAX_NPU_VERIFY", "off")
