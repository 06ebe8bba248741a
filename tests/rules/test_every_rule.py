"""What every rule in `table.py` must do.

The table also feeds the recorded cases, the check on first use, Pallas, and the tests on other
backends and on many devices. What only the shared kernel decides runs `once`, and what a backend
can get wrong runs on each, so that the suite grows by seconds with each rule.
"""

import inspect

import keras
import numpy as np
import pytest

import keras_opt as ko
from keras_opt._kernels.native import loops
from keras_opt._optimizer.base_rule import BaseRule
from tests import models
from tests.models import Loop, Pair, gradients, make_variables, overflowing, train
from tests.rules.table import DENSE, ELEMENTWISE, RULES
from tests.rules.test_small_state import noisy
from tests.saved.rules import write as saved
from tests.support import (
    assert_close,
    assert_same,
    interpreter,
    reference_path,
    snapshot,
    tensor,
    to_numpy,
    variable,
)

once, only = pytest.mark.once, pytest.mark.only
every_rule = pytest.mark.parametrize("entry", RULES.values(), ids=RULES)
dense_rules = pytest.mark.parametrize("entry", [RULES[name] for name in DENSE], ids=DENSE)
elementwise_rules = pytest.mark.parametrize(
    "entry", [RULES[name] for name in ELEMENTWISE], ids=ELEMENTWISE
)
every_variant = pytest.mark.parametrize(
    ("entry", "variant"),
    [
        pytest.param(entry, variant, id=f"{name}-{'-'.join(variant)}")
        for name, entry in RULES.items()
        for variant in ({}, *entry.variants)
    ],
)


def with_gaps(count=9):
    """The second variable starts late, and the first misses a step."""
    steps = gradients(count)
    steps[0][1] = steps[1][1] = steps[3][0] = None
    return steps


def stack(entry, **arguments):
    def nest(o):
        rule = o.rule(entry, global_clipnorm=2.0, **arguments)
        averaged = o.ExponentialAverage(o.Lookahead(rule, k=2), decay=0.8)
        averaged = o.ModelAverage(averaged, min_average_window=2, max_average_window=2)
        return o.FP16Optimizer(averaged, scale_window=3)

    return nest


def state_after(optimizer, steps, dtype="float32", shapes=models.SHAPES):
    variables = make_variables(dtype, shapes)
    train(optimizer, variables, steps)
    return snapshot([*variables, *optimizer.variables])


@once
def test_every_exported_rule_is_in_the_table():
    exported = [getattr(ko, name) for name in ko.__all__]
    rules = {item for item in exported if inspect.isclass(item) and issubclass(item, BaseRule)}
    assert rules - {ko.Rule} == {entry.cls for entry in RULES.values()}


@every_variant
def test_it_follows_its_formula_with_a_count_for_each_variable(entry, variant):
    Pair(lambda o: o.rule(entry, **variant)).train(with_gaps()).check()


@once
@every_rule
def test_its_defaults_are_those_of_its_source(entry):
    ours = inspect.signature(entry.cls.__init__).parameters
    theirs = list(inspect.signature(entry.formula).parameters.values())[5:]
    assert [ours[each.name].default for each in theirs] == [each.default for each in theirs]
    assert ours["learning_rate"].default == entry.default_rate
    assert entry.cls().weight_decay == entry.default_decay


@every_rule
def test_it_nests_accumulates_and_skips_overflows(entry):
    steps = with_gaps(8)
    steps[2:2] = [overflowing(np.nan)]
    Pair(stack(entry, gradient_accumulation_steps=2)).train(steps).check()


@every_rule
def test_it_trains_under_fit(entry):
    model, data = models.make_model(stack(entry)(models.ours)), models.make_data(7, spoiled=[2])
    models.fit(model, *data)
    Loop(stack(entry)).fit(*data).check(model.optimizer, model.weights)


@dense_rules
def test_a_16_bit_variable_follows_its_master(entry):
    Pair(lambda o: o.Lookahead(o.rule(entry), k=2), "bfloat16").train(with_gaps(5)).check()


@only("torch")
@dense_rules
@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_the_other_types_follow_the_formula(entry, dtype):
    pair = Pair(lambda o: o.rule(entry, learning_rate=0.0625), dtype).train(with_gaps())
    pair.check()
    if dtype == "float64":
        assert_close(pair.variables, pair.loop.weights, 1e-10, 1e-12)


