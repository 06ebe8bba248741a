"""The kernels against keras.ops, on the default device. `make gpu-test` runs this."""

import dataclasses

import numpy as np
import pytest

from tests.gpu.scenarios import SCENARIOS
from tests.support import BACKEND, assert_same, reference_path, snapshot

# The other backends compile each op of the reference path for each shape. All would take minutes.
SHORT = {
    name: dataclasses.replace(SCENARIOS[name], shapes=SCENARIOS[name].shapes[-2:], steps=3)
    for name in ("full_stack_dithered", "adam_int8_moments", "rows_skipped_step")
}
CHOSEN = SCENARIOS if BACKEND == "torch" else SHORT


@pytest.mark.parametrize("name", CHOSEN)
def test_the_kernels_give_the_numbers_of_the_reference_path(name):
    got = snapshot(CHOSEN[name].run())
    with reference_path():
        expected = snapshot(CHOSEN[name].run())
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
