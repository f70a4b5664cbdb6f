"""Primitives that need no change, since no entry along a varying axis affects another.

Some mix the entries of certain axes, as an FFT does. Those axes must then be fixed.
"""

from jax_npu.buckets.rules.table import RULES, Along, Rule, no_axis

_ELEMENTWISE = """
    abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e bessel_i1e cbrt
    ceil clamp clz complex conj convert_element_type copy cos cosh cospi digamma eq eq_to erf erf_inv erfc exp exp2
    exp2m1 expm1 floor fma fmuladd ge gt igamma igamma_grad_a igammac imag is_finite le le_to lgamma log log1p log2
    log2p1 logistic lt lt_to max min mul mulhi ne neg nextafter not one_minus_square or polygamma polynomial
    population_count pow real reduce_precision regularized_incomplete_beta rem round rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sinpi sqrt square sub tan tanh tanpi xor zeta
    random_clone random_fold_in random_seed random_unwrap random_wrap threefry2x32
"""
_VIEWS = "bitcast_convert_type broadcast_in_dim squeeze stack transpose"
_ANNOTATIONS = """
    device_put layout_constraint name optimization_barrier reshard sharding_constraint stage stop_gradient
    xla_metadata_value
"""
_MATRICES = "cholesky eig eigh geqrf lu qr svd triangular_solve"


def _keep_unchanged(names: str, along: Along) -> None:
    RULES.update(dict.fromkeys(names.split(), Rule(along, None)))


_keep_unchanged(f"{_ELEMENTWISE} {_VIEWS} {_ANNOTATIONS} empty", no_axis)
_keep_unchanged("integer_pow", lambda op: [op.params["y"]])
_keep_unchanged("unstack", lambda op: [op.shapes[0][op.params["axis"]]])
_keep_unchanged("reduce", lambda op: [op.shapes[0][axis] for axis in op.params["dimensions"]])
_keep_unchanged("fft", lambda op: [*op.params["fft_lengths"], *op.shapes[0][-len(op.params["fft_lengths"]) :]])
_keep_unchanged(_MATRICES, lambda op: op.shapes[0][-2:])
_keep_unchanged("householder_product", lambda op: [*op.shapes[0][-2:], op.shapes[1][-1]])
_keep_unchanged("lu_pivots_to_permutation", lambda op: [op.shapes[0][-1], op.results[0][-1]])
