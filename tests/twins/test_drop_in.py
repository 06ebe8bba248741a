"""`keras_opt.optimizers` stands in for `keras.optimizers`, and its twins are rules of ours."""

import subprocess
import sys

import keras
import numpy as np
import pytest

import keras_opt as ko
from keras_opt import optimizers
from tests.models import digits, fit, gradients, make_data, make_model, make_variables
from tests.support import ROOT, assert_close, assert_same, snapshot, tensor
from tests.twins.calls import EVERYTHING, NAMES, UNUSUAL, step


@pytest.mark.once
def test_every_other_name_is_that_of_keras():
    from keras_opt.optimizers.schedules import CosineDecay

    public = {name for name in dir(keras.optimizers) if not name.startswith("_")}
    assert set(optimizers.__all__) == public
    ours = {x for x in public if getattr(optimizers, x) is not getattr(keras.optimizers, x)}
    assert ours == {*NAMES, "get"}
    assert CosineDecay is keras.optimizers.schedules.CosineDecay


@pytest.mark.once
def test_names_and_configs_give_twins():
    for name in NAMES:
        assert type(optimizers.get(name.lower())) is getattr(optimizers, name)
    stock = keras.optimizers.SGD(0.5, 0.25)
    twin = optimizers.get(optimizers.serialize(stock))
    again = optimizers.deserialize(optimizers.serialize(twin))
    assert (type(twin), type(again), again.momentum) == (optimizers.SGD, optimizers.SGD, 0.25)
    assert optimizers.get(stock) is stock
    assert type(optimizers.get("muon")) is keras.optimizers.Muon
    assert type(ko.Lookahead("adam").inner_optimizer) is optimizers.Adam
    assert type(ko.SparseDense({"users": "adagrad"}, "adamw").dense) is optimizers.AdamW
    with pytest.raises(ValueError, match=r"inner_optimizer='adma'"):
        ko.ExponentialAverage("adma")


@pytest.mark.parametrize("name", NAMES)
def test_a_twin_resumes_exactly_from_its_own_file(name, tmp_path):
    groups = [ko.Group("bias", learning_rate_scale=0.5, weight_decay=0.0)]
    small = {} if name in ("Adafactor", "Ftrl") else {"state_dtype": "bfloat16"}
    twin = getattr(optimizers, name)(0.1, **UNUSUAL[name], **EVERYTHING, **small, groups=groups)
    model = make_model(twin)
    step(twin, model.weights, gradients(3))
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    for each in (model, loaded):
        step(each.optimizer, each.weights, gradients(3))
    assert_same([*loaded.weights, *loaded.optimizer.variables], [*model.weights, *twin.variables])


@pytest.mark.parametrize("name", NAMES)
def test_a_released_file_goes_on_to_the_recorded_numbers(name):
    model = keras.saving.load_model(ROOT / f"tests/saved/twins/{name}.keras")
    step(model.optimizer, model.weights, gradients(3))
    assert_close(model.weights, np.load(ROOT / f"tests/saved/twins/{name}.npz").values())


@pytest.mark.parametrize("name", ["Adam", "Nadam"])
def test_a_variable_that_starts_late_has_a_count_of_its_own(name):
    twin, late, alone = getattr(optimizers, name)(0.1), make_variables(), make_variables()[1:]
    for first, _ in gradients(3):
        twin.apply([tensor(first), None], late)
    step(twin, late, gradients(2))
    step(getattr(keras.optimizers, name)(0.1), alone, [grads[1:] for grads in gradients(2)])
    assert_close(late[1:], alone)


def test_a_callable_rate_and_a_variable_reach_a_compiled_step():
    def run(is_assigned):
        rate, momentum = [0.1], keras.Variable(0.5)
        optimizer = (
            optimizers.SGD(0.1, 0.5) if is_assigned else optimizers.SGD(lambda: rate[0], momentum)
        )

        def change(batch, logs):
            rate[0] /= 2 if batch == 0 else 1
            momentum.assign(0.25 if batch else 0.5)
            if is_assigned:
                model.optimizer.learning_rate = rate[0]
                model.optimizer.momentum = float(momentum)

        model = make_model(optimizer)
        fit(
            model,
            *make_data(3),
            callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=change)],
        )
        return model.weights

    assert_close(run(is_assigned=False), run(is_assigned=True))


def newcomers_program(optimizers, folder):
    """Train with the usual callbacks, save, load, and then fine-tune a part."""
    keras.utils.set_random_seed(0)
    x, y = (each[:192] for each in digits())
    body = keras.Sequential([keras.layers.Dense(16, "tanh"), keras.layers.LayerNormalization()])
    model = keras.Sequential([keras.Input((64,)), body, keras.layers.Dense(10, "softmax")])
    optimizer = optimizers.AdamW(1e-2, 0.05, clipnorm=1.0)
    optimizer.exclude_from_weight_decay(var_names=["bias", "LayerNorm"])
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    callbacks = [
        keras.callbacks.ReduceLROnPlateau(patience=0, min_delta=10),
        keras.callbacks.EarlyStopping(patience=2, restore_best_weights=True),
        keras.callbacks.ModelCheckpoint(folder / "best.keras", save_best_only=True),
    ]
    options = {"validation_split": 1 / 3, "shuffle": False, "verbose": 0}
    first = model.fit(x, y, epochs=3, callbacks=callbacks, **options).history
    model = keras.saving.load_model(folder / "best.keras")
    model.layers[0].trainable = False
    rate = optimizers.schedules.ExponentialDecay(0.1, 2, 0.5)
    model.compile(optimizers.SGD(rate, momentum=0.9), "sparse_categorical_crossentropy")
    second = model.fit(x, y, **options).history
    return [*map(np.array, [*first.values(), *second.values()]), *snapshot(model.weights)]


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
def test_a_newcomers_program_needs_only_the_import_changed(tmp_path):
    runs = [newcomers_program(module, tmp_path) for module in (optimizers, keras.optimizers)]
    assert_close(*runs, atol=1e-5)


@pytest.mark.once
@pytest.mark.slow
def test_a_saved_model_predicts_in_a_program_without_keras_opt(tmp_path):
    falling = keras.optimizers.schedules.PolynomialDecay(0.9, 10, 0.5)
    model, (x, y) = make_model(optimizers.SGD(0.1, falling, groups=[ko.no_decay()])), make_data()
    fit(model, x, y)
    model.save(tmp_path / "model.keras")
    program = (
        "import keras, numpy, sys; model = keras.saving.load_model('model.keras'); "
        "numpy.save('out', model.predict(numpy.ones((1, 3)))); "
        "assert 'keras_opt' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    assert_same([np.load(tmp_path / "out.npy")], [model.predict_on_batch(np.ones((1, 3)))])
    loaded = keras.saving.load_model(tmp_path / "model.keras").optimizer
    assert loaded.get_config() == model.optimizer.get_config()
