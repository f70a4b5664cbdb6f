"""Compiles many models in one process, since Wine takes seconds to start. It runs in the compiler's Python.

Usage: python compile_many.py JOBS.json, a list of [MODEL.xml, ANSWER.json, properties]. The answers are the worker's.
"""

import json
import runpy
import sys
from pathlib import Path

worker = runpy.run_path(str(Path(__file__).parents[2] / "jax_npu" / "runtime" / "device" / "worker_main.py"))
worker["die_with_parent"]()
for xml, answer, properties in json.loads(Path(sys.argv[1]).read_bytes()):
    result = worker["compile_model"](xml, answer + ".blob", properties)
    Path(answer).write_text(json.dumps(result), encoding="utf-8")
    if "sha256" not in result:
        break  # So that the output ends with the cause.
