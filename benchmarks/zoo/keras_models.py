"""Keras applications, Keras's layers, and KerasHub."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from zoo.catalogue import Input, Model, entry, floats, images, integers, padding_mask, random_weight

_SIZES = {"vocabulary_size": 1000, "num_layers": 2, "hidden_dim": 256, "intermediate_dim": 512}


def _keras() -> Any:
    import keras

    keras.utils.clear_session()
    keras.utils.set_random_seed(0)
    return keras


def _hub() -> Any:
    import keras_hub

    return keras_hub.models


def _model(build: Callable[[], Any], *inputs: Input, gain: float = 1) -> Model:
    """Keras's own initialisers are put off for good: they are slow, and in a deep network the signal would die out."""
    keras, random = _keras(), np.random.default_rng(0)
    with keras.StatelessScope(initialize_variables=False):
        model = build()
    structure = jax.tree.structure(model.input if len(inputs) > 1 else 0)

    def apply(weights: Any, *arrays: jax.Array) -> Any:
        with keras.StatelessScope(initialize_variables=False):
            return model.stateless_call(*weights, jax.tree.unflatten(structure, arrays), training=False)[0]

    trainable = [random_weight(random, each.name, each.shape, gain) for each in model.trainable_variables]
    return Model(apply, (trainable, [np.asarray(each.value) for each in model.non_trainable_variables]), inputs)


def _application(name: str, size: int, scale: float = 1, gain: float = 1) -> Model:
    options = {"weights": None, "input_shape": (size, size, 3), "classes": 100, "classifier_activation": None}
    build = getattr(_keras().applications, name)
    return _model(lambda: build(**options), images(1, size, scale=scale), gain=gain)


def _text(name: str, **settings: Any) -> Model:
    """The inputs are in the order of their names."""
    return _model(lambda: getattr(_hub(), name)(**_SIZES, **settings), padding_mask(1, 128), integers(1, 128))


@entry("Keras")
def resnet50_v2() -> Model:
    return _application("ResNet50V2", 96)


@entry("Keras")
def mobilenet_v3() -> Model:
    return _application("MobileNetV3Small", 224, scale=255, gain=1.4)


@entry("Keras")
def efficientnet_v2() -> Model:
    return _application("EfficientNetV2B0", 96, scale=255, gain=1.3)


@entry("Keras")
def xception() -> Model:
    return _application("Xception", 96, gain=1.1)


@entry("Keras")
def convnext() -> Model:
    return _application("ConvNeXtTiny", 64, scale=255)


@entry("Keras")
def int8_mlp() -> Model:
    keras = _keras()
    layers = [keras.layers.Dense(1024, "relu"), keras.layers.Dense(1024, "relu"), keras.layers.Dense(100)]
    model = keras.Sequential([keras.Input((512,)), *layers])
    model.quantize("int8")
    return _model(lambda: model, floats(128, 512))


@entry("Keras", loop=True)
def bidirectional_lstm() -> Model:
    keras = _keras()
    layers = [keras.layers.Embedding(1000, 256), keras.layers.Bidirectional(keras.layers.LSTM(128))]
    layers = [keras.Input((None,), dtype="int32"), *layers, keras.layers.Dense(10)]
    return _model(lambda: keras.Sequential(layers), integers(8, 64))


@entry("Keras", loop=True)
def gru() -> Model:
    keras = _keras()
    layers = [keras.Input((None, 256)), keras.layers.GRU(256, return_sequences=True), keras.layers.Dense(512)]
    return _model(lambda: keras.Sequential(layers), floats(8, 50, 256))


@entry("KerasHub")
def deeplab_v3() -> Model:
    def build() -> Any:
        encoder = _hub().ResNetBackbone([64], [7], [64, 128, 128, 256], [1, 1, 1, 1], [1, 2, 2, 2], "basic_block")
        return _hub().DeepLabV3Backbone(encoder, "P5", 8, [6, 12, 18], "P2", image_shape=(128, 128, 3))

    return _model(build, images(1, 128), gain=1.3)


@entry("KerasHub")
def segformer() -> Model:
    def build() -> Any:
        encoder = _hub().MiTBackbone(
            layerwise_depths=[1, 1, 1, 1],
            num_layers=4,
            layerwise_num_heads=[1, 2, 5, 8],
            layerwise_sr_ratios=[8, 4, 2, 1],
            max_drop_path_rate=0.1,
            layerwise_patch_sizes=[7, 3, 3, 3],
            layerwise_strides=[4, 2, 2, 2],
            image_shape=(128, 128, 3),
            hidden_dims=[32, 64, 160, 256],
        )
        return _hub().SegFormerBackbone(encoder, projection_filters=128)

    return _model(build, images(1, 128))


@entry("KerasHub")
def swin() -> Model:
    settings = {"embed_dim": 96, "depths": (2, 2), "num_heads": (3, 6), "window_size": 7}
    return _model(lambda: _hub().SwinTransformerBackbone((112, 112, 3), **settings), images(1, 112))


@entry("KerasHub")
def deberta_v3() -> Model:
    return _text("DebertaV3Backbone", num_heads=4, max_sequence_length=128, bucket_size=64)


@entry("KerasHub")
def t5() -> Model:
    decoder, encoder = (padding_mask(1, 32), integers(1, 32)), (padding_mask(1, 64), integers(1, 64))
    return _model(lambda: _hub().T5Backbone(**_SIZES, num_heads=4), *decoder, *encoder, gain=0.5)


@entry("KerasHub")
def gemma2() -> Model:
    return _text(
        "GemmaBackbone",
        num_query_heads=4,
        num_key_value_heads=2,
        head_dim=64,
        use_post_ffw_norm=True,
        use_post_attention_norm=True,
        attention_logit_soft_cap=50,
        use_sliding_window_attention=True,
        sliding_window_size=32,
    )


@entry("KerasHub", choice=True)
def mixtral() -> Model:
    return _text("MixtralBackbone", num_query_heads=4, num_key_value_heads=2, num_experts=4)


@entry("KerasHub", choice=True)
def qwen_moe() -> Model:
    return _text(
        "QwenMoeBackbone",
        num_query_heads=4,
        num_key_value_heads=2,
        moe_intermediate_dim=128,
        shared_expert_intermediate_dim=256,
        num_experts=8,
        top_k=2,
    )
