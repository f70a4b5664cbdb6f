"""Declares every option, with its environment variable."""

import difflib
import math
import os
import shlex
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

from jax_npu.target import PLATFORMS, Target

T = TypeVar("T")
OPTIONS: list["Option[Any]"] = []
_PREFIX = "JAX_NPU_"
_FOR_DEVELOPMENT = ("JAX_NPU_SANITIZE", "JAX_NPU_TEST_", "JAX_NPU_TOOLS", "JAX_NPU_WERROR")


class OptionError(ValueError, RuntimeError):
    """An invalid option. It is also a RuntimeError, which the plugin passes to the user as a plain message."""


@dataclass(frozen=True)
class Option(Generic[T]):
    variable: str
    default: T
    valid: str
    parse: Callable[[str], T]
    help: str

    def __post_init__(self) -> None:
        OPTIONS.append(self)

    def get(self) -> T:
        text = _unquoted(os.environ.get(self.variable, "").strip())
        try:
            return self.parse(text) if text else self.default
        except (KeyError, ValueError, RuntimeError):  # `~name` raises RuntimeError if there is no such user.
            raise OptionError(f"{self.variable}={text!r} is not valid: use {self.valid}") from None


def _unquoted(text: str) -> str:
    """Strips the quotes around a value, which Windows' `set` and many env files keep."""
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "\"'" and text[0] not in text[1:-1]
    return text[1:-1].strip() if is_quoted else text


def _one_of(values: Mapping[str, T]) -> tuple[str, Callable[[str], T]]:
    *most, last = values
    return f"{', '.join(most)} or {last}", lambda text: values[text.lower()]


def _words(*words: str) -> tuple[str, Callable[[str], str]]:
    return _one_of({word: word for word in words})


