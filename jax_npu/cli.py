"""The `jax-npu` command."""

import argparse
import sys
from collections.abc import Sequence

from jax_npu import config
from jax_npu.runtime import cache


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        arguments.run(arguments)
    except (OSError, config.OptionError) as error:
        print(f"jax-npu: {error}", file=sys.stderr)
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="jax-npu", description="JAX on the NPU in Intel Core Ultra laptops.")
    commands = parser.add_subparsers(title="commands", required=True)

    summary = "show or clear the cache of compiled regions"
    command = commands.add_parser("cache", help=summary, description=summary)
    command.add_argument("action", nargs="?", choices=["show", "clear"], default="show", help="the default is show")
    command.set_defaults(run=_cache)
    return parser


def _cache(arguments: argparse.Namespace) -> None:
    entries = cache.entries()
    size = f"{sum(entry.size for entry in entries) / 2**20:.1f} MB"
    if arguments.action == "clear":
        for entry in entries:
            entry.path.unlink(missing_ok=True)
        print(f"removed {len(entries)} {'entry' if len(entries) == 1 else 'entries'} ({size}) from {cache.folder()}")
    else:
        limit = f"{config.CACHE_MB.get():g} MB" if cache.capacity() else "0 MB (the cache is off)"
        print(f"folder   {cache.folder()}\nentries  {len(entries)}\nsize     {size}\nlimit    {limit}")
