"""Writes the host program: the ops that stay on the host, with a custom call for each region."""

from collections.abc import Sequence

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo as hlo

from jax_npu.compiler.hlo.counting import CountingWriter
from jax_npu.compiler.hlo.program import Op, Program
from jax_npu.compiler.hlo.signature import REGION_CALL
from jax_npu.compiler.plan.region import Region, Schedules


def host_module(program: Program, schedules: Schedules, regions: Sequence[Region], kept: Sequence[int]) -> ir.Module:
    """The program with a custom call for each region. It takes the arguments numbered in `kept`, then a token."""
    return _WithRegions(program, schedules, regions).module(kept)


class _WithRegions(CountingWriter):
    def __init__(self, program: Program, schedules: Schedules, regions: Sequence[Region]) -> None:
        super().__init__(program, schedules)
        self.regions = regions

    def write_step(self, step: Op | Region) -> None:
        if isinstance(step, Region):
            self.define(step.results, self._call(step))
        else:
            super().write_step(step)

    def _call(self, region: Region) -> Sequence[ir.Value]:
        def row_major(ops: Sequence[Op]) -> ir.ArrayAttr:
            layouts = (list(reversed(range(len(op.shape)))) for op in ops)
            texts = (f"dense<{layout or ''}> : tensor<{len(layout)}xindex>" for layout in layouts)
            return ir.ArrayAttr.get([ir.Attribute.parse(text) for text in texts])

        operands = [*region.operands, self.token]
        return hlo.CustomCallOp(
            [op.types[0] for op in region.results],
            self.values_of(operands),
            call_target_name=REGION_CALL,
            has_side_effect=bool(region.states),  # XLA must not skip it in a trip, or a patch would be missed.
            api_version=ir.Attribute.parse("4 : i32"),  # XLA's typed FFI.
            backend_config=ir.Attribute.parse(f"{{number = {self.regions.index(region)} : i64}}"),
            operand_layouts=row_major(operands),
            result_layouts=row_major(region.results),
            loc=ir.Location.name(region.name),
        ).results
