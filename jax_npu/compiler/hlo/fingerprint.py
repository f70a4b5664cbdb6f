"""Tells whether two modules hold the same program, although they were lowered at different times."""

import hashlib
from collections.abc import Iterator
from typing import Any

from jax_npu.compiler.hlo.locations import source_line
from jax_npu.compiler.hlo.program import Block, Op, Program


def fingerprint(program: Program) -> bytes:
    """A hash of each op with its attributes and inputs, the values of constants, and the source lines of dots."""
    digest, numbers = hashlib.sha256(), dict[Op, int]()

    def add(block: Block) -> None:
        for op in (*block.arguments, *block.ops):
            for inner in op.blocks:
                add(inner)
            numbers[op] = len(numbers)
            line = source_line(op) if op.is_dot else ""
            digest.update(repr((op.name, op.shape, op.dtype, op.index, line, [numbers[x] for x in op.inputs])).encode())
            if (value := op.literal()) is not None:
                digest.update(value.tobytes())
            elif op.operation is not None and not op.blocks:
                digest.update(repr(list(_attributes(op.operation))).encode())
        digest.update(repr([numbers[x] for x in block.results]).encode())

    add(program.main)
    return digest.digest()


def _attributes(operation: Any) -> Iterator[str]:
    """The name and attributes of an operation as text, followed by those of the operations in its body."""
    yield operation.name
    if operation.name == "stablehlo.constant":
        yield operation.get_asm(use_local_scope=True).partition("=")[2]  # The bindings abort on a complex attribute.
        return
    for i in range(len(operation.attributes)):
        if "sharding" not in (attribute := operation.attributes[i]).name:
            yield f"{attribute.name} {attribute.attr}"
    for region in operation.regions:
        for block in region:
            for inner in block:
                yield from _attributes(inner.operation)
