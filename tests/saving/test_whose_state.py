"""State goes to the variable that it was made for, and a load changes all of it or none."""

import warnings

import keras
import numpy as np
import pytest

import keras_opt as ko
from tests.models import Loop, draw, fit, full_stack, gradients, number, ours, train
from tests.saving.test_histories import SHAPES, kernels, new_model
from tests.support import assert_close, assert_same, snapshot

pytestmark = [pytest.mark.only(path="fused"), pytest.mark.filterwarnings("error::UserWarning")]
once = pytest.mark.once

X = np.random.default_rng(0).normal(size=(8, 4)).astype("float32")
EARLIER, LATER = gradients(4, SHAPES), gradients(3, SHAPES, start=5)


def compiled(nest=full_stack, frozen=()):
    model = new_model()
    for i in frozen:
        model.layers[i].trainable = False
    model.compile(nest(ours), "mse")
    return model


def trained(nest=full_stack, frozen=()):
    model = compiled(nest, frozen)
    go_on(model, EARLIER)
    return model


def go_on(model, steps=LATER):
    unfrozen = [i for i, layer in enumerate(model.layers) if layer.trainable]
    train(model.optimizer, kernels(model, unfrozen), [[g[i] for i in unfrozen] for g in steps])


def without(frozen, steps):
    return [[None if i in frozen else g for i, g in enumerate(grads)] for grads in steps]


def weights_file(model, folder):
    model.save_weights(folder / "model.weights.h5")
    return folder / "model.weights.h5"


def reloaded(model, folder):
    model.save(folder / "model.keras")
    return keras.saving.load_model(folder / "model.keras")


@pytest.mark.parametrize("builds_first", [True, False])
def test_variables_in_another_order_get_their_own_state(builds_first, tmp_path):
    model, path = compiled(), weights_file(trained(), tmp_path)
    if builds_first:
        model.optimizer.build(model.trainable_variables[::-1])
    model.load_weights(path)
    model.optimizer.build(model.trainable_variables[::-1])
    go_on(model)
    Loop(full_stack, SHAPES).train(EARLIER + LATER).check(model.optimizer, kernels(model))


def test_a_model_whose_frozen_layers_have_changed_loads_with_the_state_of_the_rest(tmp_path):
    def nest(o):
        return o.Lookahead(o.FusedAdam(0.05), k=3)

    model = trained(nest, frozen=[2])
    model.layers[0].trainable, model.layers[2].trainable = False, True
    with pytest.warns(UserWarning, match=f"{model.layers[2].name}/kernel.*starts afresh"):
        model = reloaded(model, tmp_path)
    go_on(model)
    loop = Loop(nest, SHAPES).train(without([2], EARLIER) + without([0], LATER))
    assert_close(kernels(model)[1:], loop.weights[1:])


@once
def test_a_group_stays_with_its_variable_when_an_earlier_one_is_frozen(tmp_path):
    model = new_model()
    groups = [ko.Group(f"{model.layers[1].name}/", learning_rate_scale=0.0)]
    model.layers[2].trainable = False
    model.compile(ko.FusedAdam(0.05, groups=groups), "mse")
    go_on(model, EARLIER)
    model.layers[0].trainable, model.layers[2].trainable = False, True
    with pytest.warns(UserWarning, match="starts afresh"):
        model = reloaded(model, tmp_path)
    go_on(model)
    assert_same(kernels(model, [1]), draw(0, SHAPES)[1:2])
    assert (snapshot(kernels(model, [2]))[0] != draw(0, SHAPES)[2]).all()


@once
def test_a_second_load_leaves_nothing_of_the_first(tmp_path):
    model, first = compiled(), trained()
    go_on(first)
    model.load_weights(weights_file(first, tmp_path))
    with pytest.warns(UserWarning, match="holds no state"):
        model.load_weights(weights_file(new_model(), tmp_path))
    go_on(model)
    Loop(full_stack, SHAPES).train(LATER).check(model.optimizer, kernels(model))


