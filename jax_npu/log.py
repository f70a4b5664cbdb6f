"""Warnings go to this logger, never to `warnings`, which many test suites turn into errors."""

import logging
from functools import cache

logger = logging.getLogger("jax_npu")


@cache
def warn_once(message: str) -> None:
    logger.warning("jax-npu: %s", message)
