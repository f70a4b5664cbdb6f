"""Small networks in Flax, with seeded random weights."""

from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax

# Each inverted residual block's expansion, output channels and stride: MobileNetV2's, with fewer repeats.
MOBILENET_BLOCKS = (
    (1, 16, 1),
    (6, 24, 2),
    (6, 24, 1),
    (6, 32, 2),
    (6, 32, 1),
    (6, 64, 2),
    (6, 64, 1),
    (6, 96, 1),
    (6, 160, 2),
    (6, 160, 1),
)
OPTIMIZER = optax.adam(1e-3)
State = tuple[Any, Any]  # The weights, and the optimizer's state.


class ConvNorm(nn.Module):
    features: int
    size: int = 1
    stride: int = 1
    groups: int = 1

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.Conv(self.features, (self.size,) * 2, self.stride, feature_group_count=self.groups, use_bias=False)(x)
        return nn.BatchNorm(use_running_average=True)(x)


class MobileNet(nn.Module):
    """Logits (batch, 1000) of NHWC images."""

    @nn.compact
    def __call__(self, image: jax.Array) -> jax.Array:
        x = nn.relu6(ConvNorm(32, size=3, stride=2)(image))
        for expansion, features, stride in MOBILENET_BLOCKS:
            hidden = x.shape[-1] * expansion
            y = nn.relu6(ConvNorm(hidden)(x)) if expansion > 1 else x
            y = nn.relu6(ConvNorm(hidden, size=3, stride=stride, groups=hidden)(y))
            y = ConvNorm(features)(y)
            x = x + y if x.shape == y.shape else y
        x = nn.relu6(ConvNorm(1280)(x))
        return nn.Dense(1000)(x.mean(axis=(1, 2)))


class LSTM(nn.Module):
    """Logits (batch, steps, 10) of sequences (batch, steps, features)."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return nn.Dense(10)(nn.RNN(nn.OptimizedLSTMCell(256))(x))


class MLP(nn.Module):
    """Logits (batch, 10) of vectors."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for _ in range(2):
            x = nn.relu(nn.Dense(512)(x))
        return nn.Dense(10)(x)


class CNN(nn.Module):
    """Logits (batch, 10) of NHWC images."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for features in (32, 64):
            x = nn.avg_pool(nn.relu(nn.Conv(features, (3, 3))(x)), (2, 2), (2, 2))
        return nn.Dense(10)(nn.relu(nn.Dense(256)(x.reshape(len(x), -1))))


class DropoutCNN(nn.Module):
    """The same with max pools, and with dropout around the hidden layer."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for features in (32, 64):
            x = nn.max_pool(nn.relu(nn.Conv(features, (3, 3))(x)), (2, 2), (2, 2))
        x = nn.relu(nn.Dense(256)(nn.Dropout(0.25, deterministic=False)(x.reshape(len(x), -1))))
        return nn.Dense(10)(nn.Dropout(0.5, deterministic=False)(x))


def train_step(network: nn.Module, state: State, x: jax.Array, labels: jax.Array) -> tuple[jax.Array, State]:
    """The network's loss, and its weights and the optimizer's state after one update."""

    def loss_of(params: Any) -> jax.Array:
        logits = network.apply(params, x, rngs={"dropout": key})
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    params, optimizer_state = state
    key = jax.random.fold_in(jax.random.key(0), optax.tree.get(optimizer_state, "count"))
    loss, gradients = jax.value_and_grad(loss_of)(params)
    updates, optimizer_state = OPTIMIZER.update(gradients, optimizer_state, params)
    return loss, (optax.apply_updates(params, updates), optimizer_state)


def random_variables(network: nn.Module, x: np.ndarray) -> Any:
    """Unlike `network.init`, gives no biases of 0 or scales of 1, which a compiler could drop."""
    rng = np.random.default_rng(0)

    def draw(path: jax.tree_util.KeyPath, leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        if path[-1].key in ("scale", "var"):
            return rng.uniform(0.8, 1.2, leaf.shape).astype(np.float32)
        deviation = np.sqrt(2 / np.prod(leaf.shape[:-1])) if path[-1].key == "kernel" else 0.1
        return rng.normal(0, deviation, leaf.shape).astype(np.float32)

    return jax.tree.map_with_path(draw, jax.eval_shape(lambda: network.init(jax.random.key(0), x)))
