"""The kernels against keras.ops, on the default device. `make gpu-test` runs this."""

import numpy as np
import pytest

from tests.gpu.scenarios import SCENARIOS
from tests.support import BACKEND, assert_same, reference_path, snapshot

# The others compile each op of the reference path for each shape, which would take minutes.
ON_EVERY_BACKEND = ["deep_stack", "adam_int8_moments", "ensemble_table", "rows_skipped_step"]


@pytest.mark.parametrize("name", SCENARIOS if BACKEND == "torch" else ON_EVERY_BACKEND)
def test_the_kernels_give_the_numbers_of_the_reference_path(name):
    got = snapshot(SCENARIOS[name].run())
    with reference_path():
        expected = snapshot(SCENARIOS[name].run())
    # A last bit can tip a small format over to its next value, and later steps carry that on.
    misses = [
        np.count_nonzero(~np.isclose(a, b, rtol=1e-4, atol=1e-5, equal_nan=True))
        for a, b in zip(got, expected, strict=True)
    ]
    excess = [max(count - x.size // 100, 0) for count, x in zip(misses, got, strict=True)]
    assert sum(excess) <= 2, f"elements that differ, by tensor: {misses}"


@pytest.mark.only("torch")
@pytest.mark.parametrize("name", ["adam_long_tensor", "amsgrad_int8_moments", "ema_in_place"])
def test_two_runs_give_the_same_bits(name):
    assert_same(SCENARIOS[name].run(), SCENARIOS[name].run())
