"""Prints what SmolLM2 in bf16 holds and copies with resident arrays, and how soon a second process has its first token.

With the stand-in driver on LD_LIBRARY_PATH and JAX_NPU_DEVICE=npu, the bytes held are the driver's.
"""

import argparse
import ctypes
import os
import tempfile
import time

import jax
import numpy as np
import psutil

import harness
import jax_npu
from workloads import llama


def held() -> int:
    """The stand-in's bytes if it is in use, and else the process's."""
    if os.environ.get("JAX_NPU_DEVICE") != "npu":
        return psutil.Process().memory_info().rss
    count = ctypes.CDLL("libze_loader.so.1").stand_in_count
    count.restype = ctypes.c_long
    return count(b"bytes")


def memory(compress: str | None) -> harness.Row:
    npu, step, before = jax.devices("npu")[0], jax.jit(llama.step, donate_argnums=1), held()
    params = jax_npu.freeze(llama.load(), compress) if compress else jax.device_put(llama.load(), npu)
    cache, sizes = jax.device_put(llama.empty_cache(params, 1024), npu), []
    for tokens in (1, 32, 64, 96):
        _, cache = step(params, cache, np.ones((1, tokens), np.int32), 0)
        sizes.append((held() - before) / sum(leaf.nbytes for leaf in jax.tree.leaves(params)))
    return {"Decode and two prompt lengths": f"{sizes[2]:.2f}", "A further length": f"{sizes[3] - sizes[2]:.2f}"}


def copies() -> harness.Row:
    npu, step = jax.devices("npu")[0], jax.jit(llama.step, donate_argnums=1)
    params = jax.device_put(llama.load(), npu)
    cache, totals = jax.device_put(llama.empty_cache(params, 4096), npu), []
    for position in range(3):
        _, cache = step(params, cache, np.ones((1, 1), np.int32), position)
        totals.append(jax_npu.stats()["bytes_copied"])
    return {"Bytes for a token": f"{totals[2] - totals[1]:,}"}


def first_token(platform: str) -> float:
    """The CPU time of the whole process."""
    params = jax.device_put(llama.load(), device := jax.devices(platform)[0])
    cache = jax.device_put(llama.empty_cache(params, 1024), device)
    jax.block_until_ready(jax.jit(llama.step, donate_argnums=1)(params, cache, np.ones((1, 1), np.int32), 0))
    return time.process_time()


def warm_start() -> harness.Row:
    harness.in_new_process(first_token, "npu")
    pairs = [[harness.in_new_process(first_token, platform) for platform in ("npu", "cpu")] for _ in range(3)]
    ours, theirs = np.median(pairs, 0)
    return {"jax-npu, s": f"{ours:.1f}", "JAX's CPU backend, s": f"{theirs:.1f}", "Ratio": f"{ours / theirs:.2f}"}


TABLES = {
    "memory": ("Memory held at 1024 positions, over the checkpoint.", lambda: harness.in_new_process(memory, None)),
    "int8": ("The same with weights in int8.", lambda: harness.in_new_process(memory, "int8")),
    "copies": ("Copies at 4096 positions.", lambda: harness.in_new_process(copies)),
    "start": ("CPU time to the first token in a second process: the median of three interleaved runs.", warm_start),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=TABLES)
    only = parser.parse_args().only
    os.environ.pop("JAX_NPU_CACHE_MB", None)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["JAX_NPU_CACHE_DIR"] = cache
        for title, measure in [TABLES[only]] if only else TABLES.values():
            harness.print_table(f"{title} jax-npu ran on: {jax.devices('npu')[0].device_kind}.", [measure()])


if __name__ == "__main__":
    main()
