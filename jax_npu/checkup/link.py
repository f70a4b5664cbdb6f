"""One link in the chain from the PCI bus to a JAX program."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Link:
    name: str
    ok: bool
    detail: str
    fix: str = ""


def link(name: str, found: object, absent: str, fix: str) -> Link:
    return Link(name, True, str(found)) if found else Link(name, False, absent, fix)


def library(name: str, folders: Sequence[Path], choices: Sequence[Sequence[str]], fix: str) -> Link:
    """Looks for a library. It is found if one folder has all the files of any one of the `choices`."""
    for files in choices:
        for folder in folders:
            if all(os.path.isfile(folder / file) for file in files):
                return Link(name, True, str((folder / files[0]).resolve()))  # The real file's name has the version.
    return Link(name, False, f"there is no {', or '.join(' with '.join(files) for files in choices)}", fix)
