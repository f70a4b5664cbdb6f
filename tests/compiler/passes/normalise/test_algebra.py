from jax_npu.compiler.ir import ops
from jax_npu.compiler.ir.builders import add, constant, divide, multiply, subtract
from jax_npu.compiler.passes.normalise import algebra
from small_graphs import assert_prints, given

X, Y, Z = given(2, 3), given(2, 3), given(2, 3)


def test_a_divisor_of_a_divisor_is_a_factor():
    assert algebra.factors(divide(X, divide(Y, Z))) == [(X, 1), (Y, -1), (Z, 1)]


def test_one_is_no_factor():
    assert algebra.factors(divide(1, X)) == [(X, -1)]


def test_a_product_stays_whole_if_asked_or_if_it_is_too_deep():
    inner = multiply(X, Y)
    assert algebra.factors(multiply(inner, Z), whole=[inner]) == [(inner, 1), (Z, 1)]
    assert algebra.factors(multiply(inner, Z), depth=1) == [(inner, 1), (Z, 1)]


def test_terms_carry_their_signs():
    assert algebra.terms(subtract(X, subtract(Y, Z))) == [(X, 1), (Y, -1), (Z, 1)]


def test_a_product_is_one_term():
    product = multiply(X, Y)
    assert algebra.terms(add(product, Z)) == [(product, 1), (Z, 1)]


def test_factors_are_put_together_again():
    assert_prints(
        [algebra.product(X, [(Y, -1), (X, 1)])],
        """
        %0 = input : f32[2,3]
        %1 = input : f32[2,3]
        %2 = divide %0 %1 : f32[2,3]
        %3 = multiply %2 %0 : f32[2,3]
        """,
    )


def test_a_factor_is_removed_once_and_only_if_it_is_there():
    every = [(X, 1), (X, 1), (Y, -1)]
    assert algebra.without(every, (X, 1)) == [(X, 1), (Y, -1)]
    assert algebra.without(every, (X, 1), (Y, 1)) is None


def test_nested_scales_multiply():
    assert algebra.scaled(multiply(multiply(X, 2), 3)) == (6, X)


def test_a_constant_of_several_numbers_is_no_scale():
    product = multiply(X, constant([[1, 2, 3]]))
    assert algebra.scaled(product) == (1, product)


def test_a_reduction_must_match_in_kind_operand_and_any_given_axes():
    total = ops.ReduceSum(X, (1,))
    assert algebra.is_reduction(total, ops.ReduceSum, X)
    assert algebra.is_reduction(total, ops.ReduceSum, X, (1,))
    assert not algebra.is_reduction(total, ops.ReduceMean, X)
    assert not algebra.is_reduction(total, ops.ReduceSum, Y)
    assert not algebra.is_reduction(total, ops.ReduceSum, X, (0,))


def test_an_exp_is_shifted_only_by_the_maximum_of_its_own_operand():
    peak = ops.ReduceMax(X, (1,))
    assert algebra.is_shifted_exp(ops.Exp(subtract(X, peak)))
    assert not algebra.is_shifted_exp(ops.Exp(subtract(X, peak)), (0,))
    assert not algebra.is_shifted_exp(ops.Exp(subtract(Y, peak)))
    assert not algebra.is_shifted_exp(ops.Exp(X))
