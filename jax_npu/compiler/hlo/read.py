"""Reads a StableHLO module into a Program, inlining every call."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from jax.extend.mlir import ir

from jax_npu.compiler.hlo.program import Block, Op, Program
from jax_npu.compiler.hlo.signature import entry_function
from jax_npu.compiler.hlo.types import shape_and_dtype

Callers = tuple[ir.Location, ...]

_EFFECTS = {"stablehlo.infeed", "stablehlo.outfeed", "stablehlo.send", "stablehlo.recv", "stablehlo.rng"}
_IDENTITIES = {"sdy.sharding_constraint", "sdy.reshard"}  # These do nothing, since there is only one device.


def read_program(module: ir.Module) -> Program:
    body = _body(entry_function(module))
    main = Block([_op("argument", (), [value.type], index=i) for i, value in enumerate(body.arguments)])
    main.results = _Reader(ir.SymbolTable(module.operation), main.ops).read(body, main.arguments)
    return Program(module, main)


def read_inline(function: Any, arguments: Sequence[Op], callers: Callers) -> list[Op]:
    """The ops of a function that calls no other, on these arguments."""
    (reader := _Reader({}, [], callers)).read(_body(function), arguments)
    return reader.ops


def captured_operands(operation: Any) -> list[tuple[Any, int]]:
    """Where the regions of an operation read values from outside it, as (inner operation, operand number)."""
    inner = list(_inner_operations(operation))
    defined = {value for op in inner for value in op.results}
    defined |= {value for op in (operation, *inner) for r in op.regions for block in r for value in block.arguments}
    return [(op, i) for op in inner for i, value in enumerate(op.operands) if value not in defined]


def asks_for_the_host(operation: Any) -> bool:
    """True under `compute_on("device_host")`, which annotates each op or a call, depending on JAX's version."""
    key = "mhlo.frontend_attributes"
    return key in operation.attributes and '_xla_compute_type = "host"' in str(operation.attributes[key])


def _inner_operations(operation: Any) -> Iterator[Any]:
    for region in operation.regions:
        for block in region:
            for view in block:
                yield view.operation
                yield from _inner_operations(view.operation)


def _unbarred(op: Op) -> Op:
    return _unbarred(x) if (x := op.behind_barrier) else op


def _body(function: Any) -> ir.Block:
    return function.regions[0].blocks[0]


def _op(name: str, inputs: Sequence[Op], types: Sequence[ir.Type], **fields: Any) -> Op:
    shape, dtype = shape_and_dtype(types[0]) if len(types) == 1 else ((), None)
    return Op(name, tuple(inputs), tuple(types), shape, dtype, **fields)


@dataclass
class _Reader:
    """Reads one block of MLIR."""

    functions: Any
    ops: list[Op]  # New ops are appended here.
    callers: Callers = ()
    scope: dict[ir.Value, Op] = field(default_factory=dict)

    def read(self, source: ir.Block, arguments: Sequence[Op]) -> list[Op]:
        """Returns the block's results."""
        self.scope = self.scope | dict(zip(source.arguments, arguments, strict=True))
        *operations, terminator = (view.operation for view in source)
        for operation in operations:
            self.scope.update(zip(operation.results, self._read_operation(operation), strict=True))
        return [self.scope[value] for value in terminator.operands]

    def _read_operation(self, operation: Any) -> list[Op]:
        inputs = [self.scope[value] for value in operation.operands]
        name = operation.name
        if name in _IDENTITIES:
            return inputs
        if name == "stablehlo.concatenate" and len(parts := [x for x in inputs if x.size]) == 1:
            return parts  # Drop empty parts, such as a roll by 0 makes, since they would split a region.
        if name == "stablehlo.composite" and operation.attributes["name"].value.startswith(("chlo.", "jax_npu.")):
            # These stay whole, since the host and the device have their own kernels for them.
            name = operation.attributes["name"].value
        elif not asks_for_the_host(operation) and (callee := self._callee(operation)):
            return _Reader(self.functions, self.ops, (operation.location, *self.callers)).read(_body(callee), inputs)
        if name == "stablehlo.while":
            return self._read_loop(operation, inputs)

        blocks = []
        if name == "stablehlo.case":
            blocks = [self._read_block(region.blocks[0], []) for region in operation.regions]
        elif len(operation.regions):
            inputs += [self.scope[inner.operands[i]] for inner, i in captured_operands(operation)]
        types = [value.type for value in operation.results]
        return self._add(name, operation, inputs, types, blocks)

    def _read_block(self, source: ir.Block, arguments: list[Op]) -> Block:
        block = Block(arguments)
        block.results = replace(self, ops=block.ops).read(source, arguments)
        return block

    def _read_loop(self, operation: Any, inputs: list[Op]) -> list[Op]:
        """Reads a loop. A value that the body passes on unchanged is read from outside, and no longer carried."""
        sources = [region.blocks[0] for region in operation.regions]
        returned = list(sources[1].operations)[-1].operands
        carried = [i for i, value in enumerate(sources[1].arguments) if value != returned[i]]

        while True:  # Only a body that has been read shows which values pass unchanged through calls and barriers.
            blocks = [self._read_trip(source, inputs, carried) for source in sources]
            pairs = zip(carried, blocks[1].arguments, strict=True)
            if carried == (carried := [i for i, x in pairs if _unbarred(blocks[1].results[i]) is not x]):
                break
        blocks[1].results = [blocks[1].results[i] for i in carried]

        initial = [inputs[i] for i in carried]
        results = self._add(operation.name, operation, initial, [op.types[0] for op in initial], blocks)
        final = dict(zip(carried, results, strict=True))
        return [final.get(i, op) for i, op in enumerate(inputs)]

    def _read_trip(self, source: ir.Block, inputs: list[Op], carried: list[int]) -> Block:
        own = {i: _op("argument", (), inputs[i].types, index=n) for n, i in enumerate(carried)}
        block = self._read_block(source, [own.get(i, op) for i, op in enumerate(inputs)])
        block.arguments = list(own.values())
        return block

    def _add(self, name: str, operation: Any, inputs: list[Op], types: list[ir.Type], blocks: list[Block]) -> list[Op]:
        op = _op(name.partition(".")[2], inputs, types, operation=operation, blocks=tuple(blocks), callers=self.callers)
        op.has_effect = self._has_effect(operation)
        results = [op] if len(types) == 1 else [_op("result", [op], [t], index=i) for i, t in enumerate(types)]
        self.ops += results if len(types) == 1 else [op, *results]
        return results

    def _callee(self, operation: Any) -> Any:
        key = {"func.call": "callee", "stablehlo.composite": "decomposition"}.get(operation.name)
        return key and self.functions[operation.attributes[key].value]

    def _has_effect(self, operation: Any) -> bool:
        if operation.name == "stablehlo.custom_call":
            return "has_side_effect" in operation.attributes and operation.attributes["has_side_effect"].value
        holder = self._callee(operation) or operation
        inner = (view.operation for region in holder.regions for block in region for view in block)
        return operation.name in _EFFECTS or any(map(self._has_effect, inner))
