"""NPUW, Intel's own pipeline for language models: builds the stateful model that it takes, and gets its estimates."""

import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

from billion import POSITIONS, PROMPT
from jax_npu.compiler.emit.openvino_import import opset, ov
from jax_npu.config import Options
from jax_npu.runtime.device.worker import offline_properties
from jax_npu.target import TILES

# Without a device, NPUW cannot ask the compiler what it supports. So these are spelled out, for its fastest form:
# integer weights that the compiler widens itself, and one piece for all layers.
_SETTINGS = {
    "NPU_USE_NPUW": "YES",
    "NPUW_LLM": "YES",
    "NPUW_DEVICES": "NPU",
    "NPUW_LLM_MAX_PROMPT_LEN": str(PROMPT),
    "NPUW_LLM_MIN_RESPONSE_LEN": str(POSITIONS - PROMPT),
    "NPUW_LLM_GENERATE_HINT": "BEST_PERF",
    "NPUW_DQ": "YES",
    "NPUW_DQ_FULL": "NO",
    "NPU_COMPILER_DYNAMIC_QUANTIZATION": "YES",
    "NPUW_DCOFF_TYPE": "",
    "NPUW_DCOFF_SCALE": "NO",
    "LOG_LEVEL": "LOG_INFO",
}
_COMPILE = "import json, sys, openvino; openvino.Core().compile_model(sys.argv[1], 'NPU', json.loads(sys.argv[2]))"


def stateful_model(llama: Any) -> Any:
    """Of a LlamaForCausalLM of Transformers, with the ports and the states that optimum-intel gives it."""
    import torch
    from openvino._offline_transformations import apply_make_stateful_transformation

    from torch_transformers import LlamaOfAnyLength

    heads, size = llama.config.num_key_value_heads, llama.config.head_dim
    parts = [f"{layer}.{kind}" for layer in range(llama.config.num_hidden_layers) for kind in ("key", "value")]
    states = {f"past_key_values.{part}": f"present.{part}" for part in parts}
    width, old, new = llama.config.hidden_size, 3, 4  # The example's lengths: the model takes any.
    mask, positions = (torch.ones(2, length, dtype=torch.int64) for length in (old + new, new))
    example = torch.zeros(2, new, width), mask, positions, *(torch.zeros(2, heads, old, size) for _ in states)
    shapes = [[-1, -1, width], [-1, -1], [-1, -1]] + [[-1, heads, -1, size]] * len(states)
    with torch.no_grad():
        model = ov.convert_model(LlamaOfAnyLength(llama).eval(), example_input=example, input=shapes)
    model.add_parameters([beams := opset.parameter([-1], np.int32)])
    names = ["inputs_embeds", "attention_mask", "position_ids", *states, "beam_idx", "logits", *states.values()]
    for port, name in zip([*model.inputs, *model.outputs], names, strict=True):
        port.tensor.set_names({name})
    for past in map(model.input, states):  # Beam search reorders the cache before each step.
        readers, reordered = past.get_target_inputs(), opset.gather(past, beams, 0)
        for reader in readers:
            reader.replace_source_output(reordered.output(0))
    apply_make_stateful_transformation(model, states)
    batch = opset.gather(opset.shape_of(model.input("inputs_embeds")), [0], 0)
    empty = opset.concat([batch, np.int64([heads, 0, size])], 0)
    for op in model.get_ops():
        if op.get_type_name() == "ReadValue":
            op.set_arguments([opset.broadcast(np.float32(0), empty)])
    model.validate_nodes_and_infer_types()
    return model


def launches(xml: Path, platform: str) -> dict[str, list[float]]:
    """The estimated microseconds of each launch, for "token" and "prompt". One that does not compile is left out."""
    pieces = _estimates(xml, platform, {})
    if len(pieces) == 3:
        token, prompt, head = pieces
        return {"token": [token, head], "prompt": [prompt, head]}
    # The prompt failed, as it does on 3720, so NPUW never got to the head. This makes the head a part of the token.
    return {"token": _estimates(xml, platform, {"NPUW_LLM_SHARED_HEAD": "NO"})[:1]}


def _estimates(xml: Path, platform: str, settings: dict[str, str]) -> list[float]:
    """Of each piece, in the order of their compiles. It cannot use the worker, since NPUW exports no blob offline."""
    options = Options()
    prompt = {"++NPUW_LLM_PREFILL_CONFIG": f"{{NPU_TILES:{TILES[platform].most},NPUW_ONLINE_PIPELINE:NONE}}"}
    properties = _SETTINGS | prompt | settings | offline_properties(platform, options)
    command = [*(options.compiler or [sys.executable]), "-c", _COMPILE, str(xml), json.dumps(properties)]
    log = subprocess.run(command, input="", capture_output=True, text=True, errors="replace", check=False)
    if not (found := re.findall(r"Estimated inference latency\W+([\d.e+]+) *us", log.stdout + log.stderr)):
        raise SystemExit(f"NPUW gave no estimate on {platform}:\n{log.stderr}")
    return [float(each) for each in found]
