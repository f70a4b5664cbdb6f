"""The Flax models of Transformers and diffusers."""

from typing import Any

import jax

from zoo.catalogue import Input, Model, entry, floats, from_init, images, integers, padding_mask, random_weights

_SIZES = {"hidden_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 1024}
_TEXT = integers(1, 64), padding_mask(1, 64)


def _transformer(name: str, *inputs: Input, **settings: Any) -> Model:
    import transformers

    kind = getattr(transformers, name)
    model = kind(kind.config_class(**settings), _do_init=False)

    def apply(weights: Any, *arrays: jax.Array) -> jax.Array:
        return model(*arrays, params=weights)[0]

    return Model(apply, random_weights(model.params_shape_tree), inputs)


@entry("Transformers")
def bert() -> Model:
    return _transformer("FlaxBertForMaskedLM", *_TEXT, vocab_size=1000, **_SIZES)


@entry("Transformers")
def roformer() -> Model:
    return _transformer("FlaxRoFormerModel", *_TEXT, vocab_size=1000, **_SIZES)


@entry("Transformers")
def gpt2() -> Model:
    return _transformer("FlaxGPT2LMHeadModel", *_TEXT, vocab_size=1000, n_embd=256, n_layer=2, n_head=4)


@entry("Transformers")
def llama() -> Model:
    settings = {"vocab_size": 1000, "num_key_value_heads": 2, "max_position_embeddings": 128}
    return _transformer("FlaxLlamaForCausalLM", *_TEXT, **settings, **_SIZES)


@entry("Transformers")
def bloom() -> Model:
    return _transformer("FlaxBloomForCausalLM", *_TEXT, vocab_size=1000, hidden_size=256, n_layer=2, n_head=4)


@entry("Transformers")
def vit() -> Model:
    return _transformer("FlaxViTForImageClassification", images(1, 128, True), image_size=128, num_labels=100, **_SIZES)


@entry("Transformers")
def beit() -> Model:
    return _transformer(
        "FlaxBeitModel", images(1, 128, True), image_size=128, use_relative_position_bias=True, **_SIZES
    )


@entry("Transformers")
def clip() -> Model:
    return _transformer(
        "FlaxCLIPModel",
        integers(4, 16),
        images(4, 128, True),
        text_config={"vocab_size": 1000, "eos_token_id": 2, **_SIZES},
        vision_config={"image_size": 128, **_SIZES},
    )


@entry("Transformers")
def whisper() -> Model:
    sizes = {"layers": 2, "attention_heads": 4, "ffn_dim": 1024}
    settings = {f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()}
    settings |= {"vocab_size": 1000, "d_model": 256, "max_source_positions": 100, "pad_token_id": 0}
    return _transformer("FlaxWhisperForConditionalGeneration", floats(1, 80, 200), integers(1, 16), **settings)


@entry("Transformers")
def wav2vec2() -> Model:
    settings = {"conv_dim": (128,) * 7, "do_stable_layer_norm": True, "feat_extract_norm": "layer"}
    return _transformer("FlaxWav2Vec2ForCTC", floats(1, 16000), **settings, **_SIZES)


@entry("diffusers")
def diffusion_unet() -> Model:
    from diffusers import FlaxUNet2DConditionModel

    module = FlaxUNet2DConditionModel(
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        block_out_channels=(64, 128),
        layers_per_block=1,
        cross_attention_dim=128,
    )
    return from_init(module, floats(1, 4, 16, 16), integers(1), floats(1, 16, 128))


@entry("diffusers")
def diffusion_vae() -> Model:
    from diffusers import FlaxAutoencoderKL

    module = FlaxAutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        block_out_channels=(64, 128),
    )
    return from_init(module, images(1, 32, True))
