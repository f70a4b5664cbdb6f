import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from models import resnet
from support import check, into_a_dot, normal


def test_dense():
    params = {"w": normal(32, 16), "b": normal(16)}
    nodes = check(lambda p, x: into_a_dot(x @ p["w"] + p["b"]), params, normal(4, 32), host_ops=[])
    assert nodes == {"matmul": 2, "add": 1}


def test_conv1d():
    def conv1d(p, x):
        return into_a_dot(lax.conv_general_dilated(x, p["w"], (1,), "SAME") + p["b"][:, None])

    assert check(conv1d, {"w": normal(8, 4, 3), "b": normal(8)}, normal(2, 4, 20), host_ops=[])["convolution"] == 1


def test_relu():
    params = {"w": normal(32, 16), "b": normal(16)}
    nodes = check(lambda p, x: into_a_dot(jax.nn.relu(x @ p["w"] + p["b"])), params, normal(4, 32), host_ops=[])
    assert nodes["relu"] == 1


def test_pretrained_resnet18_is_one_region_with_batch_norm_folded(cost_model):
    nodes = check(lambda p, x: into_a_dot(resnet.resnet18(p, x)), resnet.load(), normal(1, 3, 224, 224), host_ops=[])
    assert nodes["convolution"] == 20 + 1  # One more turns pixels into channels for the first layer.
    assert not nodes["multiply"]


class FlaxResNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        def unit(x, *args, **kwargs):
            return nn.BatchNorm(use_running_average=True)(nn.Conv(*args, **kwargs)(x))

        x = jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
        x = nn.max_pool(nn.relu(unit(x, 8, (3, 3), padding="VALID")), (3, 3), (2, 2), "SAME")
        x = nn.relu(x + unit(nn.relu6(unit(x, 8, (3, 3), feature_group_count=8)), 8, (1, 1)))
        x = nn.avg_pool(jnp.concatenate([x, unit(x, 4, (3, 3))], -1), (2, 2), (2, 2))
        return nn.Dense(10, use_bias=False)(x.mean((1, 2)))


@pytest.mark.parametrize("batch", [1, 3])
def test_nhwc_network_changes_layout_only_at_its_start(batch):
    model, image = FlaxResNet(), normal(batch, 16, 16, 3)
    shapes, tree = jax.tree.flatten(jax.eval_shape(model.init, jax.random.key(0), image))
    arrays = [normal(*each.shape, seed=seed, scale=0.2) for seed, each in enumerate(shapes)]
    variables = tree.unflatten([x if x.ndim > 1 else 0.5 + np.abs(x) for x in arrays])  # A variance must be positive.
    nodes = check(model.apply, variables, image, host_ops=[])
    assert (nodes["transpose"], nodes["multiply"], nodes["pad"], nodes["broadcast"]) == (1, 0, 0, 0)


def test_a_scale_does_not_leak_into_another_use_of_a_grouped_kernel():
    def twice(w, x):
        first, second = (lax.conv_general_dilated(y, w, (1, 1), "SAME", feature_group_count=2) for y in (x, -x))
        return into_a_dot(jnp.tanh(first * 3)), second

    check(twice, normal(4, 2, 3, 3), normal(1, 4, 6, 6))


def test_the_gradient_of_an_exact_gelu_stays_in_its_region():
    def loss(w, x):
        return (jax.nn.gelu(x @ w, approximate=False) @ w).var()

    assert check(jax.value_and_grad(loss), normal(16, 16), normal(8, 16))["gelu"] == 1


def test_a_roll_by_nothing_splits_no_region():
    check(lambda w, x: jnp.roll(x @ w, (0, 3), (0, 1)) @ w, normal(16, 16), normal(8, 16), host_ops=[])


def test_a_network_for_volumes_is_one_region_with_its_scales_folded():
    def network(p, x):
        y = lax.conv_general_dilated(x, p["w"], (1, 1, 1), "SAME", dimension_numbers=("NDHWC", "DHWIO", "NDHWC"))
        return into_a_dot(nn.max_pool(jax.nn.relu(y * p["gain"]), (2, 3, 3), (2, 1, 2), "SAME"))

    nodes = check(network, {"w": normal(2, 3, 3, 3, 8), "gain": normal(8)}, normal(2, 4, 6, 5, 3), host_ops=[])
    assert (nodes["convolution"], nodes["max_pool"], nodes["transpose"], nodes["multiply"]) == (1, 1, 2, 0)
