"""The presets, and their schedule."""

import keras
import numpy as np
import pytest
from keras import layers

import keras_opt as ko
from tests.support import assert_same, to_numpy

once = pytest.mark.once
X = np.random.default_rng(0).normal(size=(256, 4)).astype("float32")
Y = np.sin(X[:, :1] * X[:, 1:2])


def network(**options):
    keras.utils.set_random_seed(0)
    return keras.Sequential(
        [layers.Dense(32, "relu", **options), layers.Dense(32, "relu"), layers.Dense(1)]
    )


def fit(model, epochs):
    return model.fit(X, Y, epochs=epochs, shuffle=False, verbose=0).history["loss"][-1]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((2, 4, 0.5, 0.5), [1, 2, 2, 1, 0, 0]),
        ((1, 4, 0, 1, 0.2), [1, 0.8, 0.6, 0.4, 0.2, 0.2]),
        ((1, 2, 0, 0), [1, 1, 0, 0, 0, 0]),
        ((1, 1), [1, 0, 0, 0, 0, 0]),
    ],
)
def test_the_schedule_trains_its_first_and_last_step(arguments, expected):
    schedule = ko.schedules.WarmupStableDecay(*arguments)
    schedule = keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(schedule))
    assert [float(schedule(t)) for t in range(6)] == pytest.approx(expected)
    assert to_numpy(schedule(np.arange(6))).tolist() == pytest.approx(expected)


@once
def test_a_schedule_or_a_preset_names_a_bad_argument():
    with pytest.raises(ValueError, match="cannot exceed 1"):
        ko.schedules.WarmupStableDecay(1.0, 10, warmup=0.5, decay=0.6)
    with pytest.raises(ValueError, match="`total_steps` must be an integer"):
        ko.presets.from_scratch(network(), 0)
    with pytest.raises(ValueError, match="Build it"):
        ko.presets.fine_tuning(network(), 10)


@pytest.mark.unsampled
@pytest.mark.only(path="fused")
def test_from_scratch_beats_adam_resumes_exactly_and_tells_of_its_end(tmp_path):
    plain, model = network(), network()
    plain.compile("adam", "mse")
    model.compile(ko.presets.from_scratch(model, 80), "mse")
    fit(model, 5)
    model.save(tmp_path / "run.keras")
    loaded = keras.saving.load_model(tmp_path / "run.keras")
    assert fit(model, 5) == fit(loaded, 5) < 0.5 * fit(plain, 10)
    assert_same(loaded.weights, model.weights)
    with pytest.warns(UserWarning, match="ends at total_steps=80"):
        fit(model, 1)


@once
def test_a_callback_that_would_set_the_rate_is_refused_at_once():
    model = network()
    model.compile(ko.presets.from_scratch(model, 8), "mse")
    with pytest.raises(ValueError, match="Leave that callback out"):
        model.fit(X, Y, callbacks=[keras.callbacks.ReduceLROnPlateau("loss")], verbose=0)


def test_an_epoch_at_a_rate_of_zero_raises():
    model = network()
    model.compile(ko.FusedAdam(ko.schedules.WarmupStableDecay(0.1, 8)), "mse")
    with pytest.raises(ValueError, match="ends at total_steps=8"):
        fit(model, 2)
    assert int(to_numpy(model.optimizer.iterations)) == 8


@once
def test_changes_reach_the_rule_and_a_table_gets_its_own():
    model = keras.Sequential(
        [keras.Input((4,)), ko.layers.SparseEmbedding(9, 4, combiner="sum"), network()]
    )
    group = ko.Group("bias", learning_rate_scale=0.0)
    optimizer = ko.presets.from_scratch(
        model, 99, clipnorm=2.0, groups=[group], gradient_accumulation_steps=2
    )
    assert (type(optimizer.sparse), optimizer.dense.clipnorm) == (ko.RowwiseAdagrad, 2.0)
    model.compile(optimizer, "mse")
    model.fit(np.abs(X).astype("int32"), Y, verbose=0)
    assert not to_numpy(model.weights[-1]).any()


@once
def test_fine_tuning_gives_adapters_a_higher_rate():
    model = network(lora_rank=2)
    model.build(X.shape)
    optimizer, before = ko.presets.fine_tuning(model, 10, weight_decay=0.0), model.trainable_weights
    before = [to_numpy(x).copy() for x in before]
    optimizer.apply([np.ones_like(x) for x in before], model.trainable_weights)
    moves = {
        v.name: np.mean(x - to_numpy(v))
        for v, x in zip(model.trainable_weights, before, strict=True)
    }
    assert moves["lora_kernel_a"] == pytest.approx(16 * moves["kernel"], rel=1e-3)
