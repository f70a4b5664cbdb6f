import jax_npu
import manual
from support import assert_close


def test_int8_weights_stay_int8_on_the_device(cost_model, caplog):
    recipe = manual.run("Qwix")
    actual = manual.in_one_launch(recipe.predict, caplog)
    (region,) = jax_npu.explain(recipe.apply, recipe.params, recipe.x).to_dict()["regions"]
    assert region["weight_bytes"] < 1.1 * 1024 * 1024
    assert_close(actual, manual.run("Qwix", "cpu").predict())
