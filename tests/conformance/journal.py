"""A pytest plugin that writes each outcome to a file at once, so that a run can go on after a crash."""

import json
from pathlib import Path

import pytest


def read(path):
    """The last entry for each test that was not interrupted."""
    lines = Path(path).read_text().splitlines() if Path(path).exists() else []
    entries = {entry["test"]: entry for entry in map(json.loads, lines)}
    return {test: entry for test, entry in entries.items() if entry["outcome"] != "interrupted"}


def pytest_addoption(parser):
    parser.addoption("--journal", help="the file of outcomes; tests that it holds do not run again")
    parser.addoption("--only", help="a JSON file that lists the tests to run")
    parser.addoption("--leave-out", help="a JSON file that lists tests not to run")
    parser.addoption("--pose-as-cpu", action="store_true", help="run what JAX's suite keeps for the CPU backend")


def pytest_configure(config):
    if config.getoption("--pose-as-cpu"):
        import jax._src.test_util

        jax.config.update("jax_test_dut", "cpu")
    config.pluginmanager.register(Journal(config))


def _name(item):
    return item.nodeid.partition("::")[2]


class Journal:
    def __init__(self, config):
        from conformance.placement import Placement

        self.path, self.placement = config.getoption("--journal"), Placement(pytest.MonkeyPatch())
        self.entry = {}

    def pytest_collection_modifyitems(self, config, items):
        unwanted = set(read(self.path))
        if path := config.getoption("--leave-out"):
            unwanted.update(json.loads(Path(path).read_text()))
        if path := config.getoption("--only"):
            unwanted.update(set(map(_name, items)).difference(json.loads(Path(path).read_text())))
        items[:] = [item for item in items if _name(item) not in unwanted]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item):
        self.entry = {"test": _name(item), "outcome": "passed", "why": "", "places": {}}
        self._write(outcome="failed", why="it ended the process, or ran out of time")
        result = yield
        self._write(places=self.placement.take())
        return result

    def pytest_runtest_logreport(self, report):
        is_skipped_subtest = report.skipped and isinstance(report, pytest.SubtestReport)
        if not report.passed and not is_skipped_subtest and self.entry["outcome"] != "failed":
            crash = getattr(report.longrepr, "reprcrash", None)
            self.entry.update(outcome=report.outcome, why=(crash.message if crash else report.longreprtext)[:1000])

    def pytest_keyboard_interrupt(self):
        if self.entry:
            self._write(outcome="interrupted")

    def _write(self, **changes):
        with open(self.path, "a") as file:
            print(json.dumps(self.entry | changes), file=file)
