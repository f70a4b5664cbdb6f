"""The pretrained transformers in PyTorch: the modules of Hugging Face's library, wrapped for static shapes."""

from typing import Any

import torch
from torch import nn
from transformers import AutoModel, AutoModelForCausalLM


class SentenceEncoder(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = AutoModel.from_pretrained(name)

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        mask = mask.float()
        # Given the finished bias, the library adds no integer and boolean ops of its own to make one.
        bias = (1 - mask[:, None, None, :]) * torch.finfo(mask.dtype).min
        types = torch.zeros(1, len(ids[0]), dtype=ids.dtype)  # likewise: a constant, where the default is a gather
        x = self.model(input_ids=ids, attention_mask=bias, token_type_ids=types).last_hidden_state
        mean = (x * mask[:, :, None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1e-9)
        return nn.functional.normalize(mean)


class ImageEncoder(nn.Module):
    def __init__(self, name: str, size: int) -> None:
        super().__init__()
        self.model = AutoModel.from_pretrained(name)
        # Resized once, as in JAX, and not in the graph.
        embeddings = self.model.embeddings
        tokens = torch.empty(1, (size // embeddings.patch_size) ** 2 + 1, self.model.config.hidden_size)
        positions = embeddings.interpolate_pos_encoding(tokens, size, size).detach()
        embeddings.interpolate_pos_encoding = lambda *_: positions

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return self.model(image).last_hidden_state


class AppendingCache:
    """What an attention layer needs of a cache. Keeps the new rows, for the caller to store."""

    def __init__(self, past: tuple[torch.Tensor, ...]) -> None:
        self.past = past
        self.new: list[torch.Tensor] = []

    def update(self, k: torch.Tensor, v: torch.Tensor, layer: int, *_: Any, **__: Any) -> tuple[torch.Tensor, ...]:
        self.new += [k, v]
        return torch.cat([self.past[2 * layer], k], dim=2), torch.cat([self.past[2 * layer + 1], v], dim=2)


def bias_of_a_step(position: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    rows = torch.tensor([*range(len(keys[0, 0])), -1], dtype=position.dtype)  # The new row is always seen.
    return torch.where(rows < position, 0.0, torch.finfo(torch.float32).min)[None, None, None]


class DecodeStep(nn.Module):
    """GPT-2's step over a static cache, with no scatter and no cache among the results.

    `past` is each layer's keys and values, (batch, heads, positions - 1, head size). The new row goes after them,
    whatever its position, so attention spans as many rows as in JAX. Returns the logits and the new rows.
    """

    def __init__(self, name: str, returns_cache: bool = False) -> None:
        """With `returns_cache`, the results have all the rows, as those of an exported step do."""
        super().__init__()
        self.cache = GrowingCache if returns_cache else AppendingCache
        # The same function as GPT-2's own GELU, but one op.
        self.model = AutoModelForCausalLM.from_pretrained(name, activation_function="gelu_pytorch_tanh")

    def forward(self, token: torch.Tensor, position: torch.Tensor, *past: torch.Tensor) -> tuple[torch.Tensor, ...]:
        body, cache = self.model.transformer, self.cache(past)
        bias = bias_of_a_step(position, past[0])
        x = (body.wte(token) + body.wpe(position))[:, None]
        for block in body.h:
            x = block(x, cache, attention_mask=bias)
        return self.model.lm_head(body.ln_f(x[:, 0])), *cache.new


class LlamaStep(nn.Module):
    """A Llama's step over a static cache, in the form of `DecodeStep`."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def forward(self, token: torch.Tensor, position: torch.Tensor, *past: torch.Tensor) -> tuple[torch.Tensor, ...]:
        body, cache = self.model.model, AppendingCache(past)
        x, bias = body.embed_tokens(token)[:, None], bias_of_a_step(position, past[0])
        rotation = body.rotary_emb(x, position[None])
        for layer in body.layers:
            x = layer(x, bias, None, cache, position_embeddings=rotation)
        return self.model.lm_head(body.norm(x[:, 0])), *cache.new


class LlamaLogits(nn.Module):
    """The logits of a whole sequence, from its embeddings."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        body = self.model.model
        rotation = body.rotary_emb(x, torch.arange(len(x[0]))[None])
        for layer in body.layers:
            x = layer(x, position_embeddings=rotation)  # Without a mask, attention is causal.
        return self.model.lm_head(body.norm(x))


class SpeechEncoder(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = AutoModel.from_pretrained(name).encoder

    def forward(self, mel: torch.Tensor) -> torch.Tensor:
        return self.model(mel).last_hidden_state


class GrowingCache(AppendingCache):
    """Keeps each layer's keys and values with the new rows after them."""

    def update(self, k: torch.Tensor, v: torch.Tensor, layer: int, *_: Any, **__: Any) -> tuple[torch.Tensor, ...]:
        self.new += [torch.cat([self.past[2 * layer], k], dim=2), torch.cat([self.past[2 * layer + 1], v], dim=2)]
        return tuple(self.new[-2:])


class LlamaOfAnyLength(nn.Module):
    """A Llama as optimum-intel exports it: any number of tokens, after a cache that grows. Returns logits and cache.

    It takes the tokens' embeddings, since Intel's estimate would charge a look-up for its whole table.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(
        self, x: torch.Tensor, mask: torch.Tensor, positions: torch.Tensor, *past: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        body, cache = self.model.model, GrowingCache(past)
        new, old = x.shape[1], past[0].shape[2]
        rows = torch.arange(old + new)[None, None, None]
        is_earlier = rows <= (torch.arange(new) + old)[None, None, :, None]
        bias = torch.where(is_earlier & mask.bool()[:, None, None], 0.0, torch.finfo(torch.float16).min)
        rotation = body.rotary_emb(x, positions)
        for layer in body.layers:
            x = layer(x, bias, None, cache, position_embeddings=rotation)
        return self.model.lm_head(body.norm(x)), *cache.new
