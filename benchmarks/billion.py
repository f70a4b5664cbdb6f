"""A model of Llama 3.2 1B's shape, with random weights: its estimates, its compile times and its peak memory."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import psutil

import harness
import jax_npu
from workloads import llama

LAYERS, WIDTH, HIDDEN, KEY_WIDTH, VOCABULARY = 16, 2048, 8192, 8 * 64, 128256
CONFIG = llama.Config(head_size=64, rotary_base=500_000.0, rotary_factor=32.0, rotary_band=(2048.0, 8192.0))
POSITIONS, PROMPT = 1024, 128
BYTES_A_MICROSECOND = 67.9e3  # Intel's compiler assumes this rate for the memory of platform 4000.
SAMPLE_SECONDS = 0.05


def random_weights(compress: str) -> dict[str, Any]:
    """Each tensor is frozen as soon as it is made, so that the process holds one copy of the checkpoint."""
    random = np.random.default_rng(0)

    def matrix(outputs: int, inputs: int) -> dict[str, Any]:
        weight = np.empty((outputs, inputs), jnp.bfloat16)
        for rows in np.array_split(weight, 64):
            rows[...] = 0.02 * random.standard_normal(rows.shape, np.float32)
        return jax_npu.freeze({"weight": weight}, compress)

    def norm() -> dict[str, Any]:
        return jax_npu.freeze({"weight": random.uniform(0.5, 1.5, WIDTH).astype(jnp.bfloat16)}, compress)

    def layer() -> dict[str, Any]:
        widths = {"q_proj": WIDTH, "k_proj": KEY_WIDTH, "v_proj": KEY_WIDTH, "o_proj": WIDTH}
        shapes = {"gate_proj": (HIDDEN, WIDTH), "up_proj": (HIDDEN, WIDTH), "down_proj": (WIDTH, HIDDEN)}
        return {
            "input_layernorm": norm(),
            "self_attn": {name: matrix(width, WIDTH) for name, width in widths.items()},
            "post_attention_layernorm": norm(),
            "mlp": {name: matrix(*shape) for name, shape in shapes.items()},
        }

    return {
        "config": CONFIG,
        "embed_tokens": matrix(VOCABULARY, WIDTH),
        "layers": {str(index): layer() for index in range(LAYERS)},
        "norm": norm(),
    }


def token_estimates(compress: str, platforms: tuple[str, ...]) -> tuple[int, list[float]]:
    """The bytes that a token must read, and its estimate in microseconds on each platform."""
    params = random_weights(compress)
    cache = jax.device_put(llama.empty_cache(params, POSITIONS), jax.devices("npu")[0])
    # With an abstract token, the report does not run the whole model in f32 to find the error of compression.
    token = jax.ShapeDtypeStruct((1, 1), np.int32)
    report = jax_npu.explain(jax.jit(llama.step, donate_argnums=1), params, cache, token, POSITIONS - 1)
    weights = sum(region["weight_bytes"] for region in report.to_dict()["regions"])
    cache_in_f16 = sum(2 * leaf.size for leaf in jax.tree.leaves(cache))
    return weights + cache_in_f16, [sum(report.estimate(platform).values()) for platform in platforms]


def estimates() -> list[harness.Row]:
    size, (int8, int8_on_5010) = harness.in_new_process(token_estimates, "int8", ("4000", "5010"))
    _, (int4_on_5010,) = harness.in_new_process(token_estimates, "int4", ("5010",))
    limit = size / BYTES_A_MICROSECOND
    pairs = {
        "int8 on 4000, over its bytes at 67.9 GB/s": (int8, limit),
        "int4 over int8, on 5010": (int4_on_5010, int8_on_5010),
    }
    return [
        {"A token": name, "Estimated ms": f"{a / 1e3:.1f}", "Over, ms": f"{b / 1e3:.1f}", "Ratio": f"{a / b:.2f}"}
        for name, (a, b) in pairs.items()
    ]


def generate() -> tuple[str, int, dict[str, tuple[float, float]]]:
    """Runs a prefill and some tokens. Returns the device's kind, the checkpoint's bytes, and the span of each stage."""
    npu, params, step = jax.devices("npu")[0], random_weights("int8"), jax.jit(llama.step, donate_argnums=1)
    cache, stages = jax.device_put(llama.empty_cache(params, POSITIONS), npu), {}
    ids, position = np.random.default_rng(0).integers(0, VOCABULARY, (1, PROMPT), np.int32), 0
    for stage, steps in {f"Up to the first token, of a prompt of {PROMPT}": 1, "Four more tokens": 4}.items():
        start = time.monotonic()
        for _ in range(steps):
            logits, cache = step(params, cache, ids, position)
            ids, position = np.asarray(logits).argmax(-1, keepdims=True).astype(np.int32), position + ids.shape[1]
        stages[stage] = start, time.monotonic()
    return npu.device_kind, sum(leaf.nbytes for leaf in jax.tree.leaves(params)), stages


class Sample(NamedTuple):
    time: float
    resident: int
    compiler_seconds: float  # The CPU time of all compilers so far.


def sample(compilers: dict[psutil.Process, float]) -> Sample:
    """Of this process's descendants: the one that runs the model, and its compilers, whose CPU times it notes."""
    family, resident = psutil.Process().children(recursive=True), 0
    children = psutil.Process().children()
    for process in family:
        with suppress(psutil.Error):
            resident += process.memory_info().rss
            if process not in children:
                compilers[process] = sum(process.cpu_times()[:2])
    return Sample(time.monotonic(), resident, sum(compilers.values()))


def run() -> list[harness.Row]:
    # The samples are taken from outside, since a thread of the measured process would wait for its GIL.
    compilers: dict[psutil.Process, float] = {}
    with ThreadPoolExecutor(1) as pool:
        future, samples = pool.submit(harness.in_new_process, generate), []
        while not future.done():
            samples.append(sample(compilers))
            time.sleep(SAMPLE_SECONDS)
    device, checkpoint, stages = future.result()

    def row(stage: str, start: float, end: float) -> harness.Row:
        within = [each for each in samples if start <= each.time <= end]
        return {
            "Stage": stage,
            "Ran on": device,
            "Wall time, s": f"{end - start:.0f}",
            "CPU time of Intel's compiler, s": f"{within[-1].compiler_seconds - within[0].compiler_seconds:.0f}",
            "Peak memory over the bf16 checkpoint": f"{max(each.resident for each in within) / checkpoint:.2f}",
        }

    stages["The whole process"] = samples[0].time, samples[-1].time
    return [row(stage, *span) for stage, span in stages.items()]
