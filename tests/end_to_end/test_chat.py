"""`make chat`, on a tiny random model. `make test-models` adds SmolLM2, and comparisons with Transformers."""

import io
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import transformers
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import chat
from models import llama
from support import assert_close, counting, normal, on_cpu, on_npu

IS_WHOLE = bool(os.environ.get("JAX_NPU_TEST_WHOLE_MODELS"))
END = 256
SETTINGS = {
    "model_type": "llama",
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "max_position_embeddings": 256,
}
TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<end>{% endfor %}a:"
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


def write_json(path, contents):
    path.write_text(json.dumps(contents))


@pytest.fixture
def folder(tmp_path):
    """A checkpoint in two shards, with a token for each byte. It says only letters, so a reply has no early end."""
    folder = tmp_path / "my 'modèle' $HOME"
    folder.mkdir()
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", {"chat_template": TEMPLATE, "eos_token": "<end>"})
    write_json(folder / "config.json", SETTINGS)

    head = normal(END + 1, 64)
    head[[not (letter.isascii() and letter.isalpha()) for letter in [*alphabet, "<end>"]]] = 0
    ends = {"model.embed_tokens.weight": normal(END + 1, 64, seed=1), "lm_head.weight": head}
    layers = {"model.norm.weight": np.ones(64, np.float32)}
    shapes = {f"self_attn.{name}": (size, 64) for name, size in {"q": 64, "k": 32, "v": 32, "o": 64}.items()}
    shapes |= {"mlp.gate": (128, 64), "mlp.up": (128, 64), "mlp.down": (64, 128)}
    for index in range(2):
        for name, shape in shapes.items():
            layers[f"model.layers.{index}.{name}_proj.weight"] = normal(*shape, seed=len(layers), scale=0.15)
        for name in ("input", "post_attention"):
            layers[f"model.layers.{index}.{name}_layernorm.weight"] = np.ones(64, np.float32)
    shards = {"a.safetensors": ends, "b.safetensors": layers}
    for file, tensors in shards.items():
        save_file(tensors, folder / file)
    weight_map = {name: file for file, tensors in shards.items() for name in tensors}
    write_json(folder / "model.safetensors.index.json", {"weight_map": weight_map})
    return folder


@pytest.fixture
def run(monkeypatch, capsys):
    """Gives the program's standard output and standard error, and what `stats()` counted."""

    def run(model, typed, options):
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        with counting() as grown:
            chat.main(["--model", str(model), *options.split()])
        return *capsys.readouterr(), grown

    return run


def greedy_on_the_cpu(folder, text, count):
    """Without a cache, chunks or a template."""
    tokenizer, params = Tokenizer.from_file(str(folder / "tokenizer.json")), llama.load(str(folder))
    ids = tokenizer.encode(text).ids
    for _ in range(count):
        logits = on_cpu(llama.logits, params, np.int32([ids + [0] * (128 - len(ids))]))
        ids.append(int(np.asarray(logits)[0, len(ids) - 1].argmax()))
    return tokenizer.decode(ids[-count:])


@pytest.mark.emulator
def test_two_turns_keep_the_cache_and_compile_twice(folder, run, npu):
    long = "A prompt of three chunks: 'é' $HOME"
    out, err, grown = run(folder, f"{long}\n\nAnd?\n", "--temperature 0 --tokens 6 --chunk 16 --context 128")
    assert (grown["device_compiles"], grown["host_fallbacks"]) == (2, 0)
    assert grown["region_calls"] == 2 + (3 + 5) + (1 + 5)  # The warm-up, and each turn's chunks and tokens.
    first, second = out.splitlines()
    assert first == greedy_on_the_cpu(folder, f"u:{long}<end>a:", 6)
    assert second == greedy_on_the_cpu(folder, f"u:{long}<end>a:{first}<end>u:And?<end>a:", 6)
    assert err.count(f"tokens a second on {npu.device_kind}") == 2 and "Loading" in err and "Compiling" in err


@pytest.mark.emulator
def test_a_full_context_is_reported(folder, run):
    fits, too_long = "thirty-three letters and spaces..", "x" * 40  # The last chunk of the first would pass the end.
    out, err, grown = run(
        folder, f"{fits}\n{too_long}\nHi\n{fits}\n", "--temperature 0 --tokens 8 --chunk 16 --context 44"
    )
    assert (grown["device_compiles"], grown["host_fallbacks"]) == (2, 0)
    cut = greedy_on_the_cpu(folder, f"u:{fits}<end>a:", 44 - 38)
    assert out.splitlines() == [cut, greedy_on_the_cpu(folder, "u:Hi<end>a:", 8), cut]
    notes = re.findall(r"The context of 44 tokens is full.*?(reply ends|left out|message starts)", err)
    assert notes == ["reply ends", "left out", "message starts", "reply ends"]


