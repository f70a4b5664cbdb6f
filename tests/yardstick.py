"""Runs a program as JAX's default precision does on a TPU: in f32, but with each dot's operands rounded to bf16."""

import jax
import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo as hlo

from jax_npu.compiler.hlo.signature import read_signature
from jax_npu.jax_bridge import tracing
from jax_npu.jax_bridge.host import HostExecutable


def like_a_tpu(function, *args):
    """Compiles the function for arguments like these. The result takes them, and gives a list of the leaves."""
    module, leaves = tracing.lower(jax.jit(function, keep_unused=True), args, {})
    closed_over = leaves[: len(leaves) - len(jax.tree.leaves(args))]  # Newer JAX passes these as arguments too.

    def round_operands(op):
        if op.name in ("stablehlo.dot_general", "stablehlo.convolution") and "HIGHEST" not in str(op):
            with ir.InsertionPoint(op), op.location:
                for number, x in enumerate(list(op.operands)):
                    op.operands[number] = hlo.reduce_precision(x, exponent_bits=8, mantissa_bits=7)
        elif op.name == "stablehlo.convert" and "bf16" in str(op.operands[0].type):
            # XLA:CPU may skip the rounding that a bf16 program asks for, and a TPU need not.
            with ir.InsertionPoint(op), op.location:
                op.operands[0] = hlo.reduce_precision(op.operands[0], exponent_bits=8, mantissa_bits=7)
        return ir.WalkResult.ADVANCE

    module.operation.walk(round_operands)
    signature = read_signature(module)
    executable = HostExecutable(module, signature.arguments, signature.results)
    return lambda *args: executable([np.asarray(leaf) for leaf in jax.tree.leaves((closed_over, args))])
