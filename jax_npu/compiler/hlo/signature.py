"""What a module's entry function says of its arguments and results."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from jax.extend.mlir import ir

from jax_npu.compiler.hlo.types import shape_and_dtype
from jax_npu.compiler.ir.types import Shape

ALIAS, DONOR = "tf.aliasing_output", "jax.buffer_donor"  # Either attribute marks an argument as donated.


@dataclass(frozen=True)
class Port:
    shape: Shape
    dtype: Any  # None for a token.
    name: str = ""  # Such as "params['dense']['kernel']".
    memory: str = "device"
    donated: bool = False
    closed_over: bool = False


# The last argument of a host program, by which its regions find their call. See plugin/tokens.h.
CALL_TOKEN = Port((8,), np.dtype(np.uint8))
REGION_CALL = "jax_npu.region"  # The custom call that stands for a region in a host program.
FLOPS_CALL = "jax_npu.host_flops"  # The one by which a host program tells the FLOPs of its own dots.


@dataclass(frozen=True)
class Signature:
    name: str
    arguments: tuple[Port, ...]
    results: tuple[Port, ...]
    forwarded: frozenset[int] = frozenset()  # The arguments that the function also returns as they are.

    @cached_property
    def groups(self) -> dict[str, list[int]]:
        """The leaves of each argument of the Python function, by its name."""
        names = {index: port.name for index, port in enumerate(self.arguments) if port.dtype and not port.closed_over}
        # `args[0]` and `args[1]` are groups of their own, and so are `x['a']` and `x['b']` if x is the only argument.
        is_lone = len({name.partition("[")[0] for name in names.values()}) == 1
        groups = defaultdict(list)
        for index, name in names.items():
            root = re.match(r"\w+\[[^\]]*\]|\w+" if is_lone else r"\w*args\[[^\]]*\]|\w+", name)
            groups[root[0] if root else str(index)].append(index)
        return dict(groups)

    @cached_property
    def replaced(self) -> frozenset[int]:
        """The arguments that the caller swaps for results, as in `state = step(state)`, by their types alone.

        They are the donated ones, and each tree of which most leaves have a result of the same type.
        """
        returned = Counter((port.shape, port.dtype) for port in self.results)
        found = {index for index, port in enumerate(self.arguments) if port.donated}
        for group in self.groups.values():
            leaves = [index for index in group if index not in self.forwarded]
            types = Counter((self.arguments[index].shape, self.arguments[index].dtype) for index in leaves)
            if len(leaves) > 1 and (types & returned).total() > len(leaves) / 2:
                found.update(leaves)
        return frozenset(found)


def entry_function(module: ir.Module) -> Any:
    return ir.SymbolTable(module.operation)["main"]


def read_signature(module: ir.Module, forwarded: Iterable[int] = ()) -> Signature:
    main = entry_function(module)
    names = [
        value.location.name_str if isinstance(value.location, ir.NameLoc) else ""
        for value in main.regions[0].blocks[0].arguments
    ]
    attributes: Any = module.operation.attributes
    return Signature(
        attributes["sym_name"].value if "sym_name" in attributes else "main",
        _ports(main, "arg_attrs", main.type.inputs, names),
        _ports(main, "res_attrs", main.type.results, [""] * len(main.type.results)),
        frozenset(index for index in forwarded if index >= 0),
    )


def _ports(main: Any, key: str, types: list[ir.Type], names: list[str]) -> tuple[Port, ...]:
    dictionaries = main.attributes[key] if key in main.attributes else [{}] * len(types)
    return tuple(
        Port(
            *shape_and_dtype(mlir_type),
            name,
            memory=attributes["mhlo.memory_kind"].value if "mhlo.memory_kind" in attributes else "device",
            donated=ALIAS in attributes or DONOR in attributes,
            closed_over="jax.const" in attributes,
        )
        for mlir_type, name, attributes in zip(types, names, dictionaries, strict=True)
    )
