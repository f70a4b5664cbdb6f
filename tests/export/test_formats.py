"""An exported file keeps its weights as integers, and gives what the plugin's emulator gives."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_npu
from exported import assert_equal, on_cpu, run
from jax_npu.compiler.emit.openvino_import import ov
from jax_npu.compiler.ir.levels import LEVELS
from jax_npu.runtime.device.intel_compiler import estimate_ir
from support import normal, on_npu

pytestmark = pytest.mark.emulator

WORDS, WIDTH, TOKENS = 96, 128, 16
RANDOM = np.random.default_rng(0)
IDS, OTHER_IDS = RANDOM.integers(-WORDS, WORDS, (2, 1, TOKENS), np.int32)
SCALES = {"scales": (WORDS, 1), "groups": (WORDS, 4, 1)}
MASK, OTHER_MASK = (np.int32(np.arange(TOKENS) < length)[None] for length in (10, 5))
ENCODER = {name: normal(WIDTH, WIDTH, seed=seed, scale=0.1) for seed, name in enumerate(("queries", "keys", "out"))}
ENCODER["words"] = normal(WORDS, WIDTH).astype(np.float16).astype(np.float32)  # The file has this table in f16.


def encode(params, ids, mask):
    x = params["words"][ids] + jnp.cumsum(mask, 1)[..., None] / 16
    scores = (x @ params["queries"]) @ (x @ params["keys"]).swapaxes(1, 2) / 16 + (1 - mask[:, None]) * -1e9
    y = jax.nn.relu(x + jax.nn.softmax(scores) @ x) @ params["out"]
    return (y * mask[..., None]).sum(1) / mask.sum(1, keepdims=True)


@pytest.fixture
def saved(tmp_path):
    """Exports a function, and reads the file back."""

    def export(*arguments):
        ov.save_model(jax_npu.to_openvino(*arguments), tmp_path / "model.xml")
        return ov.Core().read_model(tmp_path / "model.xml")

    return export


def stored(model):
    """The types of the large constants."""
    constants = (op for op in model.get_ordered_ops() if op.get_type_name() == "Constant")
    return sorted(op.get_element_type().get_type_name() for op in constants if math.prod(op.shape) >= 4096)


def on_emulator(function, *arguments):
    return [np.asarray(x) for x in jax.tree.leaves(function(*on_npu(arguments)))]


@pytest.mark.parametrize(
    ("name", "kind", "closes_over"), [("int8", "i8", True), ("int4", "i4", False), ("nf4", "nf4", False)]
)
def test_compressed_weights(name, kind, closes_over, saved):
    params = jax_npu.freeze(ENCODER, compress=name)
    function = (lambda ids, mask: encode(params, ids, mask), None) if closes_over else (encode, params)
    model = saved(*function, IDS, MASK)
    assert stored(model) == ["f16", kind, kind, kind]
    expected = on_emulator(jax.jit(encode), params, OTHER_IDS, OTHER_MASK)
    assert_equal(run(model, OTHER_IDS, OTHER_MASK), expected, 5e-4)  # The scales of constants are f16.


@pytest.mark.parametrize(("platform", "name", "kind"), [("3720", "int8", "i8"), ("4000", "nf4", "i4")])
def test_a_compressed_stack_of_experts(platform, name, kind, saved, monkeypatch):
    def mixture(params, x):
        return jnp.einsum("td,tdf->tf", x, params["experts"][jnp.argmax(x[:, :4], -1)])

    monkeypatch.setenv("JAX_NPU_PLATFORM", platform)
    params = jax_npu.freeze({"experts": normal(4, 64, 64, scale=0.1)}, compress=name)
    model, x = saved(mixture, params, normal(2, 64)), normal(2, 64, seed=1)
    assert stored(model) == [kind]
    assert_equal(run(model, x), on_emulator(jax.jit(mixture), params, x), 5e-4)


def test_int8_activations_leave_masks_and_look_ups_exact(saved):
    quantized = jax_npu.quantize(encode, on_npu(ENCODER), [(IDS, MASK), (OTHER_IDS, MASK)])
    model = saved(quantized, None, IDS, MASK)
    assert stored(model) == ["f16", "i8", "i8", "i8"]
    assert any(op.get_type_name() == "FakeQuantize" for op in model.get_ordered_ops())
    assert_equal(run(model, OTHER_IDS, OTHER_MASK), on_emulator(quantized, OTHER_IDS, OTHER_MASK), 5e-4)


def test_tables_and_layers_that_the_program_dequantises(saved, tmp_path, intel_compiler, monkeypatch):
    def levels(low, high, dtype):
        return RANDOM.integers(low, high, (WORDS, WIDTH)).astype(dtype)

    def look_up(params, ids):
        scales, groups = params["scales"], params["groups"]
        tied = params["tied"] * scales
        grouped = params["grouped"].astype(np.float32).reshape(WORDS, 4, -1) * groups
        return (
            jnp.tanh(tied[ids]) @ tied.T,
            jnp.take(params["rows"], ids, axis=0) * scales[ids],
            (params["unsigned"][ids].astype(np.float32) - 128) * scales[ids],
            params["nibbles"][ids].astype(np.float32) * scales[ids],
            grouped.reshape(WORDS, WIDTH)[ids],
        )

    params = {name: levels(-128, 128, np.int8) for name in ("tied", "rows")} | {"unsigned": levels(0, 256, np.uint8)}
    params |= {name: levels(-8, 8, jnp.int4) for name in ("nibbles", "grouped")}
    params |= {name: np.float32(RANDOM.integers(1, 9, shape) / 512) for name, shape in SCALES.items()}
    model = saved(look_up, params, IDS)
    assert stored(model) == ["i4", "i4", "i8", "i8", "i8", "u8"]
    assert (tmp_path / "model.bin").stat().st_size < 4.2 * WORDS * WIDTH + 4096  # The tied table is there once.
    assert_equal(run(model, OTHER_IDS), on_cpu(look_up, params, OTHER_IDS))
    monkeypatch.setenv("JAX_NPU_COMPILER", intel_compiler)
    assert estimate_ir(tmp_path / "model.xml", "3720") > 0


def test_a_table_of_nf4(saved):
    def look_up(codes, ids):
        return (jnp.asarray(LEVELS["nf4"])[codes] * np.linspace(1, 2, WORDS)[:, None])[ids]

    model = saved(look_up, codes := RANDOM.integers(0, 16, (WORDS, WIDTH), np.uint8), IDS)
    assert stored(model) == ["nf4"]
    assert_equal(run(model, OTHER_IDS), on_cpu(look_up, codes, OTHER_IDS), 5e-4)


def test_ports_of_bf16_are_f32(saved):
    weights, x = normal(WIDTH, 8).astype(jnp.bfloat16), normal(2, WIDTH).astype(jnp.bfloat16)
    model = saved(lambda weights, x: x @ weights, weights, x)
    assert {port.element_type.get_type_name() for port in (*model.inputs, *model.outputs)} == {"f32"}
    assert_equal(run(model, np.float32(x)), [np.float32(x) @ np.float32(weights)])
