"""Prints Intel's estimates of whole language models, by jax-npu and by NPUW, the pipeline behind OpenVINO GenAI.

These are estimates, not timings. Without an NPU, set JAX_NPU_COMPILER as docs/compiling.md shows.
"""

import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

import billion
import harness
import intel_route
import jax_npu
import npuw
from estimates import over_all_calls
from jax_npu.compiler.emit.openvino_import import ov
from workloads import llama

LAUNCH = 260  # Microseconds, from Intel's published timings. See docs/performance.md.
MODELS = {"smollm2": "SmolLM2-135M", "billion": "Llama 3.2 1B's shape"}
# On 3720 and 4000 the estimator charges four bits as 16.
PLATFORMS = {"int8": ("3720", "4000", "5010"), "int4": ("5010",)}

Times = dict[tuple[str, str], float]  # Microseconds, by stage and platform.


def ours(model: str, compress: str) -> Times:
    """The token is the cache's last, since NPUW reads the whole cache for any."""
    params = billion.random_weights(compress) if model == "billion" else jax_npu.freeze(llama.load(), compress)
    cache = jax.device_put(llama.empty_cache(params, billion.POSITIONS), jax.devices("npu")[0])
    times = {}
    for stage, tokens, position in (("token", 1, billion.POSITIONS - 1), ("prompt", billion.PROMPT, 0)):
        # With abstract tokens, the report does not run the whole model in f32 to find the error of compression.
        ids = jax.ShapeDtypeStruct((1, tokens), np.int32)
        report = jax_npu.explain(jax.jit(llama.step, donate_argnums=1), params, cache, ids, position)
        launches = sum(region["calls"] for region in report.to_dict()["regions"])
        times |= {(stage, each): over_all_calls(report, each) + LAUNCH * launches for each in PLATFORMS[compress]}
    return times


def in_pytorch(model: str) -> Any:
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    if model == "smollm2":
        return LlamaForCausalLM.from_pretrained(llama.NAME, dtype=torch.float32)
    config = LlamaConfig(
        vocab_size=billion.VOCABULARY,
        hidden_size=billion.WIDTH,
        intermediate_size=billion.HIDDEN,
        num_hidden_layers=billion.LAYERS,
        num_attention_heads=billion.WIDTH // billion.CONFIG.head_size,
        num_key_value_heads=billion.KEY_WIDTH // billion.CONFIG.head_size,
        tie_word_embeddings=True,
    )
    return LlamaForCausalLM(config)


def save_for_npuw(model: str, compress: str, xml: Path) -> None:
    ov.save_model(intel_route.compressed(npuw.stateful_model(in_pytorch(model)), compress), xml)


def theirs(model: str, compress: str) -> Times:
    times = {}
    with tempfile.TemporaryDirectory() as folder:
        harness.in_new_process(save_for_npuw, model, compress, xml := Path(folder, "model.xml"))
        for platform in PLATFORMS[compress]:
            for stage, launches in npuw.launches(xml, platform).items():
                times[stage, platform] = sum(launches) + LAUNCH * len(launches)
    return times


def rows_of(model: str, compress: str) -> list[harness.Row]:
    print(f"Compiling: {MODELS[model]} in {compress}", file=sys.stderr)
    own, other = harness.in_new_process(ours, model, compress), theirs(model, compress)
    return [
        {
            "Model": f"{MODELS[model]} in {compress}",
            "Stage": stage,
            "Platform": platform,
            "jax-npu, estimated ms": f"{own[stage, platform] / 1e3:.2f}",
            "NPUW, estimated ms": f"{other[stage, platform] / 1e3:.2f}" if (stage, platform) in other else "-",
            "Ratio": f"{own[stage, platform] / other[stage, platform]:.2f}" if (stage, platform) in other else "-",
        }
        for stage, platform in own
    ]


def main() -> None:
    models = harness.parser_of(__doc__, MODELS).parse_args().workloads or MODELS
    os.environ["JAX_NPU_STRICT"] = "1"  # Otherwise the host's work could pass for the device's.
    caption = (
        f"A token with {billion.POSITIONS} positions in use, and a prompt's first {billion.PROMPT} tokens. "
        f"Estimates by Intel's compiler, not timings, with {LAUNCH} µs for each launch. "
        "Work on the host is not in them."
    )
    harness.print_table(caption, [row for model in models for each in PLATFORMS for row in rows_of(model, each)])


if __name__ == "__main__":
    main()
