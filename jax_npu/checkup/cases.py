"""Cases for every lowering rule, and for what an NPU may get wrong. The tests and Intel's compiler run them."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_npu.api.freezing import freeze

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Case:
    op: str  # The rule or the pattern that it exercises.
    variant: str
    function: Callable[..., Any]  # It takes (weights, x).
    weights: Shape
    x: Shape
    since: tuple[int, ...] = ()  # The first JAX version that has the op. Older ones may spell it out.
    falls_back: bool = False  # It makes a NaN or an infinity, so the host should answer after the device has run.

    @property
    def name(self) -> str:
        return f"{self.op}-{self.variant}".rstrip("-")

    def arguments(self) -> tuple[np.ndarray, np.ndarray]:
        random = np.random.default_rng(0)
        return random.standard_normal(self.weights, np.float32) / 4, random.standard_normal(self.x, np.float32)


def _after_dot(op: str, function: Callable[[Any], Any], variant: str = "") -> Case:
    """A case with the op between two dots, since the host computes what follows the last one."""
    return Case(
        op,
        variant,
        lambda w, x: (y := function(x @ w)).reshape(1, -1) @ jnp.resize(w, (y.size, 16)),
        (16, 16),
        (2, 8, 16),
    )


def _dot(variant: str, equation: str, weights: Shape, x: Shape) -> Case:
    return Case("dot_general", variant, lambda w, x: jnp.einsum(equation, x, w), weights, x)


def _conv(
    variant: str, weights: Shape, x: Shape, strides: Shape = (1, 1), padding: Any = "SAME", **options: Any
) -> Case:
    return Case(
        "convolution", variant, lambda w, x: lax.conv_general_dilated(x, w, strides, padding, **options), weights, x
    )


def _pool(variant: str, initial: float, reducer: Any, window: Shape, strides: Shape, padding: str) -> Case:
    def function(w: Any, x: Any) -> Any:
        pooled = lax.reduce_window(lax.conv(x, w, (1,) * axes, "SAME"), initial, reducer, window, strides, padding)
        return lax.conv(pooled, w.swapaxes(0, 1), (1,) * axes, "SAME")

    axes = len(window) - 2
    return Case("reduce_window", variant, function, (16, 4, *[3] * axes), (1, 4, *[9] * axes))


def _pool_gradient(variant: str, window: Shape, strides: Shape, padding: str) -> Case:
    def function(w: Any, x: Any) -> Any:
        # Neighbours differ by about 1 or more, so that no rounding can tip which of them is the largest.
        y = lax.conv(x, w / 64, (1, 1), "SAME") + np.arange(81, dtype=np.float32).reshape(9, 9) % 7
        pooled, backward = jax.vjp(lambda y: lax.reduce_window(y, -np.inf, lax.max, window, strides, padding), y)
        return lax.conv(backward(pooled)[0], w.swapaxes(0, 1), (1, 1), "SAME")

    window, strides = (1, 1, *window), (1, 1, *strides)
    return Case("select_and_scatter", variant, function, (16, 4, 3, 3), (1, 4, 9, 9))


def _indexed(op: str, function: Callable[[Any, Any], Any], variant: str = "") -> Case:
    """A case whose indices are computed on the host. Some of them are out of range."""
    return Case(op, variant, lambda w, x: function(x @ w, (x[0, :4] * 8).astype(jnp.int32)) @ w, (16, 16), (8, 16))


_FUNCTIONS = {
    "abs": jnp.abs,
    "cosine": jnp.cos,
    "erf": lax.erf,
    "erfc": lax.erfc,
    "exponential": jnp.exp,
    "exponential_minus_one": jnp.expm1,
    "negate": jnp.negative,
    "sine": jnp.sin,
    "square": jnp.square,
    "tanh": jnp.tanh,
}
_OF_NEWER_JAX = {
    "exp2": jnp.exp2,
    "exp_neg_sq": jax.grad(lambda y: lax.erf(y).sum()),
    "fma": lambda y: jnp.polyval(np.array([0.5, -2, 1], np.float32), y),
    "log2": lambda y: jnp.log2(y * y + 0.5),
}
_OF_POSITIVES = {"log": jnp.log, "log_plus_one": jnp.log1p, "rsqrt": lax.rsqrt, "sqrt": jnp.sqrt}
_STEPS = {"ceil": jnp.ceil, "floor": jnp.floor, "round_nearest_even": jnp.rint, "sign": jnp.sign}
_OF_TWO = {name: getattr(jnp, name) for name in ("add", "maximum", "minimum", "multiply", "subtract")}
_LOGIC = {"and": lax.bitwise_and, "or": lax.bitwise_or, "xor": lax.bitwise_xor}
_RELATIVE = np.arange(8, dtype=np.int32)[:, None] - np.arange(8, dtype=np.int32) + 7
_NHWC, _NWC = ("NHWC", "HWIO", "NHWC"), ("NWC", "WIO", "NWC")

CASES = [
    *(_after_dot(op, f) for op, f in _FUNCTIONS.items()),
    *(replace(_after_dot(op, f), since=(0, 12, 2)) for op, f in _OF_NEWER_JAX.items()),
    *(_after_dot(op, lambda y, f=f: f(y * y + 0.5)) for op, f in _OF_POSITIVES.items()),  # type: ignore[misc]
    # The inputs stay far from where these functions jump, since rounding could tip the result there.
    *(_after_dot(op, lambda y, f=f: y + f(jnp.tanh(y) / 8 + 1.25)) for op, f in _STEPS.items()),  # type: ignore[misc]
    *(_after_dot(op, lambda y, f=f: f(y, y[:1])) for op, f in _OF_TWO.items()),  # type: ignore[misc]
    *(_after_dot(op, lambda y, f=f: jnp.where(f(y > 0, y < 9), y, 0)) for op, f in _LOGIC.items()),  # type: ignore[misc]
    _after_dot("not", lambda y: jnp.where(~(y > 0), y, 0)),
    _after_dot("divide", lambda y: y / (y * y + 1)),
    _after_dot("power", lambda y: (y * y + 0.5) ** 1.5),
    _after_dot("clamp", lambda y: lax.clamp(-0.5, y, 1.0)),
    _after_dot("compare", lambda y: jnp.where(y >= y[:1], y - y[:1], 0)),
    _after_dot("select", lambda y: jnp.where(np.arange(16) % 3 == 0, y, 2 * y)),
    _after_dot("is_finite", lambda y: jnp.where(jnp.isfinite(y), y, 0)),
    _after_dot("convert", lambda y: (y > 0).astype(y.dtype) * y),
    _after_dot("broadcast_in_dim", lambda y: jnp.broadcast_to(y[:, None], (2, 3, 8, 16))),
    _after_dot("concatenate", lambda y: jnp.concatenate([y, 2 * y[:, :3]], 1)),
    _after_dot("pad", lambda y: lax.pad(y, 0.5, [(0, 0, 0), (1, 2, 0), (-3, 1, 0)])),
    _after_dot("pad", lambda y: lax.pad(y, 0.0, [(0, 0, 0), (0, 1, 2), (0, 0, 0)]), "interior"),
    _after_dot("reshape", lambda y: y.reshape(4, 4, 16).sum(1)),
    _after_dot("reverse", lambda y: y[:, ::-1]),
    _after_dot("slice", lambda y: lax.slice(y, (0, 1, 2), (2, 7, 16), (1, 2, 3))),
    _after_dot("transpose", lambda y: y.transpose(1, 2, 0)),
    _after_dot("transpose", lambda y: y.reshape(2, 2, 4, 2, 4, 2).transpose(0, 1, 3, 2, 4, 5), "patches"),
    _after_dot("reduce", lambda y: y.sum((0, 2)), "sum"),
    _after_dot("reduce", lambda y: y.max(1), "max"),
    _after_dot("reduce", lambda y: y.min(2), "min"),
    _indexed("gather", lambda y, i: jnp.take(y, i, axis=0, mode="clip")),
    _indexed("gather", lambda y, i: y.reshape(4, 2, 16).at[i, i[::-1]].get(mode="clip"), "points"),
    _indexed("gather", lambda y, i: jnp.take_along_axis(y, (i[:, None] + np.arange(16)) % 8, 0), "along-an-axis"),
    _after_dot("gather", lambda y: jnp.take_along_axis(y, np.broadcast_to(_RELATIVE, (2, 8, 8)), 2), "shared"),
    _pool_gradient("tiling", (2, 2), (2, 2), "VALID"),
    _pool_gradient("overlapping", (3, 3), (2, 2), "SAME"),
    _pool_gradient("one-axis", (1, 3), (1, 1), "SAME"),
    _indexed("dynamic_slice", lambda y, i: lax.dynamic_slice_in_dim(y, i[0], 3)),
    _indexed("dynamic_update_slice", lambda y, i: lax.dynamic_update_slice_in_dim(y, 2 * y[:3], i[1], 0)),
    _indexed("scatter", lambda y, i: y.at[i[2] % 8].set(2 * y[0])),
    _indexed("scatter", lambda y, i: y.at[i].add(y[:4], mode="drop"), "segment-sum"),
    Case(
        "dot_general", "resize", lambda w, x: jax.image.resize(x @ w, (2, 12, 9, 16), "linear"), (8, 16), (2, 6, 6, 8)
    ),
    _dot("dense", "bi,io->bo", (32, 16), (4, 32)),
    _dot("vector", "i,oi->o", (16, 32), (32,)),
    _dot("heads", "bti,ihd->bthd", (32, 2, 8), (2, 4, 32)),
    _dot("batched", "bhqd,bkhd->bhqk", (2, 5, 3, 16), (2, 3, 4, 16)),
    _dot("two-axes", "dbh,hod->ob", (3, 16, 8), (8, 4, 3)),
    _conv("plain", (16, 4, 3, 3), (1, 4, 8, 8)),
    _conv("strided", (3, 3, 4, 16), (2, 9, 9, 4), (2, 2), dimension_numbers=_NHWC),
    _conv("one-axis", (5, 4, 16), (2, 20, 4), (2,), [(4, 0)], dimension_numbers=_NWC),
    _conv("dilated", (16, 4, 3, 3), (1, 4, 9, 9), rhs_dilation=(2, 2)),
    _conv("grouped", (16, 4, 3, 3), (1, 8, 8, 8), feature_group_count=2),
    _conv("depthwise", (16, 1, 3, 3), (1, 16, 8, 8), feature_group_count=16),
    _conv("patches", (16, 3, 8, 8), (1, 3, 17, 24), (8, 8), "VALID"),
    _conv("cropped", (16, 4, 3, 3), (1, 4, 9, 9), padding=[(-1, 1), (4, -2)]),
    _conv("transposed", (16, 4, 3, 3), (1, 4, 5, 5), padding=[(2, 1), (1, 3)], lhs_dilation=(2, 2)),
    _conv("three-axes", (16, 4, 3, 3, 3), (1, 4, 5, 8, 8), (2, 1, 1)),
    _conv("three-axes-grouped", (16, 4, 1, 3, 3), (2, 8, 4, 6, 6), (1, 1, 1), feature_group_count=2),
    _conv("three-axes-transposed", (16, 4, 2, 2, 2), (1, 4, 3, 4, 4), (1, 1, 1), [(1, 1)] * 3, lhs_dilation=(2, 2, 2)),
    _conv("batch-groups", (4, 3, 3, 3), (4, 3, 6, 6), batch_group_count=2),
    _pool("max", -np.inf, lax.max, (1, 1, 3, 3), (1, 1, 2, 2), "SAME"),
    _pool("max-three-axes", -np.inf, lax.max, (1, 1, 2, 2, 2), (1, 1, 2, 2, 2), "VALID"),
    _pool("min", np.inf, lax.min, (1, 1, 1, 2), (1, 1, 1, 2), "VALID"),
    _pool("sum", 0.0, lax.add, (1, 1, 3, 3), (1, 1, 1, 1), "SAME"),
]


def _rotate_halves(q: Any) -> Any:
    return jnp.concatenate([-q[..., 8:], q[..., :8]], -1)


def _rotate_pairs(q: Any) -> Any:
    return jnp.stack([-q[..., 1::2], q[..., ::2]], -1).reshape(q.shape)


def _rotary(layout: str, cos_first: bool, sin_first: bool, rotated_first: bool) -> Case:
    """`q * cos + rotate(q) * sin` in one order of its operands, which the name spells: `cq+rs` has cos first."""

    def function(w: Any, x: Any) -> Any:
        # The angles are data, since a constant factor always comes second in the device's model.
        q, angles = x @ w, x[:, :1, :, :8]
        rotated = _rotate_halves(q) if layout == "halves" else _rotate_pairs(q)
        angles = jnp.tile(angles, 2) if layout == "halves" else jnp.repeat(angles, 2, -1)
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        straight, turned = cos * q if cos_first else q * cos, sin * rotated if sin_first else rotated * sin
        return (turned + straight if rotated_first else straight + turned) @ w

    terms = ["cq" if cos_first else "qc", "sr" if sin_first else "rs"]
    order = "+".join(terms[::-1] if rotated_first else terms)
    # It has 32 tokens, since the embedding of a few becomes one matmul.
    return Case("rotary", f"{layout}-{order}", function, (16, 16), (1, 4, 32, 16))


def _max_pool_after_zeros(w: Any, x: Any) -> Any:
    """All values are negative, so the zeros win each window that holds one."""
    padded = jnp.pad(-jnp.abs(lax.conv(x, w, (1, 1), "SAME")) - 1, [(0, 0), (0, 0), (1, 1), (1, 1)])
    pooled = lax.reduce_window(padded, -np.inf, lax.max, (1, 1, 3, 3), (1, 1, 2, 2), "VALID")
    return lax.conv(pooled, w.swapaxes(0, 1), (1, 1), "SAME")


def _not_finite(variant: str, function: Callable[[Any], Any]) -> Case:
    """A case whose result is finite, and is right only if the device reports what `function` has made."""
    return replace(
        _after_dot("is_finite", lambda y: jnp.where(jnp.isfinite(function(y)), y, 0), variant), falls_back=True
    )


# Forms whose meaning Intel's compiler or the NPU may change. No emulator can show that.
PITFALLS = [
    # The compiler clamps a computed divisor to [0.0001, 65504].
    _after_dot("divide", lambda y: jnp.tanh(y) / 64 / (-1 - y * y), "negative"),
    _after_dot("divide", lambda y: jnp.tanh(y) / 256 / (jnp.abs(y / 2**16) + 2**-15), "tiny"),
    # It takes `x ** -2.0` for x. JAX spells the same with an integer exponent as a quotient, here by under 0.0001.
    _after_dot("power", lambda y: (y * y + 0.5) ** -2.0, "negative"),
    _after_dot("divide", lambda y: (jnp.abs(y) / 1024 + 1 / 160) ** -2 / 1024, "negative-power"),
    # It takes zeros before a max pool for the pool's own padding, which never wins.
    Case("pad", "before-max-pool", _max_pool_after_zeros, (16, 4, 3, 3), (1, 4, 9, 9)),
    # It fuses what looks like a rotary embedding, and does not test which factor is the cosine.
    *itertools.starmap(_rotary, itertools.product(("halves", "pairs"), *[(False, True)] * 3)),
    # It reorders the ops that it fuses into a layer, and moves a numerator past a dot.
    _after_dot("add", lambda y: jax.nn.relu(y) - 0.5, "after-relu"),
    _after_dot("exponential", lambda y: jnp.exp(jnp.clip(y, -3, 1)), "after-clamp"),
    Case("divide", "before-dot", lambda w, x: 1 / (1 + (x @ w) ** 2) @ w[:, :16], (64, 64), (8, 64)),
    # It takes a softmax between two dots to be along the last axis, and pads a running maximum with zeros.
    _after_dot("reduce", lambda y: jax.nn.softmax(y @ y.mT / 4, 1) @ y, "softmax-of-columns"),
    _after_dot("reduce_window", lambda y: lax.cummax(y - 2, 1), "running-maximum"),
    # The NPU's fast array clamps its results to 65504, which may hide these from a NaN check.
    _not_finite("nan", jnp.sqrt),
    _not_finite("infinity", lambda y: jnp.log(jax.nn.relu(y))),
]


def run_on(device: jax.Device, case: Case) -> np.ndarray:
    weights, x = jax.device_put(case.arguments(), device)
    return np.asarray(jax.jit(case.function)(freeze(weights) if device.platform == "npu" else weights, x))
