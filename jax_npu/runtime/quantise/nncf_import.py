"""Imports NNCF, Intel's quantiser, so that it sends no telemetry."""

import logging
import os
from functools import cache
from importlib.util import find_spec
from typing import Any


def require_nncf() -> None:
    if find_spec("nncf") is None:
        raise ImportError(
            'quantisation needs Intel\'s NNCF: pip install "nncf>=3.4" (in a clone of jax-npu: ".[quantize]")'
        )


@cache
def import_nncf() -> Any:
    import jax_npu.compiler.emit.openvino_import  # noqa: F401 (before NNCF imports OpenVINO in its own way)

    was_set = "NNCF_CI" in os.environ
    os.environ.setdefault("NNCF_CI", "1")  # NNCF then replaces its sender with a stub.
    try:
        import nncf
    finally:
        if not was_set:
            del os.environ["NNCF_CI"]
    nncf.set_log_level(logging.ERROR)
    return nncf
