"""A twin takes over the run of a stock optimizer, from its file or with `adopt`."""

import warnings

import keras
import pytest

import keras_opt as ko
from tests.models import fit, gradients, make_data, make_model
from tests.support import assert_close, assert_same, snapshot
from tests.twins.calls import EVERYTHING, NAMES, SCHEDULE, UNUSUAL, step

stock, ours = keras.optimizers, ko.optimizers
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def go_on(models, calls):
    for model in models:
        step(model.optimizer, model.trainable_variables, calls)
        model.optimizer.finalize_variable_values(model.trainable_variables)
    assert_close(models[0].weights, models[1].weights, atol=2e-5)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.weights.h5"


@pytest.mark.parametrize("way", ["adopt", "file", "file, built"])
@pytest.mark.parametrize("is_plain", [True, False])
@pytest.mark.parametrize("name", NAMES)
def test_it_goes_on_as_the_stock_optimizer_does(name, is_plain, way, path):
    def new_model(module):
        arguments = {"learning_rate": SCHEDULE, **UNUSUAL[name], **EVERYTHING}
        optimizer = getattr(module, name)(**{"learning_rate": 0.1} if is_plain else arguments)
        optimizer.exclude_from_weight_decay(var_names=["bias"])
        return make_model(optimizer)

    calls, unbroken = gradients(9), new_model(stock)
    step(unbroken.optimizer, unbroken.weights, calls[:5])
    if way == "adopt":
        model = new_model(stock)
        step(model.optimizer, model.weights, calls[:5])
        assert ko.adopt(model) is model.optimizer
    else:
        unbroken.save_weights(path)
        model = new_model(ours)
        if way == "file, built":
            step(model.optimizer, model.weights, calls[:3])
        model.load_weights(path)
    assert type(model.optimizer) is getattr(ours, name)
    assert int(model.optimizer.iterations) == int(unbroken.optimizer.iterations)
    go_on([model, unbroken], calls[5:])


@pytest.mark.parametrize("way", ["adopt", "file"])
def test_a_float16_recipe_ends_where_the_unbroken_run_does(way, path):
    def new_model(module):
        optimizer = module.AdamW(stock.schedules.CosineDecay(0.02, 24), 0.1, epsilon=1e-3)
        return make_model(
            module.LossScaleOptimizer(optimizer, 2.0**8, dynamic_growth_steps=5), "mixed_float16"
        )

    data, unbroken, model = make_data(8), new_model(stock), new_model(stock)
    for each in (unbroken, model):
        fit(each, *data)
    if way == "adopt":
        assert isinstance(ko.adopt(model), ko.FP16Optimizer)
    else:
        model.save_weights(path)
        (model := new_model(ours)).load_weights(path)
    for each in (unbroken, model):
        fit(each, *data)
    assert_close(model.weights, unbroken.weights, atol=1e-4)
    assert float(model.optimizer.scale_loss(1.0)) == 2.0**11


def test_a_wrapper_around_a_stock_optimizer_resumes_around_its_twin(path):
    unbroken, model = (make_model(ko.Lookahead(x.Adam(0.1), k=3)) for x in (stock, ours))
    step(unbroken.optimizer, unbroken.weights, gradients(4))
    unbroken.save_weights(path)
    model.load_weights(path)
    go_on([model, unbroken], gradients(4))


def test_a_file_that_waits_for_the_build_can_be_saved_again(path):
    unbroken, between, model = (make_model(x.Nadam(0.1)) for x in (stock, ours, ours))
    step(unbroken.optimizer, unbroken.weights, gradients(4))
    for source, target in ((unbroken, between), (between, model)):
        source.save_weights(path)
        target.load_weights(path)
    go_on([model, unbroken], gradients(4))


@pytest.mark.parametrize("is_built", [False, True])
@pytest.mark.parametrize(
    "saved",
    [
        lambda: stock.SGD(0.5, 0.9),  # with slots of the same shapes
        lambda: stock.RMSprop(0.5, centered=True),
        lambda: ko.FusedAdam(0.5),
    ],
)
def test_the_file_of_another_optimizer_gives_only_its_weights(saved, is_built, path):
    source, model, fresh = map(make_model, (saved(), ours.RMSprop(0.01), stock.RMSprop(0.01)))
    step(source.optimizer, source.weights, gradients(2))
    source.save_weights(path)
    fresh.set_weights(source.get_weights())
    if is_built:
        model.optimizer.build(model.weights)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.load_weights(path)
        go_on([model, fresh], gradients(3))
    assert any("does not fit this RMSprop" in str(each.message) for each in caught)


def test_it_says_when_the_files_rate_replaces_one_that_keras_would_keep(path):
    source, model = make_model(stock.Adam(0.5)), make_model(ours.Adam(0.25))
    step(source.optimizer, source.weights, gradients(2))
    source.save_weights(path)
    with pytest.warns(UserWarning, match=r"rate of 0\.5 and not at 0\.25"):
        model.load_weights(path)
    for each in (source, model):
        each.optimizer.learning_rate = 0.125
    go_on([model, source], gradients(3))


def test_adopt_takes_changes_and_the_model_saves(tmp_path):
    model, data = make_model(stock.Adam(0.05)), make_data()
    fit(model, *data)
    ko.adopt(model, state_dtype="bfloat16", amsgrad=True, groups=[ko.no_decay()])
    fit(model, *data)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras").optimizer
    assert (type(loaded), loaded.state_dtype, int(loaded.iterations)) == (ours.Adam, "bfloat16", 8)


@pytest.mark.parametrize(
    ("make", "changes", "message"),
    [
        (lambda: None, {}, "no optimizer"),
        (stock.Muon, {}, "Muon"),
        (type("Adam", (stock.Adam,), {}), {}, "Keras's own"),
        (ours.Adam, {}, "carry_state"),
        (stock.Adam, {"state_dtype": "int4"}, "state_dtype"),
    ],
)
def test_what_cannot_be_adopted_is_left_as_it_was(make, changes, message):
    model = make_model(optimizer := make())
    before = snapshot(model.weights)
    with pytest.raises(ValueError, match=message):
        ko.adopt(model, **changes)
    assert getattr(model, "optimizer", None) is optimizer
    assert_same(model.weights, before)


def test_another_rule_refuses_a_stock_file_and_points_to_the_twins(path):
    source, model = make_model(stock.AdamW()), make_model(ko.FusedAdam())
    step(source.optimizer, source.weights, gradients(1))
    source.save_weights(path)
    with pytest.raises(ValueError, match=r"keras_opt\.optimizers"):
        model.load_weights(path)
