from functools import partial

import jax
import numpy as np
import pytest

from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import constant
from jax_npu.compiler.passes.tune.images import mean_by_axis, pixels_as_channels
from jax_npu.target import Target
from small_graphs import after, assert_prints, assert_unchanged, given
from support import check, normal

in_blocks = partial(pixels_as_channels, target=Target())


def first_layer(channels=3, side=224, window=7, stride=2, outputs=64):
    kernel, pads = constant(normal(outputs, channels, window, window)), ((window // 2,) * 2,) * 2
    return ops.Convolution(given(1, channels, side, side), kernel, 1, pads, (stride, stride), (1, 1))


def test_a_wide_first_layer_reads_blocks_of_pixels():
    (layer,) = after(in_blocks, first_layer())
    assert (layer.x.shape, layer.y.shape, layer.shape) == ((1, 16, 112, 112), (64, 16, 4, 4), (1, 64, 112, 112))
    assert set(np.unique(layer.x.y.value)) == {0, 1}


@pytest.mark.parametrize("change", [{"channels": 8}, {"side": 512}, {"window": 5}, {"stride": 1}, {"outputs": 16}])
def test_other_layers_stay(change):
    assert_unchanged(in_blocks, first_layer(**change))


@pytest.mark.parametrize(
    ("image", "window", "pads"), [((3, 128, 131), (7, 7), ((3, 3), (2, 3))), ((4, 129, 130), (8, 9), ((0, 1), (1, 4)))]
)
def test_the_blocks_give_the_same_values_for_any_padding(image, window, pads):
    def layer(kernel, x):
        return jax.lax.conv_general_dilated(x, kernel, (2, 2), pads)

    kernel = normal(64, image[0], *window, scale=0.1)
    assert check(lambda x: layer(kernel, x), normal(1, *image))["convolution"] == 2


def test_a_layer_that_leaves_a_whole_block_unread_stays():
    layer = ops.Convolution(given(1, 3, 129, 129), constant(normal(64, 3, 8, 8)), 1, ((0, 0), (0, 0)), (2, 2), (1, 1))
    assert_unchanged(in_blocks, layer)


def test_a_small_image_is_averaged_one_axis_at_a_time():
    assert_prints(
        after(partial(mean_by_axis, target=Target("3720")), ops.ReduceMean(given(1, 32, 7, 7), (2, 3))),
        """
        %0 = input : f32[1,32,7,7]
        %1 = reduce_mean %0 axes=(2,) : f32[1,32,1,7]
        %2 = reduce_mean %1 axes=(3,) : f32[1,32,1,1]
        """,
    )


@pytest.mark.parametrize(("side", "axes", "platform"), [(56, (2, 3), "3720"), (7, (1, 2), "3720"), (7, (2, 3), "4000")])
def test_other_means_stay(side, axes, platform):
    assert_unchanged(partial(mean_by_axis, target=Target(platform)), ops.ReduceMean(given(1, 7, side, side), axes))
