"""Stores the tables that an exported model looks rows up in as narrowly as the NPU would hold them."""

from typing import Any

import numpy as np

from jax_npu.compiler.emit.openvino_import import opset, ov
from jax_npu.compiler.emit.openvino_integers import LEVEL_TYPES, levels_constant
from jax_npu.compiler.ir.levels import LEVELS
from jax_npu.compiler.ir.types import HALF_MAX

_SMALLEST_TABLE = 1024
_NIBBLES = ov.Type.i4, ov.Type.u4


def narrow_tables(model: Any) -> None:
    """Changes the model in place. The graph has each integer as an int32, which would be most of an int8 table's bytes.

    Floats become f16 only beside integer weights, since `save_model` then compresses nothing itself.
    """
    order = model.get_ordered_ops()
    has_levels = any(op.get_type_name() == "Constant" and op.get_element_type() in LEVEL_TYPES.values() for op in order)
    for gather in (op for op in order if op.get_type_name() == "Gather"):
        table, positions, axis = (x.get_node() for x in gather.input_values())
        if (kind := table.get_output_element_type(0)) in _NIBBLES:
            gather.output(0).replace(_rows(table, positions, axis).output(0))
        if table.get_type_name() != "Constant" or kind in _NIBBLES or table.data.size < _SMALLEST_TABLE:
            continue
        values = table.data
        low, high = values.min(), values.max()
        if kind == ov.Type.i32 and (name := _narrowest(low, high)):
            rows = _rows(levels_constant(values.astype(np.int8), name), positions, axis)
            gather.output(0).replace(opset.convert(opset.convert(rows, ov.Type.f32), kind).output(0))
        elif kind == ov.Type.f32 and has_levels and low >= -HALF_MAX and high <= HALF_MAX:
            halves = opset.convert(ov.op.Constant(values.astype(np.float16)), kind)
            gather.input(0).replace_source_output(halves.output(0))


def _rows(table: Any, positions: Any, axis: Any) -> Any:
    """3720 cannot gather values of four bits, so a Convert to int8 comes first. The file keeps four bits."""
    is_packed = table.get_output_element_type(0) in _NIBBLES
    return opset.gather(opset.convert(table, ov.Type.i8) if is_packed else table, positions, axis)


def _narrowest(low: int, high: int) -> str | None:
    names = ("int4", "uint4", "int8", "uint8")
    return next((name for name in names if LEVELS[name].min() <= low and high <= LEVELS[name].max()), None)
