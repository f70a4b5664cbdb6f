"""Rewrites the pages of the manual that come from the code. A test fails when they are out of date."""

from pathlib import Path

from jax_npu import config
from jax_npu.checkup.cases import CASES
from jax_npu.compiler.lowering import RULES

DOCS = Path(__file__).resolve().parents[1] / "docs"
NOTICE = "<!-- Written by tools/generate_docs.py. -->"
OPS_INTRODUCTION = """\
Every op that JAX's CPU backend runs gives an answer. The ops below can be part of a region on the NPU, and any other
runs on the host. So do the forms of these that the NPU lacks or would round, such as those on integers:
[`explain`](report.md#why-an-op-is-on-the-host) gives the reason.

## Recognised patterns

JAX spells these out as many small ops. They reach the NPU in its own fast forms, whether they come from `jax.nn`, Flax,
Equinox, Keras or a formula of your own. A near miss, such as a GELU with another coefficient, is computed as written.

- Norms: layer, RMS and group norm.
- Softmax and log-softmax.
- Activations: both GELUs, SiLU, sigmoid, ReLU, ReLU6, leaky ReLU, ELU, softplus, hard-swish and hard sigmoid.
- Attention, with masks and grouped heads.
- Images: average pooling, nearest upsampling by whole factors, and transposed convolution.

## Between the layers

- **Resizing.** `jax.image.resize` and `scale_and_translate` run on the NPU between layers, and on a network's last
  logits or features. A last bias is added afterwards, in f32. Your own f32 data is resized on the host if it reaches a
  result without passing through a dot, as in `resize(x) + model(x)`. So is the output of a sigmoid or the like.
  JAX marks every resize as highest precision, so asking for that changes nothing.
- **Gathers**, such as `take_along_axis` and `x[rows, columns]`. The host clamps the indices, and the NPU gathers.
  If an index out of range must give NaN, as it does by default, that call falls back.
- **Sums by segment**, as in a graph network, are a product with a one-hot matrix. A large graph's stay on the host.
- **Choices** from a layer's result: `top_k` or `argmax` in a mixture of experts, or `map_coordinates` at a computed
  flow. The host makes them in f32, and computes a small router too. One after a layer costs a further launch, and
  that layer's rounding can still tip a near tie, so that a token goes to its next best expert.
- **Int8 dots** whose result is only scaled back to floats, as after Keras's `quantize("int8")`. The weights stay int8,
  and the NPU sums in floats. A dot whose result goes on to a threshold, an `argmax`, a `top_k` or the like stays exact
  on the host, so that ties are kept, unless an earlier dot has rounded its operands. So does any other integer dot.
- **Recurrent layers** in `scan`. One dot before the loop projects the inputs of all steps. The loop calls the NPU for
  the rest only if a step is [worth a call](performance.md#the-cost-model).

## Ops with a rule

The names are StableHLO's and CHLO's, as `jax.jit(f).lower(x).as_text()` shows them. Each op has a case in
`jax_npu/checkup/cases.py`, or one for each form that is named. `make test` compares the cases with the CPU backend, and
`make conformance` gives them, and the patterns' spellings, to Intel's compiler for every platform.
"""


def options() -> str:
    def default(value: object) -> str:
        return "unset" if value in (None, {}) else "off" if value is False else str(value)

    rows = [f"| `{o.variable}` | {o.help} | {o.valid} | {default(o.default)} |" for o in config.OPTIONS]
    introduction = (
        "Options are environment variables. Set them before the program starts. Spaces and quotes around a value do\n"
        "not matter, nor does the letter case of a word that the table lists. A value of the wrong form gets an error\n"
        'from `jax.devices("npu")`, and a misspelt name gets a warning.'
    )
    header = ["| Variable | Meaning | Values | Default |", "|---|---|---|---|"]
    return "\n".join([NOTICE, "# Options", "", introduction, "", *header, *rows, ""])


def ops() -> str:
    def row(op: str) -> str:
        family = RULES[op].__module__.rpartition(".")[2]
        variants = [case.variant for case in CASES if case.op == op]
        forms = ", ".join(variant or "plain" for variant in variants) if any(variants) else ""
        return f"| {family} | `{op}` | {forms} |"

    header = ["| Family | Op | Forms with a case |", "|---|---|---|"]
    return "\n".join([NOTICE, "# Ops", "", OPS_INTRODUCTION, *header, *sorted(map(row, RULES)), ""])


PAGES = {"ops.md": ops, "options.md": options}

if __name__ == "__main__":
    for name, page in PAGES.items():
        (DOCS / name).write_text(page(), encoding="utf-8")
