"""Keeps bundles in the disk cache, and finds those that serve a request.

Each program has a *shelf*: one record that lists its bundles, with what each was made for.
"""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import jaxlib
import numpy as np

import jax_npu
from jax_npu.compiler.request import Request, Source
from jax_npu.runtime import bundle
from jax_npu.runtime.bundle import Bundle
from jax_npu.runtime.device import refusals
from jax_npu.runtime.storage import cache, records

_MOST_ON_A_SHELF = 64


@dataclass(frozen=True)
class Label:
    key: str  # The bundle's.
    setting: str  # A hash of the request's `compatibility` and the device's.
    constants: list[int]
    contents: str  # A hash of those constants.


def shelf_of(source: Source) -> list[Label]:
    """The labels of a program's bundles, newest first."""
    return records.read(_shelf_key(source), list[Label]) or []


def label_for(request: Request, device: str, constants: Mapping[int, np.ndarray]) -> Label:
    """`device` is its `compatibility`."""
    setting, binding = cache.key_of(request.compatibility, device), request.binding
    contents = cache.key_of(*(value.reshape(-1).view(np.uint8).data for value in constants.values()))
    key = cache.key_of(_shelf_key(request.source), setting, repr((binding.constants, binding.magnitudes)), contents)
    return Label(key, setting, binding.constants, contents)


def find(request: Request, wanted: Label, shelf: list[Label]) -> Iterator[Bundle]:
    """The bundles that were made for the same constants, and for resident weights of a similar magnitude."""
    alike = (label.key for label in shelf if replace(label, key=wanted.key) == wanted)
    for key in dict.fromkeys([wanted.key, *alike]):
        found = bundle.decode(cache.read(key, cache.PLAN) or b"", key)
        if found and bundle.serves(found.ranges, request.binding.magnitudes):
            # A bundle that does without some ops holds for as long as the compiler's refusal of them does.
            recalled = [replace(each, reason=refusals.recall(each.key, request.options)) for each in found.refusals]
            if all(each.reason for each in recalled):
                yield replace(found, refusals=recalled)


def keep(source: Source, label: Label, made: Bundle) -> Bundle:
    """Returns the bundle with its key."""
    cache.write(label.key, bundle.encode(made := replace(made, key=label.key)), cache.PLAN)
    others = (other for other in shelf_of(source) if other != label)
    records.write(_shelf_key(source), [label, *others][:_MOST_ON_A_SHELF])
    return made


def _shelf_key(source: Source) -> str:
    return cache.key_of("shelf", _release(), source.digest)


@functools.cache
def _release() -> str:
    """A hash of our own code, since any change to the compiler may change a plan, and not each has a version number."""
    return cache.key_of(jaxlib.__version__, *sorted(Path(jax_npu.__file__).parent.rglob("*.py")))
