"""Checks that memory and threads come back after many programs, and stay flat over many calls. Linux only."""

import argparse
import gc
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import jax
import numpy as np

import jax_npu
from jax_npu import _plugin

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from programs import PROGRAMS, batch, weights

# Each program's weights take a megabyte, so keeping one copy of them is far over its allowance.
WIDTH = 512
KIB_A_PROGRAM = 100
BYTES_A_CALL = 16  # Half of the least that malloc hands out.
SPARE_THREADS = 2  # Pools start their workers when they are first needed.


def usage() -> dict[str, int]:
    for _ in range(3):  # Python's objects and C++'s own each other in turn.
        _plugin.release_queued_objects()
        gc.collect()
    _plugin.trim_heap()
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return {
        "KiB": int(status["RssAnon"].split()[0]),
        "threads": int(status["Threads"]),
        "files": len(os.listdir("/proc/self/fd")),
        **_plugin.live_objects(),
    }


def stays_flat(title: str, warm_up: Callable[[], None], work: Callable[[], None], kib: int) -> bool:
    warm_up()
    before = usage()
    work()
    grown = {name: amount - before[name] for name, amount in usage().items()}
    allowed = {"KiB": kib, "threads": SPARE_THREADS}
    flat = all(amount <= allowed.get(name, 0) for name, amount in grown.items())
    changes = ", ".join(f"{amount:+} {name}" for name, amount in grown.items())
    print(f"{'ok  ' if flat else 'LEAK'} {title}: {changes}", flush=True)
    return flat


def run_programs(numbers: range) -> None:
    for number in numbers:
        program = list(PROGRAMS.values())[number % len(PROGRAMS)]
        function = jax.jit(lambda params, x, program=program, number=number: program(params, x * number))
        params = jax.device_put(weights(width=WIDTH))
        np.asarray(function(params, batch(width=WIDTH)))
        if number % 10 == 0:
            function(params, batch(width=WIDTH) * np.nan)  # This call falls back to the host.
    jax.clear_caches()


def run_calls(function: Callable[..., jax.Array], params: object, x: np.ndarray, count: int) -> None:
    for _ in range(count):
        np.asarray(function(params, x))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=300)
    parser.add_argument("--calls", type=int, default=100_000, help="of each kind of program")
    options = parser.parse_args()
    os.environ.update(JAX_NPU_MIN_REGION_FLOPS="0", JAX_NPU_CACHE_MB="0")
    jax.config.update("jax_default_device", jax.devices("npu")[0])

    warm_up, work = partial(run_programs, range(-30, 0)), partial(run_programs, range(options.programs))
    flat = [stays_flat(f"{options.programs} programs", warm_up, work, 4096 + KIB_A_PROGRAM * options.programs)]
    kinds = {name: (program, batch()) for name, program in PROGRAMS.items()}
    kinds["fallback"] = PROGRAMS["mixed"], batch() * np.nan
    for name, (program, x) in kinds.items():
        calls = partial(run_calls, jax.jit(program), jax.device_put(weights()), x)
        title, kib = f"{options.calls} calls, {name}", 256 + BYTES_A_CALL * options.calls // 1024
        flat.append(stays_flat(title, partial(calls, 2000), partial(calls, options.calls), kib))
    if jax_npu.stats()["region_calls"] < options.calls:
        sys.exit("Too few calls reached a region, so this proves nothing.")
    sys.exit(not all(flat))


if __name__ == "__main__":
    main()
