"""`UseAverage` with batch normalization or with several optimizers."""

import keras
import pytest

import keras_opt as ko
from tests.models import fit, make_data
from tests.support import assert_close, assert_same, snapshot


def normalized(optimizer):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(4), keras.layers.BatchNormalization(momentum=0.5)]
    model = keras.Sequential([keras.Input((3,)), *layers])
    model.compile(optimizer, "mse")
    return model


def averaged_adam():
    return ko.ExponentialAverage(ko.FusedAdam(0.1), 0.9)


def test_the_average_is_validated_with_statistics_of_its_own_and_training_keeps_its_own():
    data, refreshed, plain = make_data(), normalized(averaged_adam()), normalized(averaged_adam())
    seen = []
    spy = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: seen.append(snapshot(spy.model.weights))
    )
    callbacks = [ko.callbacks.UseAverage(refresh_on=data[0]), spy]
    history = fit(refreshed, *data, epochs=2, validation_data=data, callbacks=callbacks)
    plain.optimizer.use_average = False
    fit(plain, *data, epochs=2)
    assert_same(seen[-1], plain.weights)
    plain.optimizer.assign_average()
    ko.refresh_batch_norm(plain, data[0])
    assert_close(refreshed.weights, plain.weights)
    assert history["val_loss"][-1] == pytest.approx(plain.evaluate(*data, verbose=0), 1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"optimizer": "adam"}, "must be an optimizer"), ({"refresh_on": iter(())}, "used up")],
)
def test_bad_arguments_of_use_average_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        ko.callbacks.UseAverage(**arguments)
