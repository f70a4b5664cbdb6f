"""Runs pytest, with the given arguments, on a plugin built with AddressSanitizer and LeakSanitizer.

Python, NumPy and jaxlib leave memory behind at exit. A suppression would match any frame, and so hide our leaks too,
since they all lie under a call from those. So the reports are read here, and a leak counts by who allocated it.
"""

import os
import re
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

OURS = re.compile(r"/_plugin\.|/libopenvino_c\.")  # The handles of OpenVINO's C API are ours to free.
ALLOCATORS = re.compile(r"/libasan\.|/libstdc\+\+\.")
# OpenVINO's CPU plugin gives the thread that loads it a signal stack, and unmaps that at exit. With `use_sigaltstack`,
# the sanitizer would unmap it too, when the thread ends.
ASAN_OPTIONS = "use_sigaltstack=0:malloc_context_size=8:stack_trace_format='  #%n %m %f %S'"


def library(name: str) -> str:
    return subprocess.check_output([os.environ.get("CXX", "g++"), f"-print-file-name={name}"], text=True).strip()


def findings(report: str) -> list[str]:
    # The exit status hides whatever the sanitizers end a process for, so anything but a list of leaks is a failure.
    if "ERROR: LeakSanitizer: detected memory leaks" not in report:
        return [report]
    leaks = [block for block in report.split("\n\n") if block.startswith(("Direct leak", "Indirect leak"))]
    return [leak for leak in leaks if OURS.search(allocating_frame(leak))]


def allocating_frame(leak: str) -> str:
    return next((frame for frame in leak.splitlines()[1:] if not ALLOCATORS.search(frame)), "")


def main() -> None:
    plugin = find_spec("jax_npu._plugin")
    if not (plugin and plugin.origin and b"__asan_init" in Path(plugin.origin).read_bytes()):
        sys.exit("The plugin was built without the sanitizers: run `make sanitize`")
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {
            # Python does not link to libstdc++, and the sanitizer must find it at start-up to follow exceptions.
            "LD_PRELOAD": f"{library('libasan.so')} {library('libstdc++.so')}",
            "ASAN_OPTIONS": f"log_path={folder}/report:{ASAN_OPTIONS}",
            "LSAN_OPTIONS": "exitcode=0",
            "TBB_ENABLE_SANITIZERS": "1",  # Else OpenVINO's thread library opens others in a way that ASan refuses.
            "PYTHONMALLOC": "malloc",  # The leak check cannot follow pointers through Python's own arenas.
        }
        tests = subprocess.run([sys.executable, "-m", "pytest", *sys.argv[1:]], env=environment, check=False)
        reports = [path.read_text(errors="replace") for path in Path(folder).iterdir()]
    found = [finding for report in reports for finding in findings(report)]
    print(*found, f"{len(found)} findings in {len(reports)} reports of the sanitizers", sep="\n\n")
    sys.exit(bool(found or tests.returncode))


if __name__ == "__main__":
    main()
