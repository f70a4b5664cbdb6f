"""The number of tiles follows from the size of a model's layers."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.copies import Copy
from jax_npu.compiler.ir.graph import nodes_of
from jax_npu.compiler.ir.types import F32
from jax_npu.compiler.tuning import properties_of
from jax_npu.runtime.device import opening
from jax_npu.target import Target


def port(*shape):
    return ops.Input(shape, object(), F32)


def dense(rows, inputs, outputs):
    return ops.Matmul(port(rows, inputs), port(inputs, outputs))


def convolution(images, side):
    return ops.Convolution(port(images, 64, side, side), port(64, 64, 3, 3), 1, ((1, 1), (1, 1)), (1, 1), (1, 1))


def attention(tokens):
    return ops.Attention(*[port(1, 4, tokens, 16)] * 3)


def decode_step():
    return ops.Matmul(dense(1, 512, 512), port(512, 50_000))


def tiles_of(output, copies=(), users=(), **target):
    region = SimpleNamespace(nodes=nodes_of([output]), target=Target(**target))
    return properties_of(region, copies, users).get("NPU_TILES")


CASES = {
    "many rows": (lambda: dense(512, 512, 512), "6"),
    "some rows": (lambda: dense(128, 512, 512), None),
    "few rows": (lambda: dense(16, 512, 512), "2"),
    "a tiny layer": (lambda: dense(16, 64, 64), None),
    "one row of many weights": (lambda: dense(1, 1280, 1280), None),
    "a small decode step": (decode_step, "2"),
    "a weight's gradient": (lambda: dense(512, 128, 512), None),
    "a large image": (lambda: convolution(1, 56), "6"),
    "many small images": (lambda: convolution(32, 14), None),
    "a long attention": (lambda: attention(512), "6"),
    "a short attention": (lambda: attention(16), None),
    "no layer": (lambda: ops.Tanh(port(1024, 1024)), None),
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
    assert npu.compatibility != replace(npu, facts=npu.facts | {"NPU_MAX_TILES": "6"}).compatibility


def test_a_chip_that_reports_nothing_gets_no_more_than_the_default():
    assert tiles_of(dense(512, 512, 512), tiles=opening.Device("npu", None, {}).target.tiles) is None


def test_integer_weights_count_as_half_as_many_bytes():
    assert tiles_of(dense(1, 1280, 1280), [Copy(0, "int8", (1280, 1280), (1280, 1), 0, 1.0, None)]) == "2"


@pytest.mark.parametrize("choice", ["NPU_TILES", "PERFORMANCE_HINT"])
def test_the_users_choice_is_left_alone(choice):
    assert tiles_of(dense(512, 512, 512), users={choice}) is None
