"""Holds the NPU to JAX's own harnesses and tests. docs/conformance.md gives the method."""

import argparse
import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from importlib import metadata
from pathlib import Path

import journal
import pytest
from placement import IN_A_REGION

HERE = Path(__file__).resolve().parent
FILES = (
    "api_test",
    "lax_test",
    "lax_autodiff_test",
    "lax_control_flow_test",
    "lax_numpy_test",
    "lax_numpy_indexing_test",
    "lax_numpy_reducers_test",
    "linalg_test",
    "nn_test",
    "random_test",
)
LEAST_OF_THE_SUITE, LEAST_IN_REGIONS = 0.996, 0.9
SECONDS_FOR_A_TEST = 600


def run_pytest(file, record, platforms, *options, **lists):
    """Runs the tests that `record` does not hold yet, in as many processes as their crashes take."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("JAX_NPU_")}
    environment.setdefault("JAX_NUM_GENERATED_CASES", "2")
    environment |= {
        "JAX_NPU_CACHE_MB": "0",
        "JAX_NPU_DEVICE": "emulator",
        "JAX_NPU_MIN_REGION_FLOPS": "0",
        "JAX_NPU_VERIFY": "off",
        "JAX_PLATFORMS": platforms,
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTHONPATH": os.pathsep.join(filter(None, (str(HERE.parent), os.environ.get("PYTHONPATH")))),
    }
    # -P and --noconftest keep a checkout's own `jax` folder off the path.
    command = [sys.executable, "-P", "-m", "pytest", str(file), "--noconftest", "--import-mode=importlib", *options]
    command += ["-q", "--tb=short", "-p", "no:cacheprovider", "-p", "conformance.journal", f"--journal={record}"]
    command += ["-o", f"faulthandler_timeout={SECONDS_FOR_A_TEST}", "-o", "faulthandler_exit_on_timeout=true"]
    for option, tests in lists.items():
        record.with_suffix(".json").write_text(json.dumps(tests))
        command.append(f"--{option.replace('_', '-')}={record.with_suffix('.json')}")

    log, finished = record.with_suffix(".log"), record.with_suffix(".finished")
    while not finished.exists():
        before = len(journal.read(record))
        with log.open("a") as output:
            status = subprocess.call(command, env=environment, stdout=output, stderr=output)
        if len(journal.read(record)) == before and status != pytest.ExitCode.NO_TESTS_COLLECTED:
            sys.exit(f"pytest cannot run {file}: see {log}")
        if status in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
            finished.touch()
    return journal.read(record)


def with_outcome(entries, outcome):
    return [test for test, entry in entries.items() if entry["outcome"] == outcome]


def run_harnesses(folder):
    entries = run_pytest(HERE / "every_harness.py", folder / "harnesses.jsonl", "cpu,npu")
    print(f"{len(entries):,} harnesses, of which the CPU backend cannot run {len(with_outcome(entries, 'skipped')):,}")
    return {test: entry for test, entry in entries.items() if entry["outcome"] != "skipped"}


def run_file(file, folder):
    """The NPU's outcome of each test, but for those that pass on neither backend."""
    entries = run_pytest(file, folder / f"{file.stem}.jsonl", "npu,cpu")
    passed = with_outcome(entries, "passed")
    on_cpu = with_outcome(run_pytest(file, folder / f"{file.stem}-cpu.jsonl", "cpu", leave_out=passed), "passed")
    # Some tests run only on the platforms that they name. Being skipped is no pass, so they are told to run.
    if unrun := sorted(set(on_cpu).difference(with_outcome(entries, "failed"))):
        entries |= run_pytest(file, folder / f"{file.stem}-posing.jsonl", "npu,cpu", "--pose-as-cpu", only=unrun)
    missing = {"outcome": "failed", "why": "it exists only on the CPU backend", "places": {}}
    counted = {f"{file.stem}::{test}": entries.get(test, missing) for test in passed + on_cpu}
    print(f"{file.stem}: {len(with_outcome(counted, 'passed')):,} of {len(counted):,}", flush=True)
    return counted


def report(title, entries, least, may_have_no_dots=False):
    """Prints the figures, and returns whether they are good enough."""
    passed = len(with_outcome(entries, "passed"))
    places = sum((Counter(entry["places"]) for entry in entries.values()), Counter())
    pass_rate, share = passed / max(1, len(entries)), places[IN_A_REGION] / max(1, places.total())
    for test, entry in entries.items():
        if entry["outcome"] != "passed":
            print(f"  {entry['outcome']}: {test}: {' '.join(entry['why'].split())[:200]}")
    print(f"{title}: {passed:,} of {len(entries):,} pass, {pass_rate:.2%} (at least {least:.1%} must)")
    if places:
        print(f"Of {places.total():,} dots and convolutions, {share:.1%} ran in a region ({LEAST_IN_REGIONS:.0%} must)")
    for reason, count in places.most_common():
        print(f"  {count:6,} {reason}", flush=True)
    return pass_rate >= least and (share >= LEAST_IN_REGIONS or (may_have_no_dots and not places))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jax-tests", type=Path, help="a checkout of JAX at the installed version's tag")
    parser.add_argument("--files", nargs="+", help="run these files of JAX's suite, and nothing else")
    parser.add_argument("--results", type=Path, default=Path("build"), help="where to make the folder of outcomes")
    parser.add_argument("--resume", action="store_true", help="go on with a run that was interrupted")
    options = parser.parse_args()
    if options.files and not options.jax_tests:
        parser.error("--files needs a checkout of JAX: set JAX_TESTS")
    names = (options.files or FILES) if options.jax_tests else ()
    files = [options.jax_tests.resolve() / "tests" / f"{Path(name).stem}.py" for name in names]
    if missing := [file for file in files if not file.exists()]:
        parser.error(f"there is no {missing[0]}")

    versions = {name: metadata.version(name) for name in ("jax", "openvino")}
    folder = options.results.resolve() / f"conformance-jax-{versions['jax']}"
    if not options.resume:
        shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True, exist_ok=True)
    upstream = f"JAX {versions['jax']} and OpenVINO {versions['openvino']}"
    print(f"Conformance with {upstream}; logs are in {folder}", flush=True)

    good = bool(options.files) or report("Harnesses", run_harnesses(folder), 1)
    if files:
        entries = {test: entry for file in files for test, entry in run_file(file, folder).items()}
        good &= report("JAX's tests that pass on the CPU backend", entries, LEAST_OF_THE_SUITE, bool(options.files))
    sys.exit(0 if good else f"Conformance fails with {upstream}")


if __name__ == "__main__":
    main()
