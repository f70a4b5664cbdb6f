"""The program as text, and the numbers of its ops."""

from jax.extend.mlir import ir
from jax.interpreters.mlir import make_ir_context

from jax_npu.compiler.hlo.printer import printed
from jax_npu.compiler.hlo.read import read_program

LOOP = """
func.func @main(%x: tensor<2x3xf32>, %n: tensor<i32>) -> tensor<2x3xf32> {
  %one = stablehlo.constant dense<1> : tensor<i32>
  %last:2 = stablehlo.while(%i = %one, %y = %x) : tensor<i32>, tensor<2x3xf32> cond {
    %more = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %more : tensor<i1>
  } do {
    %next = stablehlo.add %i, %one : tensor<i32>
    %z = stablehlo.multiply %y, %x : tensor<2x3xf32>
    stablehlo.return %next, %z : tensor<i32>, tensor<2x3xf32>
  }
  return %last#1 : tensor<2x3xf32>
}
"""

TEXT = """\
%0 = argument 0 : f32[2,3]
%1 = argument 1 : i32[]
%2 = constant 1 : i32[]
%3 = while %2 %0 : i32[], f32[2,3]
  %4 = argument 0 : i32[]
  %5 = argument 1 : f32[2,3]
  %6 = compare %4 %1 : i1[]
  return %6
  %7 = argument 0 : i32[]
  %8 = argument 1 : f32[2,3]
  %9 = add %7 %2 : i32[]
  %10 = multiply %8 %0 : f32[2,3]
  return %9 %10
%11 = result %3 0 : i32[]
%12 = result %3 1 : f32[2,3]
return %12"""


def test_each_op_is_printed_with_its_position_in_the_program():
    program = read_program(ir.Module.parse(LOOP, make_ir_context()))
    assert printed(program) == TEXT.splitlines()
    numbered = [line.split()[:3:2] for line in printed(program) if "=" in line]
    assert numbered == [[f"%{number}", op.name] for number, op in enumerate(program.ops)]
