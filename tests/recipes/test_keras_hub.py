import keras
import numpy as np

import manual
from support import PORT_BYTES, counting

IDS = np.random.default_rng(0).integers(0, 4096, 256)
CACHE = 2 * 2 * 256 * 4 * 64  # numbers: layers, keys and values, positions, heads, and their size


def recipe(device):
    keras.utils.set_random_seed(0)
    return manual.run("KerasHub", device)


def test_a_token_is_one_launch_that_copies_no_cache(cost_model):
    generate = recipe("npu").generate
    with counting() as first:
        generate(IDS[:-4])
    with counting() as short:
        generate(IDS[:-4])
    with counting() as long:
        actual = generate(IDS[:-20])
    assert (first["host_fallbacks"], long["host_fallbacks"], long["device_compiles"]) == (0, 0, 0)
    assert long["region_calls"] - short["region_calls"] == 16
    assert long["bytes_copied"] - short["bytes_copied"] < 16 * PORT_BYTES * CACHE / 10
    assert len(set(actual[-20:])) > 5
    np.testing.assert_array_equal(actual, recipe("cpu").generate(IDS[:-20]))
