"""Fails unless Intel's compiler accepts every case, pattern, quantised format and large program, on every platform."""

# ruff: noqa: E402 (the options must be set before JAX is imported)

import argparse
import json
import os
import runpy
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

TESTS = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(TESTS))
os.environ.update(KERAS_BACKEND="jax", JAX_NPU_DEVICE="emulator", JAX_NPU_MIN_REGION_FLOPS="0", JAX_NPU_CACHE_MB="0")

import jax

import jax_npu
from jax_npu import config
from jax_npu.checkup import cases
from jax_npu.runtime.device import intel_compiler, worker
from jax_npu.runtime.device.messages import reason_in
from jax_npu.target import PLATFORMS
from support import into_a_dot

Job = tuple[Path, str]  # A model and a platform.


def programs() -> Iterator[tuple[str, Callable[[], object]]]:
    npu = jax.devices("npu")[0]
    for case in cases.CASES:
        yield f"case-{case.name}", partial(cases.run_on, npu, case)

    patterns = runpy.run_path(str(TESTS / "end_to_end" / "test_patterns.py"))
    arguments = jax.device_put((patterns["PARAMS"], patterns["X"]), npu)

    def between_dots(function: Callable[[Any], Any]) -> object:
        return jax.jit(patterns["between_dots"](function))(*arguments)

    for op, spellings in patterns["SPELLINGS"].items():
        for name, function in spellings.items():
            yield f"spelling-{op}-{name}", partial(between_dots, function)

    tests = runpy.run_path(str(TESTS / "api" / "test_quantization.py"))
    yield from ((f"quantised-{name}", program) for name, program in quantised_programs(tests))

    hard = runpy.run_path(str(TESTS / "compiler" / "passes" / "fit" / "test_programs.py"))
    for name, (make, *sizes) in hard["AT_FULL_SIZE"].items():
        yield f"large-{name}", partial(call_made, make, *sizes)


def call_made(make: Callable[..., tuple[Any, ...]], *sizes: Any) -> object:
    function, *arguments = make(*sizes)
    return jax.jit(function)(*jax.device_put(arguments, jax.devices("npu")[0]))


def quantised_programs(tests: dict[str, Any]) -> Iterator[tuple[str, Callable[[], object]]]:
    def call(function: Callable[..., Any], params: Any, x: Any, compress: str | None = None) -> object:
        return jax.jit(function)(jax_npu.freeze(params, compress), x)

    for compress in ("int8", "int4"):
        yield compress, partial(call, tests["mlp"], tests["PARAMS"], tests["X"], compress)
    yield "calibrated", partial(jax_npu.quantize, tests["cnn"], tests["CNN"], tests["IMAGES"])
    for name, (layer, dtype) in tests["DEQUANTISATIONS"].items():
        params = tests["integers"](dtype, 256, 64), 0.01 + abs(tests["normal"](2, 64, scale=0.01))
        yield name, partial(call, lambda p, x, layer=layer: into_a_dot(layer(*p, x)), params, tests["X"])
    for name, pair in tests["PAIRS"].items():
        yield f"pair-{name}", partial(call, *tests["between_pairs"](pair), *tests["IMAGES"][0])


def dump(program: Callable[[], object], folder: Path) -> list[Path]:
    """The models that the NPU would get for a program."""
    os.environ["JAX_NPU_DUMP_DIR"] = str(folder)
    jax.clear_caches()  # Equal programs would share one compile, and so one dump.
    program()
    return sorted(folder.glob("*.xml"))


def answer_file(job: Job) -> Path:
    return job[0].with_suffix(f".{job[1]}.json")


def compile_until_one_fails(jobs: list[Job], python: tuple[str, ...], listing: Path) -> str:
    """Returns how the process ended."""
    log = {"LOG_LEVEL": "LOG_ERROR"}  # The exception itself may say no more than "Compilation failed".
    rows = [(str(job[0]), str(answer_file(job)), intel_compiler.properties_for(job[1]) | log) for job in jobs]
    listing.write_text(json.dumps(rows), encoding="utf-8")
    try:
        status, output = worker._run([*python, str(TESTS / "conformance" / "compile_many.py"), str(listing)])
    except worker.CompilerError as error:
        return str(error)
    return f"the process ended with status {status}: {reason_in(output[-4000:])}"


def failures(jobs: list[Job], python: tuple[str, ...], folder: Path) -> Iterator[tuple[Job, str]]:
    while jobs:
        ending = compile_until_one_fails(jobs, python, folder / "jobs.json")
        # A crash or a hang is blamed on a model only if it was the process's first, as it is in production.
        if not answer_file(jobs[0]).exists():
            yield jobs.pop(0), ending
        while jobs and answer_file(jobs[0]).exists():
            answer = json.loads(answer_file(job := jobs.pop(0)).read_bytes())
            if "unavailable" in answer:
                raise SystemExit(f"No compiler, so set JAX_NPU_COMPILER: {reason_in(answer['unavailable'])}")
            if "refused" in answer:
                yield job, f"refused ({reason_in(answer['refused'])}), and {ending}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="take only the programs whose names contain one of these")
    words = parser.parse_args().words or [""]
    python = config.COMPILER.get() or (sys.executable,)
    os.environ.pop("JAX_NPU_COMPILER", None)  # Or each dump would start the compiler.

    with tempfile.TemporaryDirectory(prefix="jax-npu-", ignore_cleanup_errors=True) as folder:
        chosen = [(name, program) for name, program in programs() if any(word in name for word in words)]
        if not chosen:
            parser.error("no program has such a name")
        models = {name: dump(program, Path(folder, name)) for name, program in chosen}
        failed = {name for name in models if not models[name]}
        for name in sorted(failed):
            print(f"{name}: it has no region")
        jobs = [(xml, platform) for platform in PLATFORMS for xmls in models.values() for xml in xmls]
        print(f"Compiling {len(jobs)} models for {', '.join(PLATFORMS)}.", flush=True)
        for (xml, platform), reason in failures(jobs, python, Path(folder)):
            failed.add(xml.parent.name)
            print(f"{xml.parent.name} on {platform}: {reason}", flush=True)
    print(f"Intel's compiler accepts {len(models) - len(failed)} of {len(models)} programs on every platform.")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
