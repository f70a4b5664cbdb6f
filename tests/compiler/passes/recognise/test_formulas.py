from jax_npu.compiler.passes.recognise.formulas import are_equal, erf, exp, log

TOLERANCE = 1e-6


def relu(x):
    return max(x, 0)


def sigmoid(x):
    return 1 / (1 + exp(x * -1))


def test_two_spellings_of_a_quotient_are_equal():
    assert are_equal(lambda x: exp(x) / (exp(x) + 1), sigmoid, TOLERANCE)


def test_exponentials_at_different_rates_differ():
    assert not are_equal(lambda x: sigmoid(x * 1.01), sigmoid, TOLERANCE)


def test_erf_is_known_to_be_odd():
    assert are_equal(lambda x: 1 - erf(x * -1), lambda x: 1 + erf(x), TOLERANCE)


def test_two_spellings_of_softplus_are_equal():
    assert are_equal(lambda x: x + log(1 + exp(x * -1)), lambda x: log(1 + exp(x)), TOLERANCE)


def test_a_coefficient_may_be_off_by_the_tolerance_and_no_more():
    assert are_equal(lambda x: relu(x) * 1.0000001, relu, TOLERANCE)
    assert not are_equal(lambda x: relu(x) * 1.00001, relu, TOLERANCE)


def test_an_extra_term_is_a_difference_however_small_it_is():
    assert not are_equal(lambda x: relu(x) + x * x * 1e-20, relu, TOLERANCE)


def test_functions_that_differ_on_a_narrow_piece_differ():
    assert not are_equal(lambda x: 0 if 100 < x < 100.1 else relu(x), relu, TOLERANCE)


def test_functions_that_differ_only_where_they_switch_differ():
    assert not are_equal(lambda x: 1 if x >= 0 else 0, lambda x: 1 if x > 0 else 0, TOLERANCE)


def test_a_function_without_a_normal_form_is_not_even_proved_equal_to_itself():
    assert not are_equal(lambda x: exp(exp(x)), lambda x: exp(exp(x)), TOLERANCE)
