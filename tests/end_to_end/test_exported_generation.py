"""SmolLM2's step, exported in int8, generates the emulator's text without JAX. `make test-models` runs it whole."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tokenizers import Tokenizer

import jax_npu
from jax_npu.compiler.emit.openvino_import import ov
from models import llama
from support import WHOLE_MODELS, counting, on_npu, run_python, with_few_words

PROMPT = "<|im_start|>user\nWhy is the sky blue?<|im_end|>\n<|im_start|>assistant\n"
POSITIONS = 48 if WHOLE_MODELS else 24

APPLICATION = """
    import json, os, sys
    import numpy as np
    import openvino as ov

    model = ov.Core().compile_model(os.environ["MODEL"], "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    request, ids = model.create_infer_request(), json.loads(os.environ["IDS"])
    caches = [port.any_name for port in model.inputs if port.any_name.startswith("cache.")]
    for name in caches:
        request.get_tensor(name).data[...] = 0
    for position in range(request.get_tensor(caches[0]).shape[1]):
        request.infer({"token": np.int32([[ids[position]]]), "position": np.int32(position)})
        for name in caches:
            request.get_tensor(name.replace("cache", "cache_out")).copy_to(request.get_tensor(name))
        if position == len(ids) - 1:
            ids.append(int(request.get_tensor("next").data[0]))
    assert "jax" not in sys.modules
    print(json.dumps(ids))
"""


def decode(params, cache, token, position):
    logits, cache = llama.step(params, cache, token, position)
    return {"next": logits.argmax(-1), "cache": cache}


def on_the_emulator(params, cache, prompt):
    step, ids, cache = jax.jit(decode, donate_argnums=1), [*prompt], on_npu(cache)
    for position in range(POSITIONS):
        result = step(params, cache, np.int32([[ids[position]]]), np.int32(position))
        cache = result["cache"]
        if position == len(ids) - 1:
            ids.append(int(result["next"][0]))
    return ids


@pytest.mark.emulator
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16] if WHOLE_MODELS else [jnp.float32])
def test_greedy_text(dtype, tmp_path):
    params, tokenizer = llama.load(), Tokenizer.from_file(str(llama.fetch(llama.NAME, "tokenizer.json")))
    params["embed_tokens"], prompt = with_few_words(params["embed_tokens"], tokenizer.encode(PROMPT).ids)
    if not WHOLE_MODELS:
        params["layers"] = {index: params["layers"][index] for index in "01"}
    params = jax_npu.freeze(jax.tree.map(lambda leaf: leaf.astype(dtype), params), compress="int8")
    cache = jax.device_get(llama.empty_cache(params, POSITIONS))

    model = jax_npu.to_openvino(decode, params, cache, prompt[None, :1], np.int32(0))
    assert model.get_rt_info(["jax_npu", "weights"]).astype(str) == "int8"
    ov.save_model(model, tmp_path / "step.xml")
    process = run_python(APPLICATION, MODEL=tmp_path / "step.xml", IDS=prompt.tolist())
    assert process.returncode == 0, process.stderr

    with counting() as grown:
        expected = on_the_emulator(params, cache, prompt.tolist())
    assert grown["device_flops"] and not grown["host_fallbacks"]
    assert len(set(expected[len(prompt) :])) > 2
    assert json.loads(process.stdout) == expected, tokenizer.decode(expected)
