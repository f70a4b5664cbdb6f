"""Forces work onto the device, and says why if it fails. It imports neither JAX nor OpenVINO."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import BufferingHandler

from jax_npu.log import logger, warn_once

_FORCED = {
    "JAX_NPU_MIN_REGION_FLOPS": "0",
    "JAX_NPU_VERIFY": "off",  # A check would replace a wrong result with the host's.
    "JAX_NPU_CACHE_MB": "0",  # A cache hit would leave the compiler untested.
    "JAX_NPU_BACKGROUND": "0",
    "JAX_NPU_STRICT": "0",
    "JAX_NPU_BIND": "frozen",
}


@contextmanager
def forced(**options: str) -> Iterator[list[logging.LogRecord]]:
    """Runs all that it can on the device, unchecked. Yields a list that collects the warnings, unprinted."""
    options = _FORCED | options
    before, handler = {name: os.environ[name] for name in options if name in os.environ}, BufferingHandler(sys.maxsize)
    os.environ.update(options)
    warn_once.cache_clear()
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)
        for name in options:
            del os.environ[name]
        os.environ.update(before)


def last_warning(warnings: list[logging.LogRecord]) -> str:
    return warnings[-1].getMessage().removeprefix("jax-npu: ") if warnings else "no warning says why"


def one_line(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:400]
