"""Things that users do, and on which other optimizer libraries have failed."""

import copy
import gc
import weakref

import keras
import numpy as np
import pytest

import keras_opt as ko
from tests.models import fit, full_stack, gradients, make_data, make_model, ours, train
from tests.support import assert_close, assert_same, snapshot, tensor, variable

X, Y = make_data()


def go_on_alike(first, second):
    assert fit(second, X, Y)["loss"] == fit(first, X, Y)["loss"]
    assert_same(second.weights, first.weights)


def test_a_tree_of_the_state_alone_resumes_a_model_rebuilt_from_its_config():
    fit(first := make_model(full_stack(ours)), X, Y)
    state = copy.deepcopy(first.get_state_tree("numpy_array")["optimizer_variables"])
    second = keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(first))
    second.set_state_tree({"optimizer_variables": state})
    second.set_weights(first.get_weights())
    go_on_alike(first, second)


def test_a_deep_copy_trains_alike_and_apart():
    fit(model := make_model(full_stack(ours)), X, Y)
    go_on_alike(model, copy.deepcopy(model))


def test_state_from_set_weights_is_a_copy():
    giver, taker = make_model(ko.FusedAdam()), make_model(ko.FusedAdam())
    train(giver.optimizer, giver.weights, gradients(1))
    before = snapshot(giver.optimizer.variables)
    taker.optimizer.build(taker.weights)
    taker.optimizer.set_weights([v.value for v in giver.optimizer.variables])
    fit(taker, X, Y)
    assert_same(giver.optimizer.variables, before)


@pytest.mark.once
def test_int8_moments_move_a_rare_value_rightly_and_an_idle_one_never():
    def trained(state_dtype):
        weight, optimizer = variable(np.zeros(192)), ko.FusedAdam(state_dtype=state_dtype)
        for step, gradient in enumerate(np.random.default_rng(0).normal(size=(200, 192))):
            gradient[0::3], gradient[1::3] = 0, 1e-3 * (step % 40 == 0)
            optimizer.apply([tensor(gradient)], [weight])
        return weight.numpy()

    small, exact = trained("int8"), trained("float32")
    assert not small[0::3].any()
    assert np.mean(small[1::3] / exact[1::3]) == pytest.approx(1, abs=0.1)


def test_an_overflow_of_float16_activations_leaves_usable_statistics():
    wide = keras.layers.Dense(3, kernel_initializer="ones", dtype="mixed_float16")
    layers = wide, keras.layers.BatchNormalization(dtype="mixed_float16"), make_model()
    model, x = keras.Sequential([keras.Input((3,)), *layers]), X.copy()
    model.compile(ko.FP16Optimizer(ko.FusedAdam(), 8.0), "mse")
    x[9] = 3e4
    fit(model, x, Y)
    assert int(model.optimizer.skipped_steps) == 1
    assert np.isfinite(model.predict(X, verbose=0)).all()


def test_until_an_average_starts_validation_sees_the_weights():
    late = ko.ExponentialAverage(ko.FusedAdam(0.05), start_step=8)
    logs = [
        fit(make_model(x), X, Y, epochs=3, validation_data=(X, Y))
        for x in (late, ko.FusedAdam(0.05))
    ]
    assert logs[0]["val_loss"][:2] == logs[1]["val_loss"][:2]
    assert logs[0]["val_loss"][2] != logs[1]["val_loss"][2]


@pytest.mark.parametrize("scaler", [keras.optimizers.LossScaleOptimizer, ko.FP16Optimizer])
def test_use_ema_under_a_loss_scaler_does_what_keras_does(scaler):
    def run(scaler, rule):
        inner = rule(0.01, epsilon=1e-12, use_ema=True, ema_momentum=0.7)
        model, swaps = make_model(scaler(inner, 128.0)), [keras.callbacks.SwapEMAWeights()]
        logs = fit(model, X, Y, epochs=2, validation_data=(X, Y), callbacks=swaps)
        return [*model.weights, np.array(logs["val_loss"])]

    expected = run(keras.optimizers.LossScaleOptimizer, keras.optimizers.Adam)
    assert_close(run(scaler, ko.FusedAdam), expected, 1e-4, 1e-5)


@pytest.mark.only("torch")
def test_a_torch_module_in_channels_last_trains_as_under_torch():
    import torch

    module = torch.nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
    twin, x = copy.deepcopy(module), torch.randn(8, 3, 2, 2)
    model = keras.Sequential([keras.Input((3, 2, 2)), keras.layers.TorchModuleWrapper(module)])
    model.compile(ko.FusedAdam(0.01, weight_decay=0.1), "mse")
    optimizer = torch.optim.AdamW(twin.parameters(), 0.01, weight_decay=0.1)
    for _ in range(3):
        model.train_on_batch(x, torch.zeros(8, 4, 1, 1))
        optimizer.zero_grad()
        twin(x).square().mean().backward()
        optimizer.step()
    assert_close(module.parameters(), twin.parameters())


def test_a_finished_run_is_freed():
    def variables_of_a_run():
        fit(model := make_model(full_stack(ours)), X, Y)
        return [weakref.ref(v) for v in (*model.weights, *model.optimizer.variables)]

    references = variables_of_a_run()
    keras.backend.clear_session(free_memory=False)
    gc.collect()
    assert [each().path for each in references if each() is not None] == []