@only("torch")
@dense_rules
def test_a_group_sets_its_own_arguments(entry):
    changed = {"weight_decay": 0.0, "learning_rate_scale": 0.5, **entry.variants[-1]}
    groups = [ko.Group("w1", **changed)]
    pair = Pair(lambda o: o.ExponentialAverage(o.rule(entry, groups=groups)))
    pair.optimizer = type(pair.optimizer).from_config(pair.optimizer.get_config())
    pair.train(with_gaps()).check()


@only("torch")
@pytest.mark.parametrize("name", [x for x in ELEMENTWISE if x != "schedulefreeadamw"])
def test_a_weight_of_minus_infinity_stays_one_without_decay(name):
    """As in a mask that is added to logits. A rule that subtracts two weights cannot keep it."""
    w = variable([-np.inf, 1.0])
    train(RULES[name].make(weight_decay=0.0), [w], [[[0.0, 1.0]]] * 2)
    assert to_numpy(w)[0] == -np.inf
    assert to_numpy(w)[1] < 1


@only("torch")
@elementwise_rules
def test_a_nan_gradient_shows_in_its_own_element_alone(entry):
    w = variable([1.0, 1.0])
    train(entry.make(), [w], [[[np.nan, 1.0]]])
    assert np.isnan(to_numpy(w)).tolist() == [True, False]


SMALL = {
    "int8": ({"state_dtype": "int8"}, "float32"),
    "bfloat16": ({"state_dtype": "bfloat16", "master_weights": False}, "bfloat16"),
}


@only(path="fused")
@dense_rules
@pytest.mark.parametrize("size", ["int8", pytest.param("bfloat16", marks=once)])
def test_both_paths_round_small_state_alike(entry, size):
    arguments, dtype = SMALL[size]
    fused = state_after(entry.make(**arguments), with_gaps(4), dtype)
    with reference_path():
        assert_close(fused, state_after(entry.make(**arguments), with_gaps(4), dtype))


@once
@elementwise_rules
@pytest.mark.parametrize(("state_dtype", "spread"), [("bfloat16", 0.02), ("int8", 0.1)])
def test_small_state_tracks_float32_over_a_long_run(entry, state_dtype, spread):
    def path(state_dtype):
        w, optimizer = variable(np.zeros(1000)), entry.make(state_dtype=state_dtype, weight_decay=0)
        trail = []
        for gradient in noisy(500):
            optimizer.apply([tensor(gradient)], [w])
            trail.append(to_numpy(w))
        return trail[-1], np.abs(np.diff(trail, axis=0)).max(), ko.memory_report(optimizer)

    (end, longest, report), (exact, exact_longest, full) = path(state_dtype), path("float32")
    assert abs((end / exact).mean() - 1) < spread / 4
    assert (end / exact).std() < spread
    assert longest < 2 * exact_longest
    small = sum(bool(slot.small) for slot in entry.make().slots((1000,)).values())
    assert full["moments"] - report["moments"] >= 2000 * small > 0


@once
@pytest.mark.parametrize("name", [name for name in DENSE if name not in ELEMENTWISE])
def test_small_state_finds_a_noisy_minimum_as_float32_does(name):
    """Some of these rules grow without bound on the endless slope of the test above."""
    rng = np.random.default_rng(0)
    target, sizes = rng.normal(size=(2, 32, 32))
    noise, schedule = rng.normal(size=(400, 32, 32)), keras.optimizers.schedules.CosineDecay

    def error(state_dtype):
        rate = schedule(max(RULES[name].arguments["learning_rate"], 0.2), 400)
        optimizer = RULES[name].make(learning_rate=rate, state_dtype=state_dtype, weight_decay=0)
        w = variable(3 * target)
        for each in noise:
            optimizer.apply([tensor(np.exp(sizes) * (to_numpy(w) - target + each))], [w])
        return np.mean((to_numpy(w) - target) ** 2)

    exact = error("float32")
    assert exact < 0.1  # from 4
    assert error("bfloat16") == pytest.approx(exact, rel=0.05)
    assert error("int8") == pytest.approx(exact, rel=0.2)


