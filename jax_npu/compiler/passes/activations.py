"""Recognises activations by what they compute, so that no spelling has to be foreseen.

A few elementwise ops on one value are a function of one number. It is tabulated, and compared with the functions that
the NPU has. Smooth pieces that agree on a fine grid agree everywhere, so it only remains to check that the function
switches pieces nowhere but at the activation's own corners.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import special

from jax_npu.compiler.graph import Node
from jax_npu.compiler.nodes import elementwise
from jax_npu.compiler.program import walk
from jax_npu.compiler.types import BF16, F16

_MAX_OPS = 12
_POSITIVE = np.unique(np.concatenate([np.arange(1, 129) / 16, np.geomspace(1e-4, 1e9, 92)]))
_GRID = np.concatenate([-_POSITIVE[::-1], [0], _POSITIVE])
_LANDMARKS = [0, len(_POSITIVE), -1]  # Far left, zero and far right.
# Constants such as sqrt(2 / pi) are rounded to the program's type, which shifts a result by about this much.
_TOLERANCE = {F16: 5e-4, BF16: 2e-3}
_F32_TOLERANCE = 3e-7


def _softplus(x: np.ndarray) -> np.ndarray:
    return np.logaddexp(x, 0)


def _gelu(x: np.ndarray, mode: str) -> np.ndarray:
    inner = special.erf(x / np.sqrt(2)) if mode == "erf" else np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))
    return x * (1 + inner) / 2


_MEANING: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("abs", "add", "subtract", "multiply", "divide", "maximum", "minimum")},
    **{name: getattr(np, name) for name in ("exp", "expm1", "log", "log1p", "tanh")},
    **{name: getattr(np, name) for name in ("less", "less_equal", "greater", "greater_equal")},
    "clamp": lambda x, low, high: np.clip(x, low, high),
    "elu": lambda x: np.where(x > 0, x, np.expm1(np.minimum(x, 0))),
    "erf": special.erf,
    "erfc": special.erfc,
    "gelu": _gelu,
    "hsigmoid": lambda x: np.clip(x + 3, 0, 6) / 6,
    "hswish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "leaky_relu": lambda x, slope: np.where(x > 0, x, slope * x),
    "mish": lambda x: x * np.tanh(_softplus(x)),
    "relu": lambda x: np.maximum(x, 0),
    "select": np.where,
    "sigmoid": special.expit,
    "softplus": _softplus,
    "swish": lambda x, beta: x * special.expit(beta * x),
    "to_float": lambda x: x.astype(np.float64),
}
_SWITCHES = ("maximum", "minimum", "less", "less_equal", "greater", "greater_equal")


@dataclass
class Activation:
    op: str
    corners: tuple[float, ...] = ()
    attrs: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.table = _MEANING[self.op](_GRID, **self.attrs)


_KNOWN = [
    Activation("relu", (0,)),
    Activation("clamp", (0, 6), {"low": 0.0, "high": 6.0}),
    Activation("hsigmoid", (-3, 3)),
    Activation("hswish", (-3, 3)),
    Activation("elu", (0,)),
    Activation("gelu", attrs={"mode": "erf"}),
    Activation("gelu", attrs={"mode": "tanh"}),
    Activation("sigmoid"),
    Activation("swish", attrs={"beta": 1.0}),
    Activation("swish", attrs={"beta": 1.702}),  # "Quick GELU".
    Activation("softplus", (0,)),  # It is smooth, but its stable form switches at 0.
    Activation("mish", (0,)),
]


def recognise(node: Node) -> Node | None:
    may_end_one = len(node.inputs) > 1 or node.op in ("log", "log1p")
    if node.op not in _MEANING or node.dtype.kind != "f" or not may_end_one:
        return None
    tolerance = _TOLERANCE.get(node.origin and node.origin.dtype, _F32_TOLERANCE)
    for x, ops in reversed(list(_functions_ending_at(node))):
        table, switches = _tabulate(x, ops)
        if not np.isfinite(table).all():
            continue
        slope = float(table[0] / _GRID[0])
        leaky = [Activation("leaky_relu", (0,), {"slope": slope})] if 0 < slope < 1 else []
        errors = [(np.max(np.abs(table - f.table) / (1 + np.abs(f.table))), f) for f in _KNOWN + leaky]
        error, best = min(errors, key=lambda pair: pair[0])
        # Where an activation vanishes, an epsilon that guards a logarithm is all that there is.
        keeps_epsilons = np.allclose(table[_LANDMARKS], best.table[_LANDMARKS], rtol=2 * tolerance, atol=0)
        if error < tolerance and keeps_epsilons and all(_switches_only_at(best.corners, switch) for switch in switches):
            return elementwise(best.op, x, **best.attrs)
    return None


def _functions_ending_at(node: Node) -> Iterator[tuple[Node, list[Node]]]:
    """Each value that `node` is an elementwise function of, with the ops between them, inputs first."""
    nearby, layer = {node}, [node]
    while layer and len(nearby) < 2 * _MAX_OPS:
        layer = [x for y in layer if y.op in _MEANING for x in y.inputs if x.scalar is None and x not in nearby]
        nearby.update(layer)
    ops: list[Node] = []
    frontier = {node}
    for y in reversed(walk([node], lambda y: [x for x in y.inputs if x in nearby] if y.op in _MEANING else ())):
        if ops and frontier == {y} and y.shape == node.shape:
            yield y, ops[::-1]
        if y.op not in _MEANING or len(ops) == _MAX_OPS:
            return
        ops.append(y)
        frontier = (frontier - {y}) | {x for x in y.inputs if x.scalar is None}


def _tabulate(x: Node, ops: list[Node]) -> tuple[np.ndarray, list[np.ndarray]]:
    """The function on the grid, and for each choice in it a value that changes sign where the choice does."""
    tables, switches = {x: _GRID}, []
    with np.errstate(all="ignore"):
        for node in ops:
            operands = [tables[y] if y in tables else np.full_like(_GRID, y.scalar) for y in node.inputs]
            tables[node] = _MEANING[node.op](*operands, **node.attrs)
            if node.op in _SWITCHES:
                switches.append(operands[0] - operands[1])
            corners = (
                (0,) if node.op in ("abs", "leaky_relu") else next((f.corners for f in _KNOWN if f.op == node.op), ())
            )
            switches += [operands[0] - corner for corner in corners]
    return tables[ops[-1]], switches


def _switches_only_at(corners: tuple[float, ...], switch: np.ndarray) -> bool:
    """It must be monotonic, or it could cross zero and return between two points of the grid."""
    if switch[0] > switch[-1]:
        switch = -switch
    signs = np.sign(switch) * (np.abs(switch) > _F32_TOLERANCE * (_GRID != 0))
    return bool((np.diff(switch) >= 0).all()) and any((signs == np.sign(_GRID - corner)).all() for corner in corners)
