"""Takes the results that are just arguments out of a module, so that the plugin can return the very same arrays.

`nnx.jit` and Keras return all their weights from every call. As copies they would lose their place on the device.
"""

import math
from collections import defaultdict, deque
from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func

from jax_npu.compiler.hlo.signature import ALIAS, DONOR, entry_function

_SMALL = 1024  # In elements.


def drop_forwarded(module: ir.Module) -> list[int]:
    """Changes the module in place. Returns, for each result that it had, the argument that it was, or -1."""
    main = entry_function(module)
    body = main.regions[0].blocks[0]
    returned = body.operations[len(body.operations) - 1]
    # JAX lowers `jnp.copy` to a function that only returns its one argument.
    is_copy = len(body.operations) == len(body.arguments) == len(returned.operands) == 1
    numbers = {value: n for n, value in enumerate(body.arguments) if _is_worth_forwarding(value.type, is_copy)}
    forwarded = [numbers.get(value, -1) for value in returned.operands]
    kept = [index for index, argument in enumerate(forwarded) if argument < 0]
    if len(kept) == len(forwarded):
        return forwarded

    results = [returned.operands[index] for index in kept]
    with module.context, returned.location:
        func.ReturnOp(results, ip=ir.InsertionPoint(returned))
        returned.erase()
        main.attributes["function_type"] = ir.TypeAttr.get(
            ir.FunctionType.get(main.type.inputs, [x.type for x in results])
        )
        if "res_attrs" in main.attributes:
            main.attributes["res_attrs"] = ir.ArrayAttr.get([main.attributes["res_attrs"][index] for index in kept])
        if "arg_attrs" in main.attributes:
            _donate_anew(main, set(forwarded))
    return forwarded


def _is_worth_forwarding(tensor: ir.Type, is_copy: bool) -> bool:
    """Small counters and small explicit copies get new memory, as on JAX's own backends.

    Copying them is cheap, and takes no weight off the device.
    """
    if not isinstance(tensor, ir.RankedTensorType):
        return False
    is_wide_integer = isinstance(tensor.element_type, ir.IntegerType) and tensor.element_type.width > 8
    return not (is_wide_integer or is_copy) or math.prod(tensor.shape) > _SMALL


def _donate_anew(main: Any, forwarded: set[int]) -> None:
    """Pairs each donated argument with the next result of its type, as JAX does. A forwarded one must stay intact."""
    results: dict[ir.Type, deque[int]] = defaultdict(deque)
    for index, result in enumerate(main.type.results):
        results[result].append(index)
    ports = []
    for index, (old, argument) in enumerate(zip(main.attributes["arg_attrs"], main.type.inputs, strict=True)):
        port = {entry.name: entry.attr for entry in old if entry.name not in (ALIAS, DONOR)}
        if len(port) < len(old) and index not in forwarded and results[argument]:
            port[ALIAS] = ir.IntegerAttr.get(ir.IntegerType.get_signless(32), results[argument].popleft())
        ports.append(ir.DictAttr.get(port))
    main.attributes["arg_attrs"] = ir.ArrayAttr.get(ports)
