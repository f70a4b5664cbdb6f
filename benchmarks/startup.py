"""Prints the time to the first result: cold, warm, with compiles in the background, and with ten times the layers.

Each is timed once, in a new process, from weights in NumPy arrays. Importing JAX and reading the weights do not count.
"""

import os
import statistics
import tempfile
import time

import jax

import harness
import jax_npu
import timing
from workloads import WORKLOADS, OnDevice, transformer_stack, warm_up

LAYERS = (4, 40)
ROUNDS = 9


def first_result(name: str) -> tuple[float, int]:
    """Seconds, and how many regions were compiled."""
    workload = WORKLOADS[name]()
    seconds = timing.seconds_of(lambda: OnDevice(workload, jax.devices("npu")[0])())
    return seconds, jax_npu.stats()["device_compiles"]


def first_result_of_stack(layers: int) -> float:
    workload = transformer_stack(layers)
    warm_up(npu := jax.devices("npu")[0])  # Fixed costs would flatter the ratio.
    return timing.seconds_of(lambda: OnDevice(workload, npu)())


def cold_and_warm(name: str) -> harness.Row:
    row = {"Workload": name}
    with tempfile.TemporaryDirectory() as cache:
        os.environ["JAX_NPU_CACHE_DIR"] = cache
        for state in ("Cold", "Warm"):
            seconds, compiles = harness.in_new_process(first_result, name)
            row |= {f"{state}, s": f"{seconds:.2f}", f"{state}, compiles": str(compiles)}
    return row


def by_depth() -> harness.Row:
    with tempfile.TemporaryDirectory() as cache:
        os.environ["JAX_NPU_CACHE_DIR"] = cache
        seconds = {layers: harness.in_new_process(first_result_of_stack, layers) for layers in LAYERS}
    few, many = seconds.values()
    return {**{f"{layers} layers, s": f"{seconds[layers]:.2f}" for layers in LAYERS}, "Ratio": f"{many / few:.1f}"}


def first_call(platform: str) -> tuple[float, float]:
    """The seconds and the CPU seconds of a transformer's first call, with tracing. It has 12 layers."""
    placed = OnDevice(transformer_stack(12), jax.devices(platform)[0])
    cpu_before = time.process_time()
    return timing.seconds_of(placed), time.process_time() - cpu_before


def warm_over_cold() -> harness.Row:
    os.environ["JAX_NPU_VERIFY"], pairs = "on", []
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as os.environ["JAX_NPU_CACHE_DIR"]:
            pairs.append([harness.in_new_process(first_call, "npu")[1] for _ in ("cold", "warm")])
    return compared(pairs, "Cold, CPU s", "Warm, CPU s")


def background_over_cpu() -> harness.Row:
    """It is meant for the stand-in driver, whose compiler then takes 20 s."""
    os.environ.update(JAX_NPU_BACKGROUND="on", STAND_IN_COMPILE_MS="20000")
    pairs = []
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as os.environ["JAX_NPU_CACHE_DIR"]:
            pairs.append([harness.in_new_process(first_call, platform)[0] for platform in ("cpu", "npu")])
    return compared(pairs, "JAX on the CPU, s", "jax-npu, s")


def compared(pairs: list[list[float]], *columns: str) -> harness.Row:
    medians = (f"{statistics.median(each):.2f}" for each in zip(*pairs, strict=True))
    return dict(zip(columns, medians, strict=True), Ratio=f"{statistics.median(b / a for a, b in pairs):.2f}")


def main() -> None:
    parser = harness.parser_of(__doc__, WORKLOADS)
    parser.add_argument("--layers", action="store_true", help="the table of layers (default: if no workload is named)")
    parser.add_argument("--checked", action="store_true", help="the table of starts with checks on (default: likewise)")
    parser.add_argument("--background", action="store_true", help="only the table of JAX_NPU_BACKGROUND")
    args = parser.parse_args()
    everything = not (args.workloads or args.layers or args.checked or args.background)
    os.environ.pop("JAX_NPU_CACHE_MB", None)

    where = f"jax-npu ran on: {jax.devices('npu')[0].device_kind}"
    where += ", and through JAX_NPU_COMPILER." if os.environ.get("JAX_NPU_COMPILER") else "."
    rows = [cold_and_warm(name) for name in (WORKLOADS if everything else args.workloads)]
    harness.print_table(f"Time to the first result. Warm is a second process, with the first's cache. {where}", rows)
    if everything or args.layers:
        harness.print_table(f"Cold time to the first result of a transformer stack. {where}", [by_depth()])
    if everything or args.checked:
        harness.print_table(f"The first call of 12 layers, with checks on. {where}", [warm_over_cold()])
    if args.background:
        harness.print_table(
            f"The first result of 12 layers, compiled in the background. {where}", [background_over_cpu()]
        )


if __name__ == "__main__":
    main()
