"""The worker: compiles one model for the NPU. It runs in any Python with OpenVINO, so it imports nothing of ours.

Usage: python worker_main.py MODEL.xml BLOB ANSWER.json [PROPERTY=VALUE]...
The answer has `sha256` (of the blob), `refused` (the model), `unsaved` (the blob), or `unavailable` (nothing can be
compiled). The last may come with `devices`, the NPUs that the worker sees.
"""

import hashlib
import json
import os
import sys
import threading
from pathlib import Path


def die_with_parent() -> None:
    """Exits when standard input closes. The parent holds it open, and the system closes it however the parent ends."""
    # On Windows, loading a library blocks while a thread reads the standard input itself.
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def wait() -> None:
        try:
            os.read(lifeline, 1)
        finally:
            os._exit(1)

    threading.Thread(target=wait, daemon=True).start()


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


def main(xml: str, blob: str, answer: str, *properties: str) -> None:
    die_with_parent()
    result = compile_model(xml, blob, dict(pair.split("=", 1) for pair in properties))
    Path(answer).write_text(json.dumps(result), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
