"""One link in the chain from the PCI bus to a JAX program."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Link:
    name: str
    ok: bool
    detail: str
    fix: str = ""


def link(name: str, found: object, absent: str, fix: str) -> Link:
    return Link(name, True, str(found)) if found else Link(name, False, absent, fix)
