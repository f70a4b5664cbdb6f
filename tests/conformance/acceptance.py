"""Fails unless Intel's compiler accepts every case, pattern, quantised format and large program, on every platform."""

import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import jax

from conformance.compiled_programs import large_programs, options_of, small_programs
from jax_npu.runtime.device import worker


def refusals(program: Callable[[], object], platform: str) -> Iterator[str]:
    with tempfile.TemporaryDirectory(prefix="jax-npu-", ignore_cleanup_errors=True) as folder:
        # Without a compiler the program only dumps its models. With one it would move refused ops to the host.
        with mock.patch.dict(os.environ, JAX_NPU_DUMP_DIR=folder, JAX_NPU_PLATFORM=platform, JAX_NPU_COMPILER=""):
            jax.clear_caches()  # Equal programs would share one compile, and so one dump.
            program()
        if not (models := sorted(Path(folder).glob("*.xml"))):
            yield "it has no region"
        for xml in models:
            properties = json.loads(xml.with_suffix(".json").read_bytes())["properties"]
            try:  # Without the log, an error may say no more than "Compilation failed".
                worker.compile_blob(xml, xml.with_suffix(".blob"), properties | {"LOG_LEVEL": "LOG_ERROR"})
            except worker.CompilerError as error:
                if not error.lasts:
                    raise SystemExit(str(error)) from None
                yield str(error)


def main() -> None:
    options = options_of(__doc__)
    chosen = {
        name: run for name, run in (*small_programs(), *large_programs()) if any(w in name for w in options.words)
    }
    failed = set()
    for name, program in chosen.items():
        for platform in options.platforms:
            for reason in refusals(program, platform):
                failed.add(name)
                print(f"{name} on {platform}: {reason}", flush=True)
    print(f"Intel's compiler accepts {len(chosen) - len(failed)} of {len(chosen)} programs.")
    sys.exit(bool(failed) or not chosen)


if __name__ == "__main__":
    main()
