"""The worker: compiles models for the NPU. It runs in any Python with OpenVINO, so it imports nothing of ours.

Usage: python worker_main.py MODEL.xml BLOB ANSWER.json [PROPERTY=VALUE]...
The answer has `sha256` (of the blob), `refused` (the model), `unsaved` (the blob), or `unavailable` (nothing can be
compiled). The last may come with `devices`, the NPUs that the worker sees.
The worker then prints DONE. Each line of its standard input is a further job: such arguments, as a JSON list.
"""

import hashlib
import json
import os
import sys
import threading
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue

DONE = "[jax-npu: the job is done]"
IDLE_SECONDS = 60  # The worker ends if it gets no job for this long.


def listen() -> SimpleQueue[list[str]]:
    """Queues the jobs from standard input, and exits when that closes, as it does however the parent ends."""
    # On Windows, loading a library blocks while a thread reads the standard input itself.
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    jobs: SimpleQueue[list[str]] = SimpleQueue()

    def read() -> None:
        try:
            for line in open(lifeline, "rb", buffering=0):  # noqa: SIM115 (it is open until the process ends)
                jobs.put(json.loads(line))
        finally:
            os._exit(1)

    threading.Thread(target=read, daemon=True).start()
    return jobs


def compile_model(xml: str, blob: str, properties: dict[str, str]) -> dict[str, str]:
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]  # It sends telemetry when it is imported.
    try:
        import openvino as ov
        import openvino.opset13 as opset
    except ImportError as error:
        return {"unavailable": str(error)}

    core = ov.Core()
    try:
        compiled = core.compile_model(xml, "NPU", properties)
    except RuntimeError as refusal:
        # Try the simplest model. If that fails too, the compiler is at fault and not the region.
        x = opset.parameter([1, 16], ov.Type.f32)
        try:
            core.compile_model(ov.Model([opset.relu(x)], [x]), "NPU", properties)
        except RuntimeError as error:
            return {"unavailable": str(error), "devices": " ".join(core.get_property("NPU", "AVAILABLE_DEVICES"))}
        return {"refused": str(refusal)}
    try:
        content = compiled.export_model().getvalue()
        Path(blob).write_bytes(content)
    except (MemoryError, OSError, RuntimeError) as error:
        return {"unsaved": f"{type(error).__name__}: {error}"}
    return {"sha256": hashlib.sha256(content).hexdigest()}


def do(xml: str, blob: str, answer: str, *properties: str) -> None:
    result = compile_model(xml, blob, dict(pair.split("=", 1) for pair in properties))
    Path(answer).write_text(json.dumps(result), encoding="utf-8")


def main(job: list[str]) -> None:
    jobs = listen()
    with suppress(Empty):
        while True:
            do(*job)
            print(DONE, flush=True)
            job = jobs.get(timeout=IDLE_SECONDS)
    os._exit(0)  # On Windows, an orderly exit would wait for the thread that reads.


if __name__ == "__main__":
    main(sys.argv[1:])
