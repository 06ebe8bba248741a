"""Defaults that are right for other people's layers and models too."""

import keras
import numpy as np
import pytest

import keras_opt as ko
from tests.models import fit, make_data, make_model
from tests.support import assert_close, variable


def test_the_first_loss_scale_keeps_a_small_gradient():
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros", dtype="mixed_float16")
    model = keras.Sequential([keras.Input((1,)), dense])
    model.compile(ko.FP16Optimizer(ko.FusedSGD(1e10)), lambda _, out: -1e-10 * out)
    model.train_on_batch(np.ones((1, 1)), np.ones((1, 1)))
    assert model.get_weights()[0].item() == pytest.approx(1, rel=0.02)


@pytest.mark.once
def test_no_decay_spares_any_vector_unless_the_run_was_saved_before_it_did():
    def after_a_step(optimizer):
        variables = [variable(np.ones(shape), name="w") for shape in ((), (1,), (1, 1))]
        optimizer.apply([np.zeros(v.shape, "float32") for v in variables], variables)
        return [v.numpy().item() for v in variables]

    config = ko.FusedSGD(1.0, weight_decay=0.5, groups=[ko.no_decay()]).get_config()
    assert after_a_step(ko.FusedSGD.from_config(config)) == [1, 1, 0.5]
    del config["groups"][0]["select"]["is_for_vectors"]
    assert after_a_step(ko.FusedSGD.from_config(config)) == [0.5] * 3


@pytest.mark.only("torch")
def test_each_optimizer_of_a_model_is_monitored_and_its_average_used():
    class Two(keras.Model):
        def train_step(self, data):
            for net, optimizer in zip(self.nets, (self.first, self.second), strict=True):
                net.zero_grad()
                (net(data[0]) - data[1]).square().mean().backward()
                optimizer.apply([v.value.grad for v in net.weights], net.weights)
            return {}

    model, (x, y) = Two(), make_data()
    model.nets, model.built = [make_model(), make_model()], True
    model.first, model.second = ko.ExponentialAverage(ko.FusedAdam(0.25)), keras.optimizers.SGD(0.5)
    model.compile()
    logs = fit(model, x, y, callbacks=[ko.callbacks.Monitor()])
    rates = {name: values[0] for name, values in logs.items() if "learning_rate" in name}
    assert rates == {"first_learning_rate": 0.25, "second_learning_rate": 0.5}
    assert logs["first_gradient_norm"][0] > 0
    fit(alone := make_model(ko.ExponentialAverage(ko.FusedAdam(0.25))), x, y)
    assert_close(model.nets[0].weights, alone.weights)
