"""Prints the time to the first result: cold, with the disk cache warm, and with ten times the layers.

Each is timed once, in a new process, from weights in NumPy arrays. Importing JAX and reading the weights do not count.
"""

import os
import tempfile

import jax

import harness
import jax_npu
import timing
from workloads import WORKLOADS, OnDevice, transformer_stack, warm_up

LAYERS = (4, 40)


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


def main() -> None:
    parser = harness.parser_of(__doc__, WORKLOADS)
    parser.add_argument("--layers", action="store_true", help="the table of layers (default: if no workload is named)")
    args = parser.parse_args()
    everything = not (args.workloads or args.layers)
    os.environ.pop("JAX_NPU_CACHE_MB", None)

    where = f"jax-npu ran on: {jax.devices('npu')[0].device_kind}"
    where += ", and through JAX_NPU_COMPILER." if os.environ.get("JAX_NPU_COMPILER") else "."
    rows = [cold_and_warm(name) for name in (WORKLOADS if everything else args.workloads)]
    harness.print_table(f"Time to the first result. Warm is a second process, with the first's cache. {where}", rows)
    if everything or args.layers:
        harness.print_table(f"Cold time to the first result of a transformer stack. {where}", [by_depth()])


if __name__ == "__main__":
    main()
