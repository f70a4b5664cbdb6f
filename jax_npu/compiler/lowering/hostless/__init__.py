"""The rules for the ops that the plugin leaves to the host. An exported model has no host, so it does them too."""

from jax_npu.compiler.lowering.hostless import floats, integers, movement, reductions, scatters, sorts  # noqa: F401
from jax_npu.compiler.lowering.hostless.rules import lower_without_host

__all__ = ["lower_without_host"]
