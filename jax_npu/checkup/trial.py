"""Tries JAX, OpenVINO and a small program. It is a process of its own, since a broken library may crash or hang.

It prints a line for each step that it passes, and the error of the first that it does not.
"""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import BufferingHandler

from jax_npu.log import logger, warn_once

PASSED, FAILED = "jax-npu passed: ", "jax-npu failed: "
_FORCED = {
    "JAX_NPU_MIN_REGION_FLOPS": "0",
    "JAX_NPU_VERIFY": "off",  # Or the host would repair a wrong result.
    "JAX_NPU_CACHE_MB": "0",  # Or a blob would stand in for the compiler.
    "JAX_NPU_STRICT": "0",
    "JAX_NPU_BIND": "frozen",
}


@contextmanager
def forced() -> Iterator[list[logging.LogRecord]]:
    """Puts all that it can on the device, unchecked. Gives the warnings, in place of printing them."""
    before, handler = {name: os.environ[name] for name in _FORCED if name in os.environ}, BufferingHandler(sys.maxsize)
    os.environ.update(_FORCED)
    warn_once.cache_clear()
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)
        for name in _FORCED:
            del os.environ[name]
        os.environ.update(before)


def last_warning(warnings: list[logging.LogRecord]) -> str:
    return warnings[-1].getMessage().removeprefix("jax-npu: ") if warnings else "no warning says why"


def one_line(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:400]


def _steps() -> Iterator[str]:
    import jax
    import jaxlib
    import numpy as np

    yield f"{jax.__version__}, with jaxlib {jaxlib.__version__}"

    from jax_npu.compiler.openvino_import import ov

    yield ov.get_version()

    npu = jax.devices("npu")[0]
    yield npu.device_kind

    from jax_npu import stats
    from jax_npu.runtime.device import current_device

    with forced():
        device = current_device()
    yield device.name

    with forced() as warnings:
        x = jax.device_put(np.ones((16, 16), np.float32), npu)
        y = np.asarray(jax.jit(lambda x: x @ x)(x))
    if not np.allclose(y, 16, rtol=0.02):
        raise RuntimeError("the device's result is wrong")
    yield "" if stats()["device_flops"] else last_warning(warnings)


def main() -> None:
    try:
        for detail in _steps():
            print(f"\n{PASSED}{' '.join(detail.split())}", flush=True)
    except Exception as error:
        print(f"\n{FAILED}{one_line(error)}", flush=True)


if __name__ == "__main__":
    main()
