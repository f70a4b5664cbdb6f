"""A compiled function as data: all that is needed to run it, check it and fall back from it. It is stored as JSON.

A bundle names ops by their number in `Program.ops`, and arguments by their position. It holds no source line, since
those are in no key and may have moved by the next start.
"""

from base64 import b64decode
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, TypeVar

import msgspec

from jax_npu.compiler.ir.copies import Copy

VERSION = 1
ALL_ROWS = 2**31  # More rows than any KV cache has, so the upgrade for this many serves every call.

T = TypeVar("T")
Number = Annotated[int, msgspec.Meta(ge=0)]
# For some weights: the lowest and the highest typical magnitude, then the same of the largest. None is no upper limit.
Ranges = dict[Number, list[tuple[float, float | None]]]


@dataclass(frozen=True)
class Blob:
    """Names a compiled model in the cache."""

    key: str  # It covers the model, the device, the compiler and its properties. It is empty if the cache is off.
    is_unfused: bool  # Whether an emulator must load it with its fusions off.
    is_chain: bool = False  # If so, the entry lists the blobs of the region's pieces, and how they are joined.


@dataclass(frozen=True)
class Value:
    dtype: str
    shape: tuple[Number, ...]


@dataclass(frozen=True)
class Input(Value):
    """plugin/launcher.h explains the fields."""

    argument: int
    is_invariant: bool
    order: tuple[Number, ...]
    state: int = -1
    result: int = -1
    writes: tuple[tuple[Number, Number, Number], ...] = ()
    restart: int = -1


@dataclass(frozen=True)
class Interface:
    """What the plugin needs to launch a region."""

    inputs: list[Input]
    weights: list[Copy]
    conditions: list[Value]
    results: list[Value]
    seeds: list[bool]  # Which inputs cross times the loss scale...
    gradients: list[bool]  # ...and which results.
    units: list[float]  # Each result is the model's output times its unit.
    wide_margins: list[bool]
    magnified: list[Number]  # The results whose values near underflow are counted.
    flops: Number


@dataclass(frozen=True)
class Operand(Value):
    op: Number | None  # None if the host makes it only for the device, as it does a mask in f16's range.
    readers: list[Number]  # The region's ops that must move to the host if the value does not suit the device.


@dataclass(frozen=True)
class Original:
    """The user's ops that a region stands for. The host runs them to check the device, or to answer in its place."""

    operands: list[Operand]  # What a call hands over: the inputs, the conditions, and then what only the host reads.
    weights: list[Operand]  # The constant and resident arguments that the ops read.
    ops: list[Number]
    results: list[Number]
    ends: list[Number]  # What the host makes of the results. A check judges these too.
    backward: list[Number]  # The results that belong to a backward pass.


@dataclass(frozen=True)
class Quantised:
    """A quantised region's OpenVINO model in f32. A check compares the device with this, not with the user's ops."""

    xml: bytes
    weights: bytes
    is_calibrated: bool


@dataclass(frozen=True)
class Mask:
    """An operand that attention adds to its scores, as f32[queries, keys]. It tells which cache rows are in use."""

    operand: Number
    queries: Number
    keys: Number
    old_rows: Number  # The first this many keys are the cache's rows from earlier calls.
    hidden: float  # This value or less gives a key no weight.


@dataclass(frozen=True)
class Upgrades:
    """The faster models that a region can get once it is busy."""

    # The number of cache rows that each reads, in rising order. ALL_ROWS is a chain's pieces as one model.
    rows: list[Number]
    masks: list[Mask]
    format: str  # Such as "int8 weights". An upgrade must have the same format as the first model.


@dataclass(frozen=True)
class Upgrade:
    """A compiled upgrade. The cache has it as a record beside the bundle."""

    blob: Blob
    takes: list[Number]  # Each input port's index among the region's inputs and weights.


@dataclass(frozen=True)
class Region:
    name: str
    blob: Blob
    interface: Interface
    original: Original
    quantised: Quantised | None
    upgrades: Upgrades | None


@dataclass(frozen=True)
class Refusal:
    """A model that the device did not take."""

    key: str  # Of the refusal's record in the cache. It is empty if a later start should try the model again.
    ops: list[Number]
    format: str | None  # The format that the ops did without. With None they went to the host.
    reason: str
    is_temporary: bool


@dataclass(frozen=True)
class Bundle:
    regions: list[Region]
    host_module: bytes | None  # MLIR bytecode, or None if the function is one region and nothing else, or has none.
    operands: list[Number]  # The arguments that the host program takes, or else the one region.
    fixed: list[Number]  # The ops that weights alone decide.
    is_training: bool
    why_on_host: str | None  # The reason of the first dot that stayed on the host.
    refusals: list[Refusal]
    measures: dict[Number, tuple[float, float]]  # The magnitudes of the weights that it was planned for...
    ranges: Ranges  # ...and those that would have given the same plan.
    digest: (
        str  # A hash of the regions' graphs, by which a plan for other magnitudes finds them. Empty without `ranges`.
    )
    is_final: bool  # False if another try might do better, as after a crash or a passing fault. Then it is not cached.
    key: str = ""  # Its own in the cache, if it is there.
    version: int = VERSION

    def refused(self, ops: Sequence[T]) -> dict[T, str]:
        """Those of the program's ops that the device did not take, each with the reason."""
        return {ops[number]: each.reason for each in self.refusals if not each.format for number in each.ops}


def encode(bundle: Bundle) -> bytes:
    return msgspec.json.encode(bundle, enc_hook=bytes)  # The hooks are for Picks, a subclass of bytes.


def decode(content: bytes, key: str) -> Bundle | None:
    """The bundle, or None unless `content` is one that this version wrote under that key."""
    try:
        bundle = msgspec.json.decode(content, type=Bundle, dec_hook=lambda kind, text: kind(b64decode(text)))
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        return None
    return bundle if (bundle.version, bundle.key) == (VERSION, key) else None


def serves(ranges: Ranges, magnitudes: dict[int, tuple[float, float]]) -> bool:
    """Whether weights of these magnitudes would have got the plan that has these ranges."""
    return all(
        low <= value and (high is None or value < high)
        for index, limits in ranges.items()
        for value, (low, high) in zip(magnitudes[index], limits, strict=True)
    )
