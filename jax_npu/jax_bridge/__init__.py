"""The only code that touches private names of JAX and jaxlib."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.backend import register_backend_factory

PLATFORM = "npu"
TESTED_VERSIONS = "0.10.2 to 0.12.1"
_PRIORITY = -100  # Below the CPU's, which so stays the default.


def register(start_plugin: Callable[[], Any]) -> None:
    """Registers quietly. If the plugin cannot start, only those who ask for the NPU hear of it."""

    def make_client() -> Any:
        try:
            from jax_npu.jax_bridge import client, erfc, lowerings

            lowerings.install()
            erfc.install()
            return client.make_client(start_plugin())
        except (ImportError, AttributeError, TypeError) as error:
            raise RuntimeError(
                f"jax-npu cannot start with JAX {jax.__version__}; it supports {TESTED_VERSIONS} ({error})"
            ) from error

    register_backend_factory(PLATFORM, make_client, priority=_PRIORITY, fail_quietly=True)


def stablehlo_version() -> list[int]:
    from jax.extend.mlir.dialects import stablehlo

    return [int(part) for part in stablehlo.get_current_version().split(".")]
