"""FusedAdam with moments in 16 or 8 bits, and 16-bit variables with no master."""

import numpy as np
import pytest

import keras_opt as ko
from tests.support import assert_close, reference_path, snapshot, tensor, to_numpy, variable

pytestmark = pytest.mark.only(path="fused")
once = pytest.mark.once  # long runs of the kernel that all backends share
small = pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])

SIZE = 1000  # 15 whole blocks of the int8 state, and part of one
RATE = 0.01


def noisy(steps, seed=0):
    """Gradients with a drift, whose sizes differ a hundredfold within a block."""
    rng = np.random.default_rng(seed)
    sizes, drift = 10 ** rng.uniform(-2, 0, SIZE), rng.choice([-1, 1], SIZE)
    return sizes * (drift + rng.normal(size=(steps, SIZE)))


def moves(gradients, **options):
    """Each step's change of each weight, in units of the learning rate."""
    w, optimizer, found = variable(np.zeros(SIZE)), ko.FusedAdam(RATE, **options), []
    for gradient in gradients:
        w.assign(np.zeros(SIZE, "float32"))
        optimizer.apply([tensor(gradient)], [w])
        found.append(to_numpy(w) / RATE)
    return np.array(found)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("float32", {"state_dtype": "bfloat16", "amsgrad": True}),
        ("float32", {"state_dtype": "int8", "amsgrad": True}),
        ("bfloat16", {"state_dtype": "int8", "master_weights": False}),
        ("float16", {"master_weights": False}),
    ],
)
def test_both_paths_round_alike(dtype, options):
    def run():
        w, optimizer = variable(np.linspace(-1, 1, 70), dtype), ko.FusedAdam(RATE, **options)
        for gradient in noisy(3):
            optimizer.apply([tensor(gradient[:70])], [w])
        return snapshot([w, *optimizer.variables])

    fused = run()
    with reference_path():
        assert_close(fused, run())


@once
@small
def test_the_second_moment_decays_though_each_change_is_under_half_a_gap(state_dtype):
    gradients = np.concatenate([np.ones((1, SIZE)), np.full((1000, SIZE), 1e-3)])
    last = [moves(gradients, state_dtype=dtype)[-1] for dtype in (state_dtype, "float32")]
    # A `v` that never fell would give 0.6 of float32's step.
    assert np.median(last[0] / last[1]) == pytest.approx(1, abs=0.05)


def rare():
    return noisy(400) * (np.random.default_rng(1).random((400, SIZE)) < 0.01)


def tiny_beside_large():
    return noisy(200) * 10.0 ** np.random.default_rng(1).integers(-22, 7, SIZE)


def suddenly_large():
    gradients = noisy(300) * 1e-4
    gradients[200, ::7] = 1e6
    return gradients


@once
@small
@pytest.mark.parametrize("gradients", [rare, tiny_beside_large, suddenly_large])
def test_no_step_is_much_larger_than_float32s_largest(state_dtype, gradients):
    largest = [np.abs(moves(gradients(), state_dtype=d)).max() for d in (state_dtype, "float32")]
    assert largest[0] < 2 * largest[1]


@once
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_without_a_master_updates_under_half_a_gap_add_up(dtype):
    w, optimizer = variable(np.ones(SIZE), dtype), ko.FusedAdam(1e-4, master_weights=False)
    for _ in range(200):
        optimizer.apply([tensor(np.ones(SIZE))], [w])
    assert to_numpy(w).mean() == pytest.approx(0.98, abs=1.5e-3)


@once
@pytest.mark.parametrize(
    ("options", "least", "most"),
    [
        ({}, 12, 12.01),
        ({"master_weights": False}, 8, 8.01),
        ({"master_weights": False, "state_dtype": "bfloat16"}, 4, 4.01),
        ({"master_weights": False, "state_dtype": "int8"}, 2, 2.25),
    ],
)
def test_bytes_for_each_bfloat16_parameter(options, least, most):
    optimizer = ko.FusedAdam(**options)
    optimizer.build([variable(np.zeros((100, 100)), "bfloat16")])
    assert least <= sum(ko.memory_report(optimizer).values()) / 100**2 <= most