@once
def test_weights_without_state_restart_the_copies_of_a_built_optimizer(tmp_path):
    model = trained()
    with pytest.warns(UserWarning, match="holds no state"):
        model.load_weights(weights_file(new_model(), tmp_path))
    with model.optimizer.averaged():
        assert_same(kernels(model), draw(0, SHAPES))


@pytest.mark.parametrize("layer", ["Dense", "SparseEmbedding"])
def test_adapters_that_keras_merged_come_back_as_they_were(layer, tmp_path):
    def make():
        dense = layer == "Dense"
        adapted = (
            keras.layers.Dense(4, use_bias=False) if dense else ko.layers.SparseEmbedding(4, 4)
        )
        model = keras.Sequential([keras.Input((4,)), adapted])
        adapted.enable_lora(4)
        model.compile(ko.ExponentialAverage(ko.Lookahead(ko.FusedAdam(0.05), k=1), 0.5), "mse")
        model.optimizer.build(model.trainable_variables)
        return model

    first, second, x = make(), make(), np.eye(4, dtype="float32")
    train(first.optimizer, first.trainable_variables, gradients(4, SHAPES[:2]))
    second.load_weights(weights_file(first, tmp_path))
    assert_same([second(x)], [first(x)])
    for model in (first, second):
        train(model.optimizer, model.trainable_variables, gradients(2, SHAPES[:2]))
    assert_same(
        second.weights + second.optimizer.variables, first.weights + first.optimizer.variables
    )


def with_amsgrad(o):
    rule = o.FusedAdam(0.5, amsgrad=True, global_clipnorm=1.0)
    return o.FP16Optimizer(o.ExponentialAverage(o.Lookahead(rule)), init_scale=4.0)


def around(stock):
    return lambda o: o.ExponentialAverage(o.Lookahead(stock(0.5)))


@pytest.mark.parametrize(
    ("own", "other"),
    [
        (full_stack, with_amsgrad),
        (around(keras.optimizers.Adam), around(keras.optimizers.Adamax)),
    ],
    ids=["ours", "stock"],
)
def test_a_refused_load_changes_no_level(own, other, tmp_path):
    model, path = trained(own), weights_file(trained(other), tmp_path)
    go_on(model)
    before = snapshot(model.optimizer.variables)
    with pytest.raises(ValueError, match="does not fit"):
        model.load_weights(path)
    assert_same(model.optimizer.variables, before)


def with_head(units):
    layers = [keras.layers.Dense(n, use_bias=False) for n in (4, units)]
    model = keras.Sequential([keras.Input((4,)), *layers])
    model.compile(ko.ExponentialAverage(ko.FusedAdam(0.05), 0.5), "mse")
    return model


@once
def test_a_load_that_a_layer_refuses_leaves_the_state_alone(tmp_path):
    old, new = with_head(1), with_head(2)
    fit(old, X, X[:, :1], epochs=3)
    fit(new, X, X[:, :2])
    before = snapshot(new.optimizer.variables)
    with pytest.raises(ValueError, match="could not be loaded"):
        new.load_weights(weights_file(old, tmp_path))
    assert_same(new.optimizer.variables, before)


@pytest.mark.parametrize("builds_first", [True, False])
def test_skip_mismatch_keeps_the_state_of_the_layers_that_load(builds_first, tmp_path):
    old, new = with_head(1), with_head(2)
    train(old.optimizer, old.weights, gradients(3, [(4, 4), (4, 1)]))
    head = snapshot(new.weights[1:])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if builds_first:
            new.optimizer.build(new.weights)
        new.load_weights(weights_file(old, tmp_path), skip_mismatch=True)
        new.optimizer.build(new.weights)
    assert any("starts afresh" in str(warning.message) for warning in caught)
    for model in (old, new):
        train(model.optimizer, model.weights[:1], gradients(2, SHAPES[:1]))
        model.optimizer.assign_average()
    assert_same(new.weights, [old.weights[0], *head])


