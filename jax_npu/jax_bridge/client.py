"""Makes JAX's client for the plugin."""

from typing import Any

from jax._src import xla_bridge
from jax._src.lib import xla_client

from jax_npu.jax_bridge import PLATFORM, host, tracing  # noqa: F401 (a name that JAX has dropped must fail now)


def make_client(pjrt_api: Any) -> Any:
    """Avoids `register_plugin`, which would warn in every program, and break the CPU backend if the plugin fails."""
    if not xla_client.pjrt_plugin_loaded(PLATFORM):
        xla_client.load_pjrt_plugin_with_c_api(PLATFORM, pjrt_api)
    return xla_bridge.make_pjrt_c_api_client(PLATFORM)
