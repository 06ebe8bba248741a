"""State trees, which Orbax saves, TensorFlow's checkpoints, and pickle."""

import copy

import keras
import pytest

import keras_opt as ko
from tests.models import averages, fit, gradients, make_data, make_model, train
from tests.support import assert_same, snapshot

pytestmark = [pytest.mark.only(path="fused"), pytest.mark.filterwarnings("error::UserWarning")]


def two_averages():
    rule = ko.FusedAdam(0.05, use_ema=True, gradient_accumulation_steps=3, name="rule")
    inner = ko.ExponentialAverage(ko.Lookahead(rule, k=2, name="ahead"), 0.5, name="inner")
    return ko.ModelAverage(ko.FP16Optimizer(inner, scale_window=3, name="scaler"), name="outer")


def around_stock():
    scaler = ko.FP16Optimizer(keras.optimizers.Adam(0.05, name="rule"), name="scaler")
    return ko.StochasticWeightAverage(scaler, name="outer", start_step=0)


each_nesting = pytest.mark.parametrize("nesting", [two_averages, around_stock])
shown_or_not = pytest.mark.parametrize("is_shown", [False, True], ids=["training", "averaged"])


def trained(nesting):
    model = make_model(nesting(), "bfloat16")
    train(model.optimizer, model.weights, gradients(7))
    return model


def built(nesting):
    model = make_model(nesting(), "bfloat16")
    model.optimizer.build(model.trainable_variables)
    return model


def under_use_average(model):
    callback = ko.callbacks.UseAverage()
    callback.set_model(model)
    return callback


def assert_go_on_alike(*models):
    outcomes = []
    for model in models:
        under_use_average(model).on_train_begin()
        under_use_average(model).on_epoch_begin(0)
        train(model.optimizer, model.weights, gradients(5, start=8))
        state = snapshot([*model.weights, *model.optimizer.variables])
        outcomes.append(state + averages(model.optimizer, model.weights))
    assert_same(*outcomes)


@each_nesting
@shown_or_not
def test_a_state_tree_resumes_exactly(nesting, is_shown):
    first, second = trained(nesting), built(nesting)
    if is_shown:
        under_use_average(first).on_epoch_end(0)
    second.set_state_tree(copy.deepcopy(first.get_state_tree("numpy_array")))
    assert_go_on_alike(first, second)


@pytest.mark.once
def test_a_state_tree_from_inside_averaged_does_not_forbid_steps():
    first, second = trained(two_averages), built(two_averages)
    with first.optimizer.averaged():
        tree = copy.deepcopy(first.get_state_tree("numpy_array"))
    second.set_state_tree(tree)
    assert_go_on_alike(first, second)


@pytest.mark.once
def test_a_state_tree_resumes_under_other_automatic_names():
    first, second = trained(ko.FusedAdam), built(ko.FusedAdam)
    second.set_state_tree(copy.deepcopy(first.get_state_tree("numpy_array")))
    assert first.optimizer.name != second.optimizer.name
    assert_same(second.optimizer.variables, first.optimizer.variables)


def test_a_state_tree_taken_during_fit_holds_the_training_weights():
    def make():
        model = make_model(ko.ExponentialAverage(ko.FusedAdam(0.05, name="rule"), name="outer"))
        model.optimizer.build(model.trainable_variables)
        return model

    first, second, (x, y) = make(), make(), make_data()
    hand_over = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: second.set_state_tree(first.get_state_tree("numpy_array"))
    )
    fit(first, x, y, callbacks=[hand_over, ko.callbacks.UseAverage()])
    assert_go_on_alike(first, second)


def with_one_frozen(frozen):
    layers = [keras.layers.Dense(4, use_bias=False, name=f"d{i}") for i in range(3)]
    model = keras.Sequential([keras.Input((4,)), *layers], name="net")
    layers[frozen].trainable = False
    model.compile(ko.Lookahead(ko.FusedAdam(0.05, name="rule"), k=2, name="outer"), "mse")
    model.optimizer.build(model.trainable_variables)
    return model


@pytest.mark.parametrize("way", ["tree", pytest.param("tf", marks=pytest.mark.only("tensorflow"))])
def test_state_for_other_layers_pulls_no_weight_toward_theirs(way, tmp_path):
    first, second = with_one_frozen(2), with_one_frozen(0)
    train(first.optimizer, first.trainable_variables, gradients(4, [(4, 4)] * 2))

    def restore():
        if way == "tree":
            second.set_state_tree(first.get_state_tree("numpy_array"))
        else:
            import tensorflow as tf

            saved = tf.train.Checkpoint(model=first, optimizer=first.optimizer)
            restored = tf.train.Checkpoint(model=second, optimizer=second.optimizer)
            restored.restore(saved.save(tmp_path / "run")).expect_partial()
        before = snapshot(second.weights)
        second.optimizer.learning_rate = 0.0
        train(second.optimizer, second.trainable_variables, gradients(2, [(4, 4)] * 2))
        return before

    if way == "tree":  # Keras would skip the weights whose layer is frozen in only one
        before = snapshot(second.weights)
        with pytest.raises(ValueError, match=r"net/d0/kernel.*freeze the same layers"):
            restore()
    else:
        with pytest.warns(UserWarning, match="afresh"):
            before = restore()
    assert_same(second.weights, before)


@pytest.mark.only("tensorflow")
def test_a_checkpoint_restored_under_a_traced_step_is_checked_at_once(tmp_path):
    import tensorflow as tf

    (first, second), x = map(with_one_frozen, (2, 0)), gradients(1, [(8, 4)])[0][0]
    for model in (first, second):
        fit(model, x, x)
    paths = [tf.train.Checkpoint(model=m).save(tmp_path / str(id(m))) for m in (first, second)]
    with pytest.warns(UserWarning, match="afresh"):
        tf.train.Checkpoint(model=second).restore(paths[0]).expect_partial()

    # Going back to its own, it trains on, and a later trace finds nothing amiss.
    outcomes = []
    for retraces in (False, True):
        tf.train.Checkpoint(model=second).restore(paths[1])
        fit(second, x, x)
        second.make_train_function(force=retraces)
        fit(second, x, x)
        outcomes.append(snapshot([*second.weights, *second.optimizer.variables]))
    assert_same(*outcomes)
