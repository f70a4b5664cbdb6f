"""Fails if Intel's compiler changes the meaning of a graph that we emit. docs/conformance.md gives the method."""

import hashlib
import json
import os
import re
import sys
import tempfile
from contextlib import chdir, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np

from conformance.compiled_programs import options_of, small_programs
from conformance.exported_programs import exported_programs
from conformance.mutants import mutants, with_replaced
from hazards import PAIRS
from jax_npu.compiler.emit.half_precision import convert_to_half
from jax_npu.compiler.emit.openvino_import import ov
from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.graph import nodes_of
from jax_npu.compiler.ir.types import F32
from jax_npu.compiler.passes import meaning
from jax_npu.compiler.passes.meaning.forms import rotates_half
from jax_npu.config import Options
from jax_npu.runtime.device import worker
from jax_npu.target import Target
from small_graphs import leaves_of, model_of, values_of

SCHEDULE = Path("compileTimeScheduleTrace.json")  # The compiler writes it into its working directory.
DIVISOR_FLOOR = np.float32(1e-4)
# The words in a task's name that show a fusion, each with the nodes that ask for that fusion.
FUSIONS = {
    "rope": lambda x: (
        isinstance(x, ops.Concat) and isinstance(x.parts[-1], ops.Slice) and rotates_half(x, x.parts[-1].x)
    ),
    "rms": lambda x: isinstance(x, ops.RmsNorm),
    "reduce_square": lambda x: isinstance(x, ops.ReduceSum | ops.ReduceMean),
}


class Compiled(NamedTuple):
    digest: str
    is_clamped: bool  # Whether the blob holds the bound that the compiler puts on divisors.
    tasks: set[str]


@contextmanager
def in_a_scratch_folder():
    """The worker must start there too."""
    with tempfile.TemporaryDirectory(prefix="jax-npu-", ignore_cleanup_errors=True) as folder, chdir(folder):
        worker.end_idle_workers()
        yield
        worker.end_idle_workers()


def compiled(outputs, leaves, platform):
    convert_to_half(model := model_of(outputs, leaves))
    ov.serialize(model, "model.xml", "model.bin")
    SCHEDULE.unlink(missing_ok=True)
    properties = worker.offline_properties(platform, Options()) | {
        "NPU_COMPILATION_MODE_PARAMS": "enable-schedule-trace=true"
    }
    worker.compile_blob(Path("model.xml"), Path("model.blob"), properties)
    blob, events = Path("model.blob").read_bytes(), json.loads(SCHEDULE.read_bytes())["traceEvents"]
    return Compiled(hashlib.sha256(blob).hexdigest(), DIVISOR_FLOOR.tobytes() in blob, {x["name"] for x in events})


def differ(values, others):
    return any(
        not np.allclose(x, y, 0, 0.01 * np.abs(x[np.isfinite(x)]).max(initial=0), True)
        for x, y in zip(values, others, strict=True)
    )


def faults(outputs, rivals, platform, keep=meaning.keep):
    """What is wrong with the blob of a graph. `rivals` are descriptions and graphs that must not get the same blob."""
    leaves, target = leaves_of([*outputs, *(x for _, rival in rivals for x in rival)]), Target(platform)
    nodes = nodes_of(kept := keep(outputs, target))
    own, values = compiled(kept, leaves, platform), values_of(outputs, leaves)
    if own.is_clamped and not any(np.float32(getattr(x, "epsilon", 0)) == DIVISOR_FLOOR for x in nodes):
        yield "a divisor is clamped"
    for word, asks_for_it in FUSIONS.items():
        if any(re.search(rf"[/_]{word}\b", task, re.I) for task in own.tasks) and not any(map(asks_for_it, nodes)):
            yield f"the schedule has a fused {word}"
    for description, rival in rivals:
        if differ(values, values_of(rival, leaves)):
            try:
                if compiled(keep(rival, target), leaves, platform).digest == own.digest:
                    yield f"it gets the same blob as {description}"
            except worker.CompilerError as error:
                if not error.lasts:  # A refused rival proves nothing, but a missing compiler must not pass.
                    raise


def pair_faults(name, platform, keep=meaning.keep):
    """A fence makes a blob differ even if the compiler looks through it. So the rival gets one too, in each place."""
    graph, rival = PAIRS[name]
    places = [x for x in nodes_of([rival]) if x.dtype == F32 and not isinstance(x, ops.Constant)]
    is_fenced = any(isinstance(x, ops.Fence) for x in nodes_of(keep([graph], Target(platform))))
    fenced = [(f"its pair, fenced after {x!r}", with_replaced([rival], x, ops.Fence(x))) for x in places if is_fenced]
    return faults([graph], [("its pair", [rival]), *fenced], platform, keep)


def _for_own_target(own, outputs, _):
    """An exported model has the same fences on every platform."""
    return meaning.keep(outputs, own)


def program_faults(program, platform):
    with (
        mock.patch.dict(os.environ, JAX_NPU_PLATFORM=platform, JAX_NPU_COMPILER=""),
        mock.patch.object(meaning, "keep", wraps=meaning.keep) as last_pass,
    ):
        jax.clear_caches()
        program()
    if not last_pass.called:
        yield "it has no region"
    for call in last_pass.call_args_list:
        keep = partial(_for_own_target, call.kwargs["target"])
        yield from faults(call.args[0], [*mutants(call.args[0])], platform, keep)


def main():
    options = options_of(__doc__)
    trials = {f"hazard-{name}": (pair_faults, name) for name in PAIRS}
    trials |= {name: (program_faults, program) for name, program in (*small_programs(), *exported_programs())}
    chosen, failed = [name for name in trials if any(word in name for word in options.words)], set()
    with in_a_scratch_folder():
        for name in chosen:
            find, subject = trials[name]
            for platform in options.platforms:
                try:
                    found = list(find(subject, platform))
                except worker.CompilerError as error:
                    found = [str(error)]
                for fault in found:
                    failed.add(name)
                    print(f"{name} on {platform}: {fault}", flush=True)
    print(f"Intel's compiler keeps the meaning of {len(chosen) - len(failed)} of {len(chosen)} graphs.")
    sys.exit(bool(failed) or not chosen)


if __name__ == "__main__":
    main()
