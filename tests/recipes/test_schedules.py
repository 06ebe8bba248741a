"""Schedules for more than the rate, and skipping without a loss scaler."""

import keras
import numpy as np
import pytest

import keras_opt as ko
from tests.models import (
    averages,
    fit,
    gradients,
    make_data,
    make_model,
    make_variables,
    overflowing,
    train,
)
from tests.recipes import recipe
from tests.rules.table import RULES
from tests.support import assert_close, assert_same, snapshot, tensor, variable

schedules = keras.optimizers.schedules


@pytest.mark.parametrize(
    ("period", "counts"), [(None, "calls"), (3, "calls"), (3, "updates"), (None, "updates")]
)
def test_the_recipe_gives_torchs_numbers_across_a_save(period, counts, tmp_path):
    model = make_model(recipe.ours(gradient_accumulation_steps=period, schedule_counts=counts))
    train(model.optimizer, model.weights, recipe.calls()[:6])
    model.save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    train(model.optimizer, model.weights, recipe.calls()[6:])
    assert_close(model.weights, recipe.in_torch(period or 1, counts == "calls"))
    assert int(model.optimizer.skipped_steps) == 2


def test_a_compiled_step_follows_the_schedules_and_skips():
    x, y = make_data(6, spoiled=[2])
    compiled, eager = make_model(recipe.ours()), make_model(recipe.ours(), run_eagerly=True)
    fit(compiled, x, y)
    fit(eager, x, y)
    assert_close(compiled.weights, eager.weights)
    assert (int(compiled.optimizer.iterations), int(compiled.optimizer.skipped_steps)) == (5, 1)


def takes_a_schedule(entry, name):
    declared = entry.cls._arguments[name]
    is_float = isinstance(declared.default, float) and name != "learning_rate"
    is_of_keras = declared.is_in_kwargs and name != "weight_decay"
    is_of_the_iteration = name.startswith(("muon_", "ns_"))
    recovers_the_average = (entry.cls, name) == (ko.ScheduleFreeAdamW, "beta_1")
    return is_float and not any(
        (declared.is_fixed, is_of_keras, is_of_the_iteration, recovers_the_average)
    )


@pytest.mark.parametrize("entry", RULES.values(), ids=RULES)
def test_a_schedule_does_what_setting_the_argument_before_each_step_does(entry):
    numbers = entry.make().get_config()
    values = {
        name: (0.75 * numbers[name], numbers[name])
        for name in entry.cls._arguments
        if takes_a_schedule(entry, name) and numbers[name]
    }
    given = {name: schedules.PiecewiseConstantDecay([1], list(x)) for name, x in values.items()}
    scheduled, by_hand, steps = make_variables(), make_variables(), gradients(4)
    train(entry.make(**given), scheduled, steps)
    optimizer = entry.make(**{name: first for name, (first, _) in values.items()})
    train(optimizer, by_hand, steps[:2])
    for name, (_, second) in values.items():
        setattr(optimizer, name, second)
    train(optimizer, by_hand, steps[2:])
    assert_close(scheduled, by_hand, rtol=2e-4, atol=2e-5)


def test_an_averages_decay_may_be_a_schedule():
    decay = schedules.PolynomialDecay(0.5, 4, 0.9)
    variables, optimizer = make_variables(), ko.ExponentialAverage(ko.FusedSGD(0.1), decay, False)
    optimizer = type(optimizer).from_config(optimizer.get_config())
    expected = None
    for count, grads in enumerate(gradients(5)):
        train(optimizer, variables, [grads])
        keep, now = float(decay(count)), snapshot(variables)
        expected = [keep * a + (1 - keep) * w for a, w in zip(expected or now, now, strict=True)]
    assert_close(averages(optimizer, variables), expected)


