from itertools import islice

import numpy as np
import torch
from transformers import AutoTokenizer

import manual
from support import PORT_BYTES, assert_close, counting


def test_an_encoder_is_one_launch_and_agrees_with_pytorch(cost_model, caplog):
    recipe = manual.run("PyTorch, through torchax")
    tokenizer = AutoTokenizer.from_pretrained(recipe.model.name_or_path)
    batch = tokenizer(["A cat sat on the mat, and then it left.", "Hello."], padding=True, return_tensors="pt")
    ids, mask = (batch[name].numpy().astype(np.int32) for name in ("input_ids", "attention_mask"))
    actual = manual.in_one_launch(lambda: recipe.encode(recipe.weights, ids, mask), caplog)
    with torch.no_grad():
        assert_close(actual, recipe.model(**batch).last_hidden_state.numpy())


def test_a_token_is_one_launch_and_the_text_is_pytorchs(cost_model):
    recipe = manual.run("A PyTorch language model")
    ids = AutoTokenizer.from_pretrained(recipe.model.name_or_path)("Once upon a time, there").input_ids
    tokens = recipe.generate(ids)
    with counting() as first:
        actual = list(islice(tokens, 4))
    with counting() as later:
        actual += islice(tokens, 12)
    assert (later["region_calls"], later["device_compiles"]) == (12, 0)
    assert (first["host_fallbacks"], later["host_fallbacks"]) == (0, 0)
    assert later["bytes_copied"] < 12 * PORT_BYTES * 2 * recipe.config.vocab_size
    expected = recipe.model.generate(torch.tensor([ids]), max_new_tokens=16, do_sample=False)
    assert actual == expected[0, len(ids) :].tolist()