@once
@pytest.mark.uses_interpreter
@dense_rules
@pytest.mark.parametrize(("arguments", "dtype"), [({}, "float32"), *SMALL.values()])
def test_the_interpreter_gives_the_bits_of_the_compiled_loop(entry, arguments, dtype):
    shapes = ((3, 200), (4,))
    run = gradients(7, shapes), dtype, shapes
    compiled = state_after(entry.make(clipvalue=1.0, **arguments), *run)
    with interpreter():
        assert_same(state_after(entry.make(clipvalue=1.0, **arguments), *run), compiled)


@once
@pytest.mark.uses_interpreter
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *((name, {}) for name in RULES if name not in DENSE),
        ("rowwise", {"max_norm": 0.5, "weight_decay_mode": "l2"}),
        ("emainplace", {"step_ema": 2}),
        *(
            ("ensemble", {"step_mode": mode, "step_ema": 2, "step_swap": 4})
            for mode in ("counter", "iteration", "table")
        ),
    ],
)
def test_the_interpreter_gives_the_bits_of_a_compiled_row(name, arguments, dtype):
    shapes = ((3, 300), (4, 2))
    run = gradients(7, shapes), dtype, shapes
    compiled = state_after(RULES[name].make(**arguments), *run)
    with interpreter():
        assert_same(state_after(RULES[name].make(**arguments), *run), compiled)


@only(path="fused")
@every_rule
def test_a_saved_run_goes_on_bit_for_bit(entry, tmp_path):
    small = {"state_dtype": "int8"} if entry.is_dense else {}
    model, steps = models.make_model(ko.Lookahead(entry.make(**small), k=2)), with_gaps(6)
    train(model.optimizer, model.weights, steps[:3])
    model.save(tmp_path / "run.keras")
    loaded = keras.saving.load_model(tmp_path / "run.keras")
    for each in (model, loaded):
        train(each.optimizer, each.weights, steps[3:])
    assert type(loaded.optimizer.inner_optimizer) is entry.cls
    assert_same(*([*each.weights, *each.optimizer.variables] for each in (model, loaded)))


@once
@pytest.mark.parametrize("name", DENSE)
def test_its_released_file_goes_on_to_the_formulas_numbers(name):
    model = keras.saving.load_model(saved.FOLDER / f"{name}.keras")
    train(model.optimizer, model.weights, saved.AFTER)
    loop = Loop(lambda o: o.rule(RULES[name])).train([*saved.BEFORE, *saved.AFTER])
    loop.check(model.optimizer, model.weights)


@once
@every_rule
def test_its_state_is_carried_to_a_new_optimizer(entry):
    pair, steps = Pair(lambda o: o.rule(entry)), with_gaps()
    pair.train(steps[:5])
    old, pair.optimizer = pair.optimizer, entry.make()
    ko.carry_state(old, pair.optimizer, pair.variables[::-1])
    pair.train(steps[5:]).check()


def numbers_of(entry):
    """Its own real arguments that can be set to another value without changing the slots."""
    optimizer = entry.make()
    own = list(inspect.signature(entry.formula).parameters)[5:]
    values = {name: getattr(optimizer, name) for name in own if not name.startswith("initial")}
    values.pop("d0", None)  # Prodigy's first estimate
    return {name: value for name, value in values.items() if isinstance(value, float) and value}


@only("torch")
@every_rule
def test_an_argument_set_later_takes_effect_and_compiles_nothing(entry, monkeypatch):
    pair = Pair(lambda o: o.Lookahead(o.rule(entry), k=2)).train(gradients(2))
    monkeypatch.delattr(loops, "_load")
    for name, value in {**numbers_of(entry), "weight_decay": 0.1 * entry.has_decay}.items():
        setattr(pair.optimizer.inner_optimizer, name, 0.875 * value)
        pair.loop.rule.options[name] = 0.875 * value
    pair.optimizer.learning_rate = pair.loop.rule.learning_rate = 0.03125
    pair.train(gradients(6, start=3)).check()


@once
@every_rule
def test_each_argument_is_checked_and_saved(entry):
    optimizer = entry.make()
    config = optimizer.get_config()
    assert entry.cls.from_config(config).get_config() == config
    for name in list(inspect.signature(entry.cls.__init__).parameters)[1:-1]:
        assert name in config
        for bad in ([0.5], float("nan")):
            with pytest.raises(ValueError, match=name):
                entry.make(**{name: bad})
            with pytest.raises(ValueError, match=name):
                setattr(optimizer, name, bad)
    assert optimizer.get_config() == config
