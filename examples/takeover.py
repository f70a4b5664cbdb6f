"""Lets an example answer from the host while Intel's compiler works, and says when the NPU takes over."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import jax

import jax_npu


class Takeover:
    def __init__(self) -> None:
        """Make it before the model's first call. An emulator compiles quickly, so there the call just waits."""
        if "emulated" not in jax.devices("npu")[0].device_kind:
            os.environ.setdefault("JAX_NPU_BACKGROUND", "on")
        self.is_on_the_host = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Says so after the block, if its calls ran in another place than those of the last."""
        with jax_npu.profile() as profile:
            yield
        functions = profile.to_dict()["functions"]
        is_on_the_host = any(row["calls_while_compiling"] for row in functions)
        if is_on_the_host and not self.is_on_the_host:
            print("[The CPU answers while the NPU's compiler works.]", file=sys.stderr, flush=True)
        elif self.is_on_the_host and not is_on_the_host and any(row["launches"] for row in functions):
            print("[The NPU has taken over.]", file=sys.stderr, flush=True)
        self.is_on_the_host = is_on_the_host