@once
def test_a_stock_loss_scaler_around_ours_does_not_load_by_position(tmp_path):
    def nest(o):
        return keras.optimizers.LossScaleOptimizer(o.Lookahead(o.FusedAdam(0.05), k=3), 1.0)

    unbroken, model = compiled(nest), compiled(nest)
    for grads in EARLIER:
        unbroken.optimizer.apply([g.astype("float32") for g in grads], kernels(unbroken))
    model.optimizer.build(kernels(model)[::-1])
    model.load_weights(weights_file(unbroken, tmp_path))
    for each in (unbroken, model):
        train(each.optimizer.inner_optimizer, kernels(each), LATER)
    assert_same(model.weights, unbroken.weights)


def test_an_optimizer_of_one_model_is_refused_by_a_second():
    first, second = trained(), new_model()
    second.compile(first.optimizer, "mse")
    before = snapshot([*second.weights, *first.optimizer.variables])
    with pytest.raises(ValueError, match="carry_state"):
        fit(second, X, X)
    assert_same([*second.weights, *first.optimizer.variables], before)


def test_fit_follows_the_models_order_and_not_that_of_the_build():
    models = compiled(), compiled()
    for model, order in zip(models, (1, -1), strict=True):
        model.optimizer.build(model.trainable_variables[::order])
        go_on(model, EARLIER)
        fit(model, X, X)
    assert_close(models[1].weights, models[0].weights)


@once
def test_large_variables_that_differ_in_one_value_are_told_apart(monkeypatch):
    monkeypatch.setattr("keras_opt._state.chunks.VALUES_IN_A_CHUNK", 1000)
    tables = [keras.Variable("zeros", (5000, 2)) for _ in range(2)]
    saved, loaded, file = ko.LazyAdam(), ko.LazyAdam(), {}
    saved.apply([ko.SparseRows([4999], [[0.0, 1.0]]), None], tables)
    saved.save_own_variables(file)
    loaded.build(tables[::-1])
    loaded.load_own_variables(
        dict(zip(file, map(keras.ops.convert_to_numpy, file.values()), strict=True))
    )
    assert snapshot([v for v in loaded.variables if v.name == "steps"])[0].tolist() == [0, 1]


@once
def test_another_period_of_accumulation_keeps_the_count_of_updates(tmp_path):
    def every(period):
        return lambda o: o.FusedAdam(gradient_accumulation_steps=period)

    model, path = trained(every(3)), weights_file(trained(every(2)), tmp_path)
    model.load_weights(path)
    assert number(model.optimizer.iterations) == len(EARLIER) // 2


def test_state_may_be_handed_over_before_the_weights():
    first, second, file = trained(lambda o: o.FusedAdam(0.1)), compiled(lambda o: o.FusedAdam()), {}
    first.optimizer.save_own_variables(file)
    second.optimizer.build(second.trainable_variables)
    second.optimizer.load_own_variables({k: keras.ops.convert_to_numpy(x) for k, x in file.items()})
    second.set_weights(first.get_weights())
    for model in (first, second):
        go_on(model)
    assert_same(second.weights, first.weights)


@pytest.mark.parametrize("frozen", [0, 1])
def test_a_stock_optimizer_for_other_variables_keeps_its_place_in_a_schedule(frozen, tmp_path):
    model = trained(lambda o: ko.Lookahead(keras.optimizers.Adam(0.1)))
    model.optimizer.learning_rate = 0.25
    model.layers[frozen].trainable = False
    with pytest.warns(UserWarning, match="saved for other variables|Skipping"):
        optimizer = reloaded(model, tmp_path).optimizer
    assert (number(optimizer.iterations), number(optimizer.learning_rate)) == (len(EARLIER), 0.25)


@once
def test_a_model_whose_only_group_is_frozen_can_be_saved_again(tmp_path):
    model = new_model()
    model.compile(ko.FusedAdam(groups=[ko.Group(model.layers[0].name, weight_decay=0.1)]), "mse")
    go_on(model, EARLIER)
    model.layers[0].trainable = False
    again = reloaded(reloaded(model, tmp_path), tmp_path)
    assert number(again.optimizer.iterations) == len(EARLIER)
