"""The number of tiles follows from the size of a model's layers."""

from dataclasses import replace

import pytest

from jax_npu.compiler.emit.openvino_import import opset, ov
from jax_npu.runtime.device import loading, opening
from jax_npu.runtime.device.intel_compiler import properties_of
from jax_npu.target import Target


def model_of(layer, *shapes, kind=ov.Type.f32):
    ports = [opset.parameter(shape, kind) for shape in shapes]
    return ov.Model([layer(*(opset.convert(port, ov.Type.f32) for port in ports))], ports)


def dense(rows, inputs, outputs, **options):
    return model_of(lambda x, w: opset.matmul(x, w, False, False), (rows, inputs), (inputs, outputs), **options)


def convolution(images, side):
    def layer(x, kernel):
        return opset.convolution(x, kernel, [1, 1], [1, 1], [1, 1], [1, 1])

    return model_of(layer, (images, 64, side, side), (64, 64, 3, 3))


def attention(tokens):
    return model_of(opset.scaled_dot_product_attention, *[(1, 4, tokens, 16)] * 3)


def decode_step():
    def layers(x, weights, vocabulary):
        return opset.matmul(opset.matmul(x, weights, False, False), vocabulary, False, False)

    return model_of(layers, (1, 512), (512, 512), (512, 50_000))


def tiles_of(model, **target):
    return properties_of(model, Target(**target)).get("NPU_TILES")


CASES = {
    "many rows": (lambda: dense(512, 512, 512), "6"),
    "some rows": (lambda: dense(128, 512, 512), None),
    "few rows": (lambda: dense(16, 512, 512), "2"),
    "a tiny layer": (lambda: dense(16, 64, 64), None),
    "one row of many weights": (lambda: dense(1, 1280, 1280), None),
    "the same in int8": (lambda: dense(1, 1280, 1280, kind=ov.Type.i8), "2"),
    "a small decode step": (decode_step, "2"),
    "a weight's gradient": (lambda: dense(512, 128, 512), None),
    "a large image": (lambda: convolution(1, 56), "6"),
    "many small images": (lambda: convolution(32, 14), None),
    "a long attention": (lambda: attention(512), "6"),
    "a short attention": (lambda: attention(16), None),
    "no layer": (lambda: model_of(opset.relu, (1024, 1024)), None),
}


@pytest.mark.parametrize(("model", "tiles"), CASES.values(), ids=CASES)
def test_larger_layers_get_more_tiles_on_lunar_lake(model, tiles):
    assert tiles_of(model(), platform="4000") == tiles


@pytest.mark.parametrize("platform", ["3720", "5010", "5020", "9999"])
def test_a_platform_that_uses_all_its_tiles_or_is_unknown_is_left_alone(platform):
    assert {tiles_of(dense(rows, 512, 512), platform=platform) for rows in (16, 128, 512)} == {None}


@pytest.mark.parametrize(("chip", "tiles"), [({}, ["2", "4", "4"]), ({"tiles": 3}, ["2", None, None])])
def test_nova_lake_gets_its_fourth_tile_for_all_but_small_layers(chip, tiles):
    assert [tiles_of(dense(rows, 512, 512), platform="6010", **chip) for rows in (16, 128, 512)] == tiles


@pytest.mark.parametrize(("reported", "many", "few"), [("5", "5", "2"), ("4", None, "2"), ("1", None, None)])
def test_a_chip_gets_no_more_tiles_than_it_reports(reported, many, few):
    npu = opening.Device("npu", None, {"DEVICE_ARCHITECTURE": "4000", "NPU_MAX_TILES": reported})
    assert [tiles_of(dense(rows, 512, 512), tiles=npu.target.tiles) for rows in (512, 1)] == [many, few]
    assert loading.setting_of(npu) != loading.setting_of(replace(npu, facts=npu.facts | {"NPU_MAX_TILES": "6"}))


def test_a_chip_that_reports_nothing_gets_no_more_than_the_default():
    assert tiles_of(dense(512, 512, 512), tiles=opening.Device("npu", None, {}).target.tiles) is None


@pytest.mark.parametrize("choice", ["NPU_TILES=3", "PERFORMANCE_HINT=THROUGHPUT"])
def test_the_users_choice_is_left_alone(choice, monkeypatch):
    monkeypatch.setenv("JAX_NPU_PROPERTIES", choice)
    assert tiles_of(dense(512, 512, 512)) is None
