"""Prints the figures of chat and speech models: Intel's estimates, what compression costs, and the emulator's times.

The first three tables need Intel's compiler: without an NPU, set JAX_NPU_COMPILER as docs/compiling.md shows. With
the stand-in driver on LD_LIBRARY_PATH and JAX_NPU_DEVICE=npu, `billion-run` measures the path through the driver.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import jax

import billion
import harness
import intel_route
import jax_npu
import perplexity
import timing
from estimates import over_all_calls, their_estimates, tiles_of
from run import relative_error
from workloads import OnDevice, Workload, in_f32, llama, llama_step, normal, whisper, whisper_encoder

PLATFORM = "4000"
HOST_CALLS = 50

Measure = Callable[[], list[harness.Row]]


def our_estimate(workload: Workload) -> tuple[float, str | None]:
    """The estimate, and the NPU_TILES that jax-npu sets."""
    placed = OnDevice(workload, jax.devices("npu")[0])
    report = jax_npu.explain(placed.function, *placed.arguments)
    return over_all_calls(report, PLATFORM), tiles_of(report, PLATFORM)


def by_intels_route(workload: Workload, tiles: str | None) -> list[float | None]:
    """The estimates of Intel's route. The workload must be in f32, to be compared with its twin."""
    twin = workload.twin
    assert twin
    model = intel_route.convert(twin.module, twin.inputs)
    expected = OnDevice(workload, jax.devices("cpu")[0]).from_the_start()
    if not relative_error(intel_route.on_cpu(model, twin.inputs)(), expected) < 1e-3:
        raise SystemExit(f"{twin.name} differs from the JAX network, so their estimates cannot be compared")
    with tempfile.TemporaryDirectory() as folder:
        intel_route.save_for_estimates(model, xml := Path(folder, "model.xml"))
        return their_estimates(xml, PLATFORM, tiles, twin.name)


def estimate_row(name: str, ours: Workload, theirs: Workload | None = None) -> harness.Row:
    print(f"Compiling: {name}", file=sys.stderr)
    own, tiles = our_estimate(ours)
    other, alike = by_intels_route(theirs, tiles) if theirs else (None, None)
    return {
        "Workload": name,
        "jax-npu, estimated ms": f"{own / 1e3:.2f}",
        "Intel's route, estimated ms": f"{other / 1e3:.2f}" if other else "-",
        "Ratio": f"{own / other:.2f}" if other else "-",
        "NPU_TILES": tiles or "default",
        "Intel's route with those": f"{alike / 1e3:.2f}" if alike else "-",
    }


def estimates() -> list[harness.Row]:
    params = llama.load()
    return [
        *(
            estimate_row(f"SmolLM2, a token at {n} positions", llama_step(params, n), llama_step(in_f32(params), n))
            for n in (1024, 4096)
        ),
        estimate_row("SmolLM2 in int8, a token at 1024 positions", llama_step(jax_npu.freeze(params, "int8"), 1024)),
        estimate_row("SmolLM2, a token at position 100 of 4096", llama_step(params, 4096, start=100)),
        estimate_row("SmolLM2, the first 128 tokens of 1024", llama_step(params, 1024, tokens=128, start=0)),
        estimate_row("Whisper-tiny's encoder", whisper_encoder(), whisper_encoder()),
    ]


def token_times() -> list[harness.Row]:
    workload = llama_step(in_f32(llama.load()), 1024)
    seconds = timing.median_seconds({name: OnDevice(workload, jax.devices(name)[0]) for name in ("npu", "cpu")})
    return [
        {
            "The emulator, ms": f"{seconds['npu'] * 1e3:.1f}",
            "JAX's CPU backend, ms": f"{seconds['cpu'] * 1e3:.1f}",
            "Ratio": f"{seconds['npu'] / seconds['cpu']:.2f}",
        }
    ]


def host_row(positions: int) -> harness.Row:
    token = OnDevice(llama_step(llama.load(), positions), jax.devices("npu")[0])
    for _ in range(3):  # The first calls compile, and move the cache to the device.
        token()
    with jax_npu.profile() as profile:
        wall = sum(timing.seconds_of(token) for _ in range(HOST_CALLS))
    functions = profile.to_dict()["functions"]
    device, copies, host = (sum(row[f"{place}_seconds"] for row in functions) for place in ("device", "copies", "host"))
    seconds = {
        "Outside the region": wall - device,
        "Copies": copies,
        "Ops on the host": host,
        "JAX's dispatch and the rest": wall - device - copies - host,
    }
    return {"Positions": str(positions)} | {f"{name}, ms": f"{1e3 * s / HOST_CALLS:.2f}" for name, s in seconds.items()}


def host_times() -> list[harness.Row]:
    return [host_row(positions) for positions in (1024, 4096)]


def whisper_copies() -> list[harness.Row]:
    """The difference between a long transcript and a short one leaves out the encoder and the start of the loop."""
    rules, transcribe, short, long = whisper.load_rules(), jax.jit(whisper.transcribe), 8, 40
    rules[:, whisper.END] = False  # So the loop runs to its limit, whatever it hears.
    arguments = whisper.load(), whisper.load_decoder(), rules, normal(1, 80, 3000)
    arguments = jax.device_put(arguments, jax.devices("npu")[0])

    def copied(limit: int) -> int:
        before = jax_npu.stats()["bytes_copied"]
        transcribe(*arguments, limit).block_until_ready()
        return jax_npu.stats()["bytes_copied"] - before

    copied(short)  # The first call also makes the weights' device copies.
    return [{"Bytes for a token": f"{(copied(long) - copied(short)) // (long - short):,}"}]


def show(caption: str, measure: Measure) -> None:
    harness.print_table(caption, harness.in_new_process(measure))


def show_from_the_emulator(caption: str, measure: Measure) -> None:
    """Intel's compiler is left out, since it would only delay the first calls."""
    with mock.patch.dict(os.environ, JAX_NPU_DEVICE="emulator"):
        os.environ.pop("JAX_NPU_COMPILER", None)
        show(f"{caption} jax-npu ran on the plain emulator.", measure)


ESTIMATED = "by Intel's compiler, not timings. Work on the host is not in them."
BILLION = f"Llama 3.2 1B's shape at {billion.POSITIONS} positions"
STAND_IN = "The stand-in driver calls itself an NPU, but its times are a CPU's."
TABLES = {
    "estimates": (show, f"Estimates for platform {PLATFORM} {ESTIMATED}", estimates),
    "billion": (show, f"{BILLION}: estimates {ESTIMATED}", billion.estimates),
    "billion-run": (show, f"{BILLION} in int8: first calls, and all processes' memory. {STAND_IN}", billion.run),
    "perplexity": (show_from_the_emulator, f"SmolLM2's perplexity on {perplexity.TOKENS} tokens.", perplexity.table),
    "emulator": (show_from_the_emulator, "SmolLM2's token in f32: medians of one interleaved run.", token_times),
    "host": (show_from_the_emulator, "The host's mean time for SmolLM2's token, which no estimate has.", host_times),
    "whisper": (show_from_the_emulator, "Copies in Whisper-tiny's decoding loop.", whisper_copies),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=TABLES)
    only = parser.parse_args().only
    os.environ["JAX_NPU_CACHE_MB"] = "0"  # A hit would pass for a quick compile.
    os.environ["JAX_NPU_STRICT"] = "1"  # Otherwise the host's work could pass for the device's.
    for print_table, caption, measure in [TABLES[only]] if only else TABLES.values():
        print_table(caption, measure)


if __name__ == "__main__":
    main()