def _amount(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise ValueError(text)
    return float(text)


def _positive(text: str) -> float:
    if _amount(text) == 0:
        raise ValueError(text)
    return float(text)


def _fraction(text: str) -> float:
    fraction = _positive(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    if fraction > 1:
        raise ValueError(text)
    return fraction


def _command(text: str) -> tuple[str, ...]:
    if os.path.isfile(text):
        return (text,)
    words = [word.strip('"') for word in shlex.split(text, posix=False)] if os.name == "nt" else shlex.split(text)
    return tuple(map(os.path.expanduser, words))


def _properties(text: str) -> dict[str, str]:
    properties = {}
    for pair in filter(str.strip, text.split(",")):
        name, value = (_unquoted(part.strip()) for part in pair.split("=", 1))
        if not name.isidentifier() or not value:
            raise ValueError(pair)
        properties[name.upper()] = value.upper() if value.lower() in ("yes", "no") else value
    return properties


_ON_OR_OFF = {"1": True, "on": True, "true": True, "yes": True, "0": False, "off": False, "false": False, "no": False}
_SWITCH = _one_of(_ON_OR_OFF)
_FOLDER = "the path of a folder", lambda text: Path(text).expanduser()

DEVICE = Option(
    "JAX_NPU_DEVICE",
    "auto",
    *_words("auto", "npu", "emulator", "emulator-fp16", "emulator-fp16-saturating"),
    "Where regions run. `auto` is the NPU if there is one, and otherwise the emulator, with a warning. "
    "The fp16 emulators round as the NPU does; they differ in whether overflow gives infinity.",
)
MIN_REGION_FLOPS: Option[int | None] = Option(
    "JAX_NPU_MIN_REGION_FLOPS",
    None,
    "a number from 0 up",
    lambda text: int(_amount(text)),
    "The smallest region worth a call, in place of the cost model. 0 offloads every dot and convolution that lowers.",
)
STRICT = Option("JAX_NPU_STRICT", False, *_SWITCH, "Raise an error where a dot or convolution would run on the host.")
BIND = Option(
    "JAX_NPU_BIND",
    "auto",
    *_words("auto", "frozen"),
    "Which weights may be compiled in as constants: those that look like a model's, or only those from `freeze`.",
)
VERIFY = Option(
    "JAX_NPU_VERIFY",
    "auto",
    *_one_of({"auto": "auto"} | {word: "on" if is_on else "off" for word, is_on in _ON_OR_OFF.items()}),
    "Whether regions are compared with the host. "
    "`auto` compares where the device computes in half precision, and quantised regions.",
)
TOLERANCE = Option(
    "JAX_NPU_TOLERANCE",
    0.02,
    "a fraction between 0 and 1, such as 0.05, or a percentage, such as 5%",
    _fraction,
    "The most error that a [comparison](precision.md#the-rule) with the host allows in each sample of a result.",
)
DUMP_DIR: Option[Path | None] = Option(
    "JAX_NPU_DUMP_DIR",
    None,
    *_FOLDER,
    "Gets each region as OpenVINO IR, exactly as the NPU's compiler would receive it, with that compiler's "
    "settings as JSON and the region's graph as text.",
)
PROFILE = Option("JAX_NPU_PROFILE", False, *_SWITCH, "Print where the time of each function went, at exit.")
DEBUG = Option(
    "JAX_NPU_DEBUG",
    False,
    *_SWITCH,
    "Verify each graph after each pass, and raise a crash of the compiler as an error. "
    "`JAX_NPU_DUMP_DIR` then also gets the program after each rewrite, and the graph after each pass.",
)
PLATFORM = Option(
    "JAX_NPU_PLATFORM",
    Target.platform,
    *_words(*PLATFORMS),
    "The NPU generation that an emulator plans for, and that `JAX_NPU_COMPILER` then compiles for.",
)
COMPILER: Option[tuple[str, ...] | None] = Option(
    "JAX_NPU_COMPILER",
    None,
    "a command line",
    _command,
    "Starts the Python in which Intel's compiler runs, in place of this one, such as `wine python.exe`. "
    "With an emulator, a region must then pass that compiler before it runs.",
)
PROPERTIES: Option[dict[str, str]] = Option(
    "JAX_NPU_PROPERTIES",
    {},
    "NAME=VALUE pairs with commas between them",
    _properties,
    "OpenVINO's properties for the NPU and its compiler, such as `NPU_TILES=2`. An emulator does not check them.",
)
BACKGROUND = Option(
    "JAX_NPU_BACKGROUND",
    False,
    *_SWITCH,
    "No call waits for Intel's compiler: the host answers until the regions are ready. "
    "`jax_npu.wait_for_compiles()` waits for them.",
)
COMPILE_SECONDS: Option[float] = Option(
    "JAX_NPU_COMPILE_SECONDS",
    600,
    "a number above 0",
    _positive,
    "How long Intel's compiler may take for a region, which otherwise runs on the host.",
)
COMPILE_MB: Option[float | None] = Option(
    "JAX_NPU_COMPILE_MB",
    None,
    "a number above 0",
    _positive,
    "How much memory Intel's compiler may take for a region, in place of three quarters of the machine's.",
)
CACHE_DIR: Option[Path | None] = Option(
    "JAX_NPU_CACHE_DIR",
    None,
    *_FOLDER,
    "Where compiled regions are kept, in place of `jax-npu` in the user's cache folder.",
)
CACHE_MB: Option[float] = Option(
    "JAX_NPU_CACHE_MB", 4096, "a number from 0 up", _amount, "The most that the cache holds. 0 turns it off."
)


@dataclass(frozen=True)
class Options:
    """`Options()` reads those that a variant is made with, and keeps all its life. Its repr goes into cache keys."""

    min_region_flops: int | None = field(default_factory=MIN_REGION_FLOPS.get)
    strict: bool = field(default_factory=STRICT.get)
    bind: str = field(default_factory=BIND.get)
    verify: str = field(default_factory=VERIFY.get)
    tolerance: float = field(default_factory=TOLERANCE.get)
    compiler: tuple[str, ...] | None = field(default_factory=COMPILER.get)
    properties: dict[str, str] = field(default_factory=PROPERTIES.get)
    # These two choose a device, which keys describe by its own facts.
    device: str = field(default_factory=DEVICE.get, repr=False)
    platform: str = field(default_factory=PLATFORM.get, repr=False)
    # These change how a bundle is made, and not what it holds.
    background: bool = field(default_factory=BACKGROUND.get, repr=False)
    compile_seconds: float = field(default_factory=COMPILE_SECONDS.get, repr=False)
    compile_mb: float | None = field(default_factory=COMPILE_MB.get, repr=False)
    dump_dir: Path | None = field(default_factory=DUMP_DIR.get, repr=False)


def check_all() -> None:
    for option in OPTIONS:
        option.get()


def misspelt() -> Iterator[tuple[str, str]]:
    """Yields each variable that looks like an option but is not one, with the closest real option."""
    known = [option.variable for option in OPTIONS]
    for name in os.environ:
        if name.upper().startswith(_PREFIX) and name not in known and not name.startswith(_FOR_DEVELOPMENT):
            yield name, difflib.get_close_matches(name.upper(), known, n=1, cutoff=0)[0]
