"""Tells the user's files from those of libraries, and names the user's line for a report or an error."""

import os
from collections.abc import Iterable
from itertools import takewhile
from pathlib import PurePath

import jax

# Each ends in a separator, or else JAX's folder would be a prefix of jax_npu's.
JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
OUR_FOLDER = os.path.dirname(__file__) + os.sep
_INSTALLED = {"site-packages", "dist-packages"}


def is_installed(file: str) -> bool:
    return not _INSTALLED.isdisjoint(PurePath(file).parts)


def describe(frames: Iterable[tuple[str, int]]) -> str:
    """The line in the user's code, and in the libraries that this calls: "main.py:41 (flax/linear.py:287)".

    `frames` has files and lines, from the innermost outwards. Of several libraries, it names the one that defines the
    model, and the one that calls JAX. A model calls a layer, which calls an op, so the model's library comes last.
    """
    own, libraries = "", dict[str, str]()
    for file, number in frames:
        path = PurePath(file)
        line = f"{path.name}:{number}"
        if file.startswith((JAX_FOLDER, "<frozen")) or path.is_relative_to(OUR_FOLDER) or path.name == "contextlib.py":
            continue
        if not is_installed(file):
            own = line
            break
        library = [path.name, *takewhile(lambda part: part not in _INSTALLED, reversed(path.parts))][-1]
        libraries.setdefault(library, line if library == path.name else f"{library}/{line}")
    lines = list(libraries.values())
    inside = ", ".join(dict.fromkeys(lines[-1:] + lines[:1]))
    return f"{own} ({inside})" if own and inside else own or inside or "unknown"
