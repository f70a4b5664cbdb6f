"""The `jax-npu` command. It must start when JAX and OpenVINO are broken, so it imports neither."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from jax_npu import config
from jax_npu.checkup import doctor
from jax_npu.runtime.storage import cache


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        return arguments.run(arguments)
    except (OSError, config.OptionError) as error:
        print(f"jax-npu: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="jax-npu", description="JAX on the NPU in Intel Core Ultra laptops.")
    commands = parser.add_subparsers(title="commands", required=True)

    summary = "show or clear the cache of compiled regions"
    command = commands.add_parser("cache", help=summary, description=summary)
    command.add_argument("action", nargs="?", choices=["show", "clear"], default="show", help="the default is show")
    command.set_defaults(run=_cache)

    summary = "check the drivers, and say where programs will run"
    command = commands.add_parser("doctor", help=summary, description=summary)
    command.add_argument("--json", action="store_true", help="print JSON")
    command.add_argument("--require-npu", action="store_true", help="fail unless programs run on a real NPU")
    command.set_defaults(run=_doctor)

    summary = "compare the device with the CPU, and write a report to attach to a bug"
    command = commands.add_parser("selftest", help=summary, description=summary)
    command.add_argument("ops", nargs="*", metavar="OP", help="an op, such as convolution, or `network` (default: all)")
    command.add_argument("--report", type=Path, default="jax-npu-selftest.txt", help="the default is %(default)s")
    command.set_defaults(run=_selftest)
    return parser


def _doctor(arguments: argparse.Namespace) -> int:
    findings = doctor.examine()
    print(json.dumps(findings.to_dict(), indent=2) if arguments.json else findings)
    is_broken = findings.runs_on is None or findings.exits_badly
    return int(is_broken or (arguments.require_npu and findings.runs_on != "npu"))


def _selftest(arguments: argparse.Namespace) -> int:
    findings = doctor.examine()
    if findings.runs_on is None:
        print(findings, file=sys.stderr)
        return 1
    from jax_npu.checkup import selftest

    return int(not selftest.run(selftest.choose(arguments.ops), findings, arguments.report))


def _cache(arguments: argparse.Namespace) -> int:
    entries = cache.entries()
    size = f"{sum(entry.size for entry in entries) / 2**20:.1f} MB"
    if arguments.action == "clear":
        for entry in entries:
            entry.path.unlink(missing_ok=True)
        print(f"removed {len(entries)} {'entry' if len(entries) == 1 else 'entries'} ({size}) from {cache.folder()}")
    else:
        limit = f"{config.CACHE_MB.get():g} MB" if cache.capacity() else "0 MB (the cache is off)"
        print(f"folder   {cache.folder()}\nentries  {len(entries)}\nsize     {size}\nlimit    {limit}")
    return 0
