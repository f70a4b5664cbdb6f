"""Shows whether a change alters what the compiler makes: its models, its host programs and its reports.

    oracle.py record FOLDER [WORDS]   writes them for the jax_npu that Python finds, one text file for each program
    oracle.py compare COMMIT [WORDS]  records COMMIT and the checkout under build/oracle, and prints what differs

The programs are the self-test's cases and networks, the examples' models, and each format of weights.
"""

import argparse
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

ROOT = Path(__file__).resolve().parents[1]
PLATFORMS = ("3720", "4000", "5010")

Call = tuple[Any, ...]  # A function, and then its arguments.


def programs() -> Iterator[tuple[str, Callable[[], Call]]]:
    import jax
    import numpy as np

    import jax_npu
    from jax_npu.checkup import cases, networks

    sys.path.insert(0, str(ROOT / "benchmarks"))
    import workloads

    def of_case(case: Any) -> Call:
        weights, x = case.arguments()
        return case.function, jax_npu.freeze(weights), x

    def of_example(make: Callable[[], Any]) -> Call:
        workload = make()
        return workload.function, workload.params, *workload.inputs

    def two_layers(params: Any) -> Any:
        return params | {"layers": {name: params["layers"][name] for name in "01"}}

    def in_format(compress: str | None, is_resident: bool) -> Call:
        function, params, *inputs = of_example(partial(workloads.transformer_stack, 1))
        params = jax_npu.freeze(params, compress)
        if is_resident:  # Matrices that another shape has used are resident.
            jax.jit(function)(params, np.concatenate([inputs[0]] * 2), *inputs[1:])
        return function, params, *inputs

    def calibrated() -> Call:
        function, params, *inputs = of_example(partial(workloads.transformer_stack, 1))
        return jax_npu.quantize(function, params, [tuple(inputs)]), *inputs

    for case in (*cases.CASES, *cases.PITFALLS, *networks.NETWORKS):
        yield f"case-{case.name}", partial(of_case, case)
    for name, make in workloads.WORKLOADS.items():
        yield f"example-{name}", partial(of_example, make)
    for name, tokens in (("token", 1), ("prompt", 32)):
        step = lambda tokens=tokens: workloads.llama_step(two_layers(workloads.llama.load()), 256, tokens)  # noqa: E731
        yield f"example-smollm-{name}", partial(of_example, step)
    for compress in (None, "int8", "int4"):
        yield f"format-{compress or 'f16'}-constant", partial(in_format, compress, False)
        yield f"format-{compress or 'f16'}-resident", partial(in_format, compress, True)
    yield "format-calibrated", calibrated


def outcome_of(make: Callable[[], Call]) -> str:
    """All that one call makes, as text."""
    import jax

    import jax_npu
    from jax_npu.jax_bridge.host import HostExecutable

    host_programs, compile_module = [], HostExecutable.__init__

    def noting(self: Any, module: Any, *arguments: Any) -> None:
        if "jax_npu.region" in (text := module.operation.get_asm(large_elements_limit=64)):
            host_programs.append(text)
        compile_module(self, module, *arguments)

    jax.clear_caches()
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, JAX_NPU_DUMP_DIR=folder),
        mock.patch.object(HostExecutable, "__init__", noting),
    ):
        function, *arguments = make()
        arguments = jax.device_put(arguments, jax.devices("npu")[0])
        report = jax_npu.explain(function, *arguments).to_dict()
        jax.jit(function)(*arguments)
        models = sorted(map(model_as_text, Path(folder).glob("*.xml")))
    without_lines = re.sub(r"\.py:\d+", ".py", json.dumps(report, indent=1))
    return "\n".join([without_lines, *host_programs, *models])


def model_as_text(xml: Path) -> str:
    """The compiler's settings, the model without the names of its nodes, and a hash of its weights."""
    weights = hashlib.sha256(xml.with_suffix(".bin").read_bytes()).hexdigest()
    model = re.sub(r' names?="[^"]*"', "", xml.read_text())
    return "\n".join([xml.with_suffix(".json").read_text(), model, f"weights {weights}"])


def record(folder: Path, words: list[str], platforms: list[str]) -> None:
    os.environ.update(
        OPENVINO_TELEMETRY_OPTOUT="1", JAX_NPU_DEVICE="emulator", JAX_NPU_MIN_REGION_FLOPS="0", JAX_NPU_CACHE_MB="0"
    )
    os.environ["JAX_NPU_VERIFY"] = "off"
    folder.mkdir(parents=True, exist_ok=True)
    for name, make in programs():
        for platform in platforms if any(word in name for word in words) else ():
            os.environ["JAX_NPU_PLATFORM"] = platform
            (folder / f"{name}-{platform}.txt").write_text(outcome_of(make), encoding="utf-8")


def compare(commit: str, words: list[str], platforms: list[str]) -> int:
    """Returns 0 if nothing differs."""
    work = ROOT / "build" / "oracle"
    shutil.rmtree(work, ignore_errors=True)
    run = partial(subprocess.run, check=True)
    run(["git", "clone", "--quiet", "--no-checkout", ROOT, work / "source"])
    revision = run(["git", "-C", ROOT, "rev-parse", commit], stdout=subprocess.PIPE, text=True).stdout.strip()
    run(["git", "-C", work / "source", "checkout", "--quiet", revision])
    run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", work / "package", work / "source"])
    # -S skips the hook of an editable install, which would import the checkout instead.
    older = os.environ | {"PYTHONPATH": os.pathsep.join([str(work / "package"), *sys.path])}
    run([sys.executable, "-S", __file__, "record", work / "before", *words, "--platforms", *platforms], env=older)
    record(work / "after", words, platforms)
    return subprocess.run(["git", "diff", "--no-index", "--stat", "before", "after"], cwd=work, check=False).returncode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["record", "compare"])
    parser.add_argument("place", metavar="FOLDER|COMMIT")
    parser.add_argument("words", nargs="*", default=[""], help="take only the programs whose names have one of these")
    parser.add_argument("--platforms", nargs="+", default=PLATFORMS)
    options = parser.parse_args()
    if options.action == "compare":
        sys.exit(compare(options.place, options.words, options.platforms))
    record(Path(options.place), options.words, options.platforms)


if __name__ == "__main__":
    main()
