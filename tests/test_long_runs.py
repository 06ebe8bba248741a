"""Training goes on past 2^31 updates, where the int32 counts of JAX and torch end."""

import keras
import numpy as np
import pytest

import keras_opt as ko
from tests.support import assert_close, tensor, to_numpy, variable

START, CALLS = 2**31 - 8, 24  # START is a multiple of 2, 3, 4 and 5


def aged(optimizer, variables, start=START):
    """Builds `optimizer` with every count at `start`, as a long run would leave it."""
    optimizer.build(variables)
    counts = ("iteration", "steps", "samples", "calls_since_rescale", "calls_since_overflow")
    for each in optimizer.variables:
        if each.name in counts:
            each.assign(np.full(each.shape, start))
    return optimizer


def history(optimizer, w, gradient=lambda: tensor([1.0])):
    found = []
    for _ in range(CALLS):
        optimizer.apply([gradient()], [w])
        found.append(to_numpy(w).ravel()[0])
    return np.array(found)


@pytest.mark.parametrize("has_all_gradients", [True, False])
def test_adam_keeps_its_step_size(has_all_gradients):
    w, other, optimizer = variable([0.0]), variable([0.0]), ko.FusedAdam(0.125)
    aged(optimizer, [w, other]).set_state_of(w, {"m": np.ones(1), "v": np.ones(1)})
    for _ in range(CALLS):
        optimizer.apply([tensor([1.0]), tensor([1.0]) if has_all_gradients else None], [w, other])
    assert_close([w], [np.array([-0.125 * CALLS])])
    assert optimizer.state_of(w)["steps"] > 0.99 * START


def test_a_schedule_keeps_its_last_rate_under_fit_with_accumulation():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, None, False, "zeros")])
    rate = keras.optimizers.schedules.PiecewiseConstantDecay([1000], [1.0, 0.125])
    optimizer = ko.FusedSGD(rate, gradient_accumulation_steps=3)
    model.compile(aged(optimizer, model.trainable_variables), lambda _, y: y)
    model.fit(np.ones((CALLS, 1)), np.ones((CALLS, 1)), batch_size=1, verbose=0)
    assert_close(model.weights, [np.array([[-0.125 * CALLS / 3]])])
    assert to_numpy(optimizer.iterations) >= START // 3


PERIODIC = {
    "accumulation": lambda: ko.FusedSGD(1.0, gradient_accumulation_steps=5),
    "lookahead": lambda: ko.Lookahead(ko.FusedSGD(1.0), k=5),
    "use_ema": lambda: ko.FusedSGD(
        1.0, use_ema=True, ema_overwrite_frequency=3, gradient_accumulation_steps=2
    ),
    "average": lambda: ko.ExponentialAverage(ko.FusedSGD(1.0), 0.5, every=3),
    "scaler": lambda: ko.FP16Optimizer(ko.FusedSGD(1.0), 1.0, scale_window=5),
}


@pytest.mark.parametrize("make", PERIODIC.values(), ids=PERIODIC)
def test_a_period_goes_on_as_it_does_early_in_a_run(make):
    def run(start):
        w = variable([0.0])
        optimizer = aged(make(), [w], start)
        weights = history(optimizer, w)
        counts = [to_numpy(x) for x in optimizer.variables if "int" in x.dtype]
        assert all((count >= 0).all() for count in counts)
        return [weights, *(x for x in optimizer.variables if "float" in x.dtype)]

    assert_close(run(START), run(6000))


def test_a_late_sample_still_moves_a_plain_mean():
    w, stride = variable([0.0]), 262147  # one sample stands for so many
    optimizer = ko.StochasticWeightAverage(ko.FusedSGD(1.0), start_step=5)
    history(aged(optimizer, [w], 2**31 // stride * stride - 12), w)
    with optimizer.averaged():
        np.testing.assert_allclose(to_numpy(w), -12 * stride / 2**31, rtol=1e-3)


@pytest.mark.parametrize("start", [START, START - 120])  # after the last count, and across it
@pytest.mark.parametrize("mode", ["iteration", "counter", "table"])
def test_a_rows_clocks_keep_time(mode, start):
    def run(start):
        table = variable([[0.0], [0.0]])
        optimizer = ko.EnsembleRowwiseAdagrad(
            momentum=0.5, step_ema=3, step_swap=5, step_mode=mode, learning_rate=1.0
        )
        aged(optimizer, [table], start)
        for clock in (x for x in optimizer.variables if "int" in x.dtype and x.shape[:1] == (2,)):
            clock.assign(np.full(clock.shape, start))
        return history(optimizer, table, lambda: ko.SparseRows([0], tensor([[1.0]])))

    assert_close([run(start - 15)], [run(5985)])
