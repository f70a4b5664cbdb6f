"""Compares `bucket` with padding by hand, on MiniLM: Intel's estimates, and the emulator's time of a warm call.

The estimates are not timings. Without an NPU, set JAX_NPU_COMPILER as docs/compiling.md shows.
"""

import argparse
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import harness
import jax_npu
import timing
from estimates import over_all_calls
from workloads import minilm

SIZES = {"b": (1, 8), "t": (32, 128, 512)}


def without_a_mask(params: Any, ids: jax.Array) -> jax.Array:
    return minilm.embed(params, ids, jnp.ones_like(ids))


def tokens(batch: int, length: int) -> np.ndarray:
    return np.random.default_rng(0).integers(1000, 20_000, (batch, length), np.int32)


def by_hand(ids: np.ndarray, shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    padded, mask = np.zeros((2, *shape), np.int32)
    real = tuple(map(slice, ids.shape))
    padded[real], mask[real] = ids, 1
    return padded, mask


def estimates(params: Any) -> list[harness.Row]:
    bucketed, rows = jax_npu.bucket(without_a_mask, (None, "b, t"), SIZES), []
    for true, shape in ((1, 100), (1, 128)), ((5, 20), (8, 32)):
        ours = jax_npu.explain(bucketed, params, tokens(*true))
        theirs = jax_npu.explain(minilm.embed, params, *by_hand(tokens(*true), shape))
        for platform in "3720", "4000", "5010":
            own, other = (over_all_calls(report, platform) for report in (ours, theirs))
            figures = {"bucket, µs": f"{own:.0f}", "By hand, µs": f"{other:.0f}", "Ratio": f"{own / other:.2f}"}
            rows.append({"Bucket": str(shape), "Platform": platform} | figures)
    return rows


def times(params: Any) -> list[harness.Row]:
    bucketed, jitted = jax_npu.bucket(minilm.embed, (None, "b, t", "b, t"), SIZES), jax.jit(minilm.embed)
    ids, mask = tokens(1, 100), np.ones((1, 100), np.int32)
    # Each has weights of its own, since a second function on the same arrays would get them as resident ones.
    copies = jax.device_put(minilm.load(), jax.devices("npu")[0])
    seconds = timing.median_seconds(
        {
            "bucket": lambda: np.asarray(bucketed(params, ids, mask)),
            "By hand": lambda: np.asarray(jitted(copies, *by_hand(ids, (1, 128)))),
        }
    )
    ratio = {"Ratio": f"{seconds['bucket'] / seconds['By hand']:.2f}"}
    return [{f"{name}, ms": f"{1e3 * each:.1f}" for name, each in seconds.items()} | ratio]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["estimates", "times"])
    table = parser.parse_args().table
    os.environ["JAX_NPU_STRICT"] = "1"  # Otherwise the host's work could pass for the device's.
    params = jax.device_put(minilm.load(), jax.devices("npu")[0])
    if table == "estimates":
        harness.print_table("MiniLM: estimates by Intel's compiler, not timings.", estimates(params))
    else:
        harness.print_table("MiniLM on 100 tokens, on the emulator: medians of one interleaved run.", times(params))


if __name__ == "__main__":
    main()
