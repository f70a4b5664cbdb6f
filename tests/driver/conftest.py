"""These tests run OpenVINO's real NPU plugin over the stand-in driver. `make test-driver` runs them."""

import gc

import pytest

from jax_npu.runtime.device import opening


@pytest.fixture(autouse=True)
def no_loss_yet(npu, monkeypatch):
    monkeypatch.setattr(opening._opened, "work_at_last_loss", None)
    gc.collect()  # A model that an earlier test left would keep a lost context from being replaced.