@pytest.mark.parametrize(
    ("make", "name", "values"),
    [
        (lambda **x: ko.Lookahead(ko.FusedSGD(0.1), k=2, **x), "alpha", (0.25, 0.75)),
        (
            lambda **x: ko.FP16Optimizer(ko.FusedSGD(0.1), scale_window=1, **x),
            "scale_factor",
            (2, 4),
        ),
    ],
)
def test_a_wrappers_float_argument_may_be_a_schedule(make, name, values):
    scheduled, by_hand, steps = make_variables(), make_variables(), gradients(4)
    train(first := make(**{name: schedules.PiecewiseConstantDecay([1], values)}), scheduled, steps)
    train(second := make(**{name: values[0]}), by_hand, steps[:2])
    setattr(second, name, values[1])
    train(second, by_hand, steps[2:])
    assert_close([*scheduled, first.loss_scale], [*by_hand, second.loss_scale])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda s: ko.FusedAdam(beta_1=s(1.5, 4)), r"beta_1\(0\)"),
        (lambda s: ko.FusedMuon(muon_a=s(0.1, 4)), "muon_a"),
        (lambda s: ko.ScheduleFreeAdamW(beta_1=s(0.9, 4)), "beta_1"),
        (lambda s: ko.FusedAdam(schedule_counts="steps"), "schedule_counts"),
    ],
)
def test_a_schedule_that_cannot_work_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make(schedules.PolynomialDecay)


NESTINGS = {
    **{name: entry.make for name, entry in RULES.items()},
    "wrapped": lambda **given: ko.ExponentialAverage(ko.Lookahead(ko.FusedAdam(**given), k=2), 0.5),
    "accumulating": lambda **given: ko.FusedAdam(gradient_accumulation_steps=2, **given),
}


@pytest.mark.parametrize("make", NESTINGS.values(), ids=NESTINGS)
def test_a_skipped_call_leaves_no_trace(make):
    variables, clean, steps = make_variables("bfloat16"), make_variables("bfloat16"), gradients(4)
    optimizer = make(skip_nonfinite=True)
    train(optimizer, variables, [overflowing(np.nan), steps[0], overflowing(), *steps[1:]])
    train(make(skip_nonfinite=True), clean, steps)
    assert_same(variables, clean)
    assert int(optimizer.skipped_steps) == 2


def test_one_half_of_a_pair_skips_for_both():
    layer = ko.layers.SparseEmbedding(3, 4)
    layer.build()
    variables = [*layer.weights, variable(np.ones(4))]
    rules = ko.RowwiseAdagrad(0.1), ko.FusedAdam(0.1, skip_nonfinite=True)
    optimizer, before = ko.SparseDense(*rules), snapshot(variables)
    rows = ko.SparseRows(np.array([1]), tensor(np.full((1, 4), np.nan)))
    optimizer.apply([rows, tensor(np.ones(4))], variables)
    assert_same(variables, before)
    assert int(optimizer.skipped_steps) == 1


@pytest.mark.parametrize("restarts", [False, True])
def test_carry_state_may_start_the_schedules_again_and_keeps_the_counts(restarts):
    variables, old, new = make_variables(), ko.FusedAdam(0.1), ko.FusedAdam(recipe.RATE)
    train(old, variables, gradients(5))
    ko.carry_state(old, new, variables, restart_schedule=restarts)
    assert float(new.learning_rate) == float(recipe.RATE(0 if restarts else 5))
    assert new.state_of(variables[0])["steps"] == 5


def test_stateless_scale_loss_reads_the_scale_from_the_values_it_is_given():
    variables, optimizer = make_variables(), ko.FP16Optimizer(ko.FusedAdam(), init_scale=8.0)
    optimizer.build(variables)
    _, state = optimizer.stateless_apply(
        [v.value for v in optimizer.variables],
        [tensor(g) for g in overflowing()],
        [v.value for v in variables],
    )
    assert float(optimizer.stateless_scale_loss(state, tensor(1.0))) == 4.0
    assert float(optimizer.scale_loss(tensor(1.0))) == 8.0
