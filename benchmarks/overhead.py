"""Times calls that do next to no work, beside JAX's CPU backend in one interleaved run."""

import os
from collections.abc import Callable

import jax
import numpy as np

import jax_npu
import timing

NPU, CPU = "jax-npu", "JAX CPU"
# The program, and how many regions it has.
PROGRAMS: dict[str, tuple[Callable[..., jax.Array], int]] = {
    "host only": (lambda x, y: x + y, 0),
    "one region": (lambda x, y: x @ y, 1),
}


def on_device(function: Callable[..., jax.Array], platform: str) -> timing.Contender:
    jitted = jax.jit(function)
    x, y = jax.device_put([np.ones((8, 8), np.float32)] * 2, jax.devices(platform)[0])
    return lambda: jitted(x, y).block_until_ready()


def main() -> None:
    os.environ["JAX_NPU_MIN_REGION_FLOPS"] = "0"  # The cost model would keep so small a dot on the host.
    print(f"Medians of warm calls on two 8x8 arrays. {NPU} ran on: {jax.devices('npu')[0].device_kind}.\n")
    print(f"| Program | {NPU}, µs | {CPU}, µs | Over {CPU} |\n|---|---|---|---|")
    for name, (function, regions) in PROGRAMS.items():
        contenders = {NPU: on_device(function, "npu"), CPU: on_device(function, "cpu")}
        seconds = timing.median_seconds(contenders, rounds=200, calls=50, settle_seconds=0.002)
        before = jax_npu.stats()["region_calls"]
        contenders[NPU]()
        if jax_npu.stats()["region_calls"] - before != regions:
            raise SystemExit(f"{name}: the program does not have {regions} regions")
        ratio = timing.ratios(seconds, NPU)[CPU]
        print(f"| {name} | {seconds[NPU] * 1e6:.1f} | {seconds[CPU] * 1e6:.1f} | {ratio:.2f} |")


if __name__ == "__main__":
    main()
