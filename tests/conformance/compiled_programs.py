"""The programs that Intel's compiler is tried on, and the command line of the scripts that do so."""

import argparse
import os
import runpy
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax

import jax_npu
from jax_npu.checkup import cases
from jax_npu.target import PLATFORMS
from support import into_a_dot

TESTS = Path(__file__).resolve().parents[1]

Program = tuple[str, Callable[[], object]]


def options_of(description: str | None) -> argparse.Namespace:
    """Reads the command line, and has every dot of the programs offloaded to the emulator."""
    os.environ.update(
        KERAS_BACKEND="jax", JAX_NPU_DEVICE="emulator", JAX_NPU_MIN_REGION_FLOPS="0", JAX_NPU_CACHE_MB="0"
    )
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "words", nargs="*", default=[""], help="take only the programs whose names contain one of these"
    )
    parser.add_argument("--platforms", nargs="+", default=PLATFORMS, choices=PLATFORMS)
    parser.add_argument("--without", nargs="+", default=[], choices=PLATFORMS, help="platforms that the compiler lacks")
    options = parser.parse_args()
    options.platforms = [platform for platform in options.platforms if platform not in options.without]
    return options


def small_programs() -> Iterator[Program]:
    """Each lowering case, and each spelling of a recognised pattern."""
    npu = jax.devices("npu")[0]
    for case in [*cases.CASES, *cases.PITFALLS]:
        yield f"case-{case.name}", partial(cases.run_on, npu, case)

    patterns = runpy.run_path(str(TESTS / "end_to_end" / "test_patterns.py"))
    arguments = jax.device_put((patterns["PARAMS"], patterns["X"]), npu)

    def between_dots(function: Callable[[Any], Any]) -> object:
        return jax.jit(patterns["between_dots"](function))(*arguments)

    for op, spellings in patterns["SPELLINGS"].items():
        for name, function in spellings.items():
            yield f"spelling-{op}-{name}", partial(between_dots, function)


def large_programs() -> Iterator[Program]:
    """Each quantised format, and each op that must be rewritten for its size."""
    tests = runpy.run_path(str(TESTS / "api" / "test_quantization.py"))
    yield from ((f"quantised-{name}", program) for name, program in quantised_programs(tests))

    hard = runpy.run_path(str(TESTS / "compiler" / "passes" / "fit" / "test_programs.py"))
    for name, (make, *sizes) in hard["AT_FULL_SIZE"].items():
        yield f"large-{name}", partial(call_made, make, *sizes)


def call_made(make: Callable[..., tuple[Any, ...]], *sizes: Any) -> object:
    function, *arguments = make(*sizes)
    return jax.jit(function)(*jax.device_put(arguments, jax.devices("npu")[0]))


def quantised_programs(tests: dict[str, Any]) -> Iterator[Program]:
    def call(function: Callable[..., Any], params: Any, x: Any, compress: str | None = None) -> object:
        return jax.jit(function)(jax_npu.freeze(params, compress), x)

    for compress in ("int8", "int4", "nf4"):
        yield compress, partial(call, tests["mlp"], tests["PARAMS"], tests["X"], compress)
    yield "calibrated", partial(jax_npu.quantize, tests["cnn"], tests["CNN"], tests["IMAGES"])
    for name, (layer, dtype) in tests["DEQUANTISATIONS"].items():
        params = tests["integers"](dtype, 256, 64), 0.01 + abs(tests["normal"](2, 64, scale=0.01))
        yield name, partial(call, lambda p, x, layer=layer: into_a_dot(layer(*p, x)), params, tests["X"])
    for name, pair in tests["PAIRS"].items():
        yield f"pair-{name}", partial(call, *tests["between_pairs"](pair), *tests["IMAGES"][0])