@pytest.mark.emulator
def test_any_of_the_models_end_tokens_ends_a_reply(folder, run):
    text = greedy_on_the_cpu(folder, "u:Hi<end>a:", 4)
    stop = Tokenizer.from_file(str(folder / "tokenizer.json")).token_to_id(text[-1])
    write_json(folder / "generation_config.json", {"eos_token_id": [END, stop]})
    assert run(folder, "Hi\n", "--temperature 0")[0] == text.partition(text[-1])[0] + "\n"


@pytest.mark.parametrize("compress", ["int8", "int4", "nf4"])
def test_compressed_weights_reach_the_device(folder, run, compress, monkeypatch, tmp_path):
    monkeypatch.setenv("JAX_NPU_DUMP_DIR", str(tmp_path / "dump"))
    out, _, grown = run(folder, "Hi\n", f"--compress {compress} --tokens 4 --chunk 16")
    assert (grown["region_calls"], grown["host_fallbacks"]) == (6, 0)
    regions = [path.read_text() for path in (tmp_path / "dump").rglob("*.xml")]
    kind = compress.replace("int", "i")
    assert len(regions) == 2 and all(re.search(f'element_type="{kind}"', text) for text in regions)
    assert len(out.strip()) == 4


def test_ctrl_c_ends_it_cleanly(folder, run, monkeypatch):
    def interrupt(params, cache, *_):
        raise KeyboardInterrupt

    monkeypatch.setattr(llama, "step", interrupt)
    assert run(folder, "Hi\n", "")[0] == ""


def test_sampling_follows_the_temperature_among_the_top_k():
    logits, sample = np.log([1.0, 3.0, 0.9, 2.0]), chat.sampler(0.5, 3, seed=0)
    shares = np.bincount([sample(logits) for _ in range(4000)]) / 4000
    assert shares[2] == 0
    np.testing.assert_allclose(shares, np.array([1, 9, 0, 4]) / 14, atol=0.03)
    assert chat.sampler(0, 3, None)(logits) == chat.sampler(9, 1, None)(logits) == 1
    assert chat.sampler(1, 100, None)(logits) in range(4)


@pytest.mark.parametrize(
    ("options", "files", "message"),
    [
        ("--temperature -1", {}, "--temperature must be 0 or more"),
        ("--top-k 0", {}, "--top-k must be 1 or more"),
        ("--compress int3", {}, "int8, int4 or nf4"),
        ("--context 257", {}, "more than its 256 positions"),
        ("--model ./no/such/folder", {}, "neither a folder nor a model"),
        ("", {"config.json": None}, "config.json"),
        ("", {"config.json": {"model_type": "gpt2"}}, "architecture 'gpt2' is not implemented"),
        ("", {"config.json": SETTINGS | {"rope_scaling": {"type": "yarn"}}}, "scaling 'yarn' is not implemented"),
        ("", {"config.json": SETTINGS | {"quantization_config": {"quant_method": "awq"}}}, "'awq' is not implemented"),
        ("", {"config.json": SETTINGS | {"num_hidden_layers": 3}}, "its weights lack model.layers.2"),
        ("", {"tokenizer.json": None}, "tokenizer.json"),
        ("", {"tokenizer_config.json": {}}, "no chat template"),
        ("", {"b.safetensors": None}, "b.safetensors"),
        ("", {"b.safetensors": "damaged"}, "header"),
    ],
)
def test_bad_input_gets_one_line(folder, run, options, files, message):
    for name, contents in files.items():
        (folder / name).unlink()
        if contents is not None:
            write_json(folder / name, contents)
    with pytest.raises(SystemExit, match=f"^error: .*{message}.*$"):
        run(folder, "", options)


@pytest.mark.parametrize(
    ("target", "variable", "before"), [("chat", "MODEL", "--model="), ("transcribe", "AUDIO", "--\n")]
)
def test_make_passes_a_value_as_typed(target, variable, before, tmp_path):
    (tmp_path / "python").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "python").chmod(0o755)
    makefile, value = Path(__file__).parents[2] / "Makefile", """-it's  "my" $HOME $(PWD) `pwd`, #1"""
    command = ["make", "-sf", makefile, "-o", "v/installed", "-o", f"v/{target}.group", "VENV=v", "BIN=."]
    command += [f"PYTHON={sys.executable}", target, f"{variable}={value}"]
    printed = subprocess.check_output(command, cwd=tmp_path, env={"PATH": os.environ["PATH"]}, text=True)
    assert printed == f"examples/{target}.py\n{before}{value}\n"


