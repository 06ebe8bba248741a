"""UseAverage, alone and beside Keras's own callbacks."""

import keras
import numpy as np
import pytest

import keras_opt as ko
from tests.models import (
    Interrupt,
    Interrupted,
    Loop,
    fit,
    make_data,
    make_model,
    mean_squared_error,
    number,
    ours,
    predict,
)
from tests.support import assert_close, assert_same, snapshot

# The callback only moves weights in and out, which is the same work on both paths.
pytestmark = pytest.mark.only(path="fused")


def nest(o):
    return o.ExponentialAverage(o.Lookahead(o.FusedAdam(0.05), k=3), decay=0.8)


def averages_by_epoch(x, y, epochs):
    loop = Loop(nest)
    return [loop.fit(x, y).average for _ in range(epochs)]


@pytest.mark.parametrize(
    "order",
    ["average checkpoint stopping", "stopping average checkpoint", "checkpoint stopping average"],
)
def test_checkpoints_and_early_stopping_see_the_average_in_any_order(order, tmp_path):
    x, y = make_data()
    expected = averages_by_epoch(x, y, 4)
    # These targets make the second epoch's average the best one.
    validation = x, predict(expected[1], x).astype("float32")
    callbacks = {
        "average": ko.callbacks.UseAverage(),
        "checkpoint": keras.callbacks.ModelCheckpoint(tmp_path / "{epoch}.keras"),
        "stopping": keras.callbacks.EarlyStopping(patience=2, restore_best_weights=True),
    }
    model = make_model(nest(ours))
    listed = [callbacks[name] for name in order.split()]
    history = fit(model, x, y, epochs=9, validation_data=validation, callbacks=listed)

    losses = [mean_squared_error(average, *validation) for average in expected]
    assert history["val_loss"] == pytest.approx(losses, rel=2e-5, abs=2e-6)
    for epoch, average in enumerate(expected, start=1):
        saved = keras.saving.load_model(tmp_path / f"{epoch}.keras", compile=False)
        assert_close(saved.weights, average)
    assert_close(model.weights, expected[1])


def test_fit_ends_with_the_average_and_the_model_can_train_again():
    model, (x, y) = make_model(nest(ours)), make_data()
    fit(model, x, y, epochs=2, callbacks=[ko.callbacks.UseAverage()])
    assert_close(model.weights, averages_by_epoch(x, y, 2)[-1])
    fit(model, x, y)
    assert number(model.optimizer.iterations) == 12


@pytest.mark.parametrize("name", ["model.keras", "model.weights.h5"])
def test_a_checkpoint_predicts_with_the_average_and_resumes_from_the_training_weights(
    name, tmp_path
):
    path, whole = tmp_path / name, name.endswith(".keras")
    x, y = make_data()
    expected = averages_by_epoch(x, y, 3)
    checkpoint = keras.callbacks.ModelCheckpoint(path, save_weights_only=not whole)
    fit(make_model(nest(ours)), x, y, callbacks=[checkpoint, ko.callbacks.UseAverage()])

    if whole:
        model = keras.saving.load_model(path)
    else:
        model = make_model(nest(ours))
        model.load_weights(path)
    assert_close([model.predict_on_batch(x)], [predict(expected[0], x)])
    fit(model, x, y, epochs=2, callbacks=[ko.callbacks.UseAverage()])
    assert_close(model.weights, expected[2])


def test_a_checkpoint_by_batches_sees_the_average_only_beside_the_callback(tmp_path):
    path, (x, y) = tmp_path / "model.keras", make_data()
    model, checkpoint = make_model(nest(ours)), keras.callbacks.ModelCheckpoint(path, save_freq=4)
    for others in ([ko.callbacks.UseAverage()], []):
        fit(model, x, y, callbacks=[checkpoint, *others])
        assert_close(keras.saving.load_model(path, compile=False).weights, model.weights)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_carry_state_goes_on_from_the_training_weights(dtype):
    models, (x, y) = [make_model(nest(ours), dtype) for _ in range(2)], make_data()
    for model in models:
        fit(model, x, y, callbacks=[ko.callbacks.UseAverage()])
    unbroken, carried = models
    new = nest(ours)
    ko.carry_state(carried.optimizer, new, carried.trainable_variables)
    assert_same(carried.weights, unbroken.weights)
    carried.compile(optimizer=new, loss="mse")
    for model in models:
        fit(model, x, y, callbacks=[ko.callbacks.UseAverage()])
    assert_same(carried.weights, unbroken.weights)


def test_the_memory_report_counts_the_parked_training_weights(tmp_path):
    model = make_model(nest(ours), "bfloat16")
    fit(model, *make_data(), callbacks=[ko.callbacks.UseAverage()])
    model.save(tmp_path / "model.keras")
    for each in (model, keras.saving.load_model(tmp_path / "model.keras")):
        assert ko.memory_report(each.optimizer)["parked weights"] == 2 * model.count_params()
        each.optimizer.assign_average()
        assert "parked weights" not in ko.memory_report(each.optimizer)


@pytest.mark.parametrize("position", [0, 1])
def test_backup_and_restore_resumes_from_the_training_weights(position, tmp_path):
    def callbacks():
        listed = [keras.callbacks.BackupAndRestore(tmp_path / "backup")]
        listed.insert(position, ko.callbacks.UseAverage())
        return listed

    x, y = make_data()
    with pytest.raises(Interrupted):
        fit(make_model(nest(ours)), x, y, epochs=3, callbacks=[*callbacks(), Interrupt(2)])
    model = make_model(nest(ours))
    assert len(fit(model, x, y, epochs=3, callbacks=callbacks())["loss"]) == 1
    assert_close(model.weights, averages_by_epoch(x, y, 3)[-1])


def test_the_average_is_found_behind_the_scaler_that_compile_adds():
    keras.config.set_dtype_policy("mixed_float16")
    model, (x, y) = (
        make_model(ko.StochasticWeightAverage(ko.FusedAdam(0.05), start_step=0)),
        make_data(),
    )
    assert not hasattr(model.optimizer, "averaged")
    samples = []

    class Record(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            samples.append(snapshot(self.model.weights))

    # Small inputs and errors stay finite at the scale that Keras starts with.
    x = x / 4
    y = predict(snapshot(model.weights), x) + y / 4
    fit(model, x, y, epochs=2, callbacks=[Record(), ko.callbacks.UseAverage()])
    assert number(model.optimizer.inner_optimizer.iterations) == len(samples) == 8
    assert_close(model.weights, [np.mean(w, axis=0) for w in zip(*samples, strict=True)])


@pytest.mark.parametrize("make_optimizer", [ko.FusedAdam, keras.optimizers.SGD])
def test_an_optimizer_with_no_average_is_refused_before_training(make_optimizer):
    model = make_model(make_optimizer())
    with pytest.raises(ValueError, match="ExponentialAverage"):
        fit(model, *make_data(), callbacks=[ko.callbacks.UseAverage()])
    assert number(model.optimizer.iterations) == 0


def test_weights_that_are_set_before_the_first_sample_are_trained_on():
    x, y = make_data()
    model = make_model(ko.StochasticWeightAverage(ko.FusedAdam(0.0), start_step=100))
    fit(model, x, y, callbacks=[ko.callbacks.UseAverage()])
    ones = [np.ones_like(weight) for weight in model.get_weights()]
    model.set_weights(ones)
    fit(model, x, y, callbacks=[ko.callbacks.UseAverage()])
    assert_same(model.weights, ones)
