"""Turns a crash in a rule, a pass or the emitter into a fallback, since the host can run any program."""

import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from jax_npu import config
from jax_npu.compiler.ir.graph import Unsupported
from jax_npu.log import warn_once

FAULT = "a fault in jax-npu"


@contextmanager
def falling_back_on_a_crash(stage: str, graph: Sequence[str] = ()) -> Iterator[None]:
    """Raises Unsupported in place of any other error, unless the compiler is being debugged, as it is in the tests."""
    try:
        yield
    except Unsupported:
        raise
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{frame.name}, {Path(frame.filename).name}:{frame.lineno}"
        reason = f"{FAULT}, in {stage} ({error!r} in {where})"
        if config.DEBUG.get():
            raise RuntimeError("\n".join([reason, *graph, traceback.format_exc()])) from error
        warn_once(
            f"some ops cannot run on the device because of {reason}. Please report it in the project's issues, "
            "with the traceback that JAX_NPU_DEBUG=1 gives."
        )
        raise Unsupported(reason) from error