def test_both_generations_of_transformers_write_the_same_settings():
    old = llama.read_config(SETTINGS | {"rope_theta": 5e5, "rope_scaling": LLAMA3})
    assert old == llama.read_config(SETTINGS | {"rope_parameters": LLAMA3 | {"rope_theta": 5e5}})
    assert (old.rotary_base, old.rotary_factor, old.rotary_band) == (5e5, 8, (8, 32))


def test_a_padded_chunk_sees_a_sliding_window(folder):
    write_json(folder / "config.json", SETTINGS | {"model_type": "mistral", "sliding_window": 5})
    params, ids = llama.load(str(folder)), list(range(40, 61))
    with counting() as grown:
        actual = chat.Model(on_npu(params), 32, 8).read(ids)
    assert (grown["region_calls"], grown["host_fallbacks"]) == (3, 0)
    # Through two layers, the last token sees the last nine.
    assert_close(actual, np.asarray(on_cpu(llama.logits, params, np.int32([ids[-9:]])))[0, -1])


class TestWholeModels:
    __test__ = IS_WHOLE
    question = "Tell me a long story about a lighthouse keeper."

    @pytest.mark.emulator
    def test_greedy_text_in_f32_equals_transformers(self, run, cost_model):
        out, _, grown = run(llama.NAME, self.question, "--float32 --temperature 0 --tokens 64")
        assert (grown["region_calls"], grown["device_compiles"], grown["host_fallbacks"]) == (2 + 64, 2, 0)
        tokenizer = transformers.AutoTokenizer.from_pretrained(llama.NAME)
        messages = [{"role": "user", "content": self.question}]
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
        model = transformers.AutoModelForCausalLM.from_pretrained(llama.NAME, dtype="float32")
        expected = model.generate(**inputs, do_sample=False, max_new_tokens=64)[0, inputs["input_ids"].shape[1] :]
        assert len(expected) == 64 and out == tokenizer.decode(expected) + "\n"

    def test_half_precision_stays_on_the_device(self, run, cost_model, monkeypatch):
        monkeypatch.setenv("JAX_NPU_DEVICE", "emulator-fp16")
        typed = f"What is the capital of France?\n{self.question}\n"
        out, err, grown = run(llama.NAME, typed, "--temperature 0 --tokens 64")
        assert (grown["device_compiles"], grown["host_fallbacks"]) == (2, 0) and grown["region_calls"] > 64
        assert "Paris" in out and "[64 tokens" in err

    @pytest.mark.emulator
    @pytest.mark.parametrize(
        ("architecture", "settings"),
        [
            ("llama", {"rope_scaling": LLAMA3, "rope_theta": 500.0, "tie_word_embeddings": True, "head_dim": 32}),
            ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}, "num_key_value_heads": 1}),
            ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4, "rms_norm_eps": 0.01}),
            ("mistral", {"sliding_window": 5}),
            ("qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
            ("qwen3", {"head_dim": 32}),
        ],
    )
    def test_the_family_equals_transformers(self, architecture, settings, tmp_path):
        import torch

        torch.manual_seed(0)
        settings = SETTINGS | {"model_type": architecture, "vocab_size": 99, "intermediate_size": 96} | settings
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**settings))
        for weight in model.requires_grad_(False).parameters():
            weight += 0.15 * torch.randn_like(weight)
        model.save_pretrained(tmp_path, max_shard_size="100KB")
        ids = torch.randint(99, (1, 21))
        params, expected = llama.load(str(tmp_path), on_npu), model(ids).logits.numpy()
        with counting() as grown:
            whole = jax.jit(llama.logits)(params, ids.int().numpy())
            chunked = chat.Model(params, 32, 8)
            steps = chunked.read(ids[0, :-1].tolist()), chunked.append(int(ids[0, -1]))
        assert (grown["region_calls"], grown["host_fallbacks"]) == (5, 0)
        assert_close((whole, np.stack(steps)), (expected, expected[0, -2:]))


def test_replies_are_utf_8_when_they_are_redirected(monkeypatch):
    monkeypatch.setattr("sys.stdout", stdout := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    monkeypatch.setattr(chat, "converse", lambda _: print("世界", end="", flush=True))
    chat.main([])
    assert stdout.buffer.getvalue().decode() == "世界"
