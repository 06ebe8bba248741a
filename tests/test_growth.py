"""Work grows linearly with the variables and the groups. It is counted in calls, not in seconds."""

import cProfile
import json
import warnings

import keras
import pytest

import keras_opt as ko

pytestmark = pytest.mark.once


class Block(keras.Layer):
    def __init__(self, name):
        super().__init__(name=name)
        self.build()

    def build(self):
        self.kernel, self.bias = self.add_weight((2, 2)), self.add_weight((2,), "zeros")


def calls_in(action):
    with cProfile.Profile() as profile:
        action()
    return sum(entry.callcount for entry in profile.getstats())


def costs(count, path):
    def new():
        model = keras.Model()
        model.blocks, model.built = [Block(f"block{i}") for i in range(count)], True
        model.compile(ko.Lookahead(ko.FusedMuon(groups=ko.layerwise_decay(model.blocks, 0.99))))
        return model

    model, other = new(), new()
    grads = [keras.ops.ones(v.shape) for v in model.weights]
    found = {"build": calls_in(lambda: model.optimizer.build(model.weights))}
    found["step"] = calls_in(lambda: model.optimizer.apply(grads, model.weights))
    model.save_weights(path)
    other.blocks[0].trainable = False
    other.compile(ko.Lookahead.from_config(model.optimizer.get_config()))
    other.optimizer.build(other.trainable_variables)
    with warnings.catch_warnings(action="error", category=UserWarning):
        return found | {"load": calls_in(lambda: other.load_weights(path))}


def test_four_times_the_layers_take_four_times_the_work(tmp_path):
    _, few, many = (costs(count, tmp_path / "run.weights.h5") for count in (2, 40, 160))
    assert {name for name in few if many[name] > 4.4 * few[name]} == set()


def test_wrappers_nest_as_deep_as_the_limit_and_no_deeper():
    optimizer, weights = ko.FusedSGD(1.0), keras.Variable([1.0])
    for _ in range(32):
        optimizer = ko.Lookahead(optimizer)
    config = keras.saving.serialize_keras_object(optimizer)
    keras.saving.deserialize_keras_object(config).apply([keras.ops.ones(1)], [weights])
    assert weights.numpy().tolist() == [0.0]
    with pytest.raises(ValueError, match="at most 32 wrappers"):
        ko.Lookahead(optimizer)


def test_a_config_past_a_limit_is_refused_before_any_of_it_is_made():
    def refused(cls, config, message):
        with pytest.raises(ValueError, match=message):
            cls.from_config(config)

    config = keras.saving.serialize_keras_object(ko.FusedSGD())
    many = json.loads(json.dumps(config["config"] | {"groups": [{"select": {}}] * 10_001}))
    assert calls_in(lambda: refused(ko.FusedSGD, many, "at most 10,000 groups")) < 1000
    for _ in range(5000):
        config = {"class_name": "Lookahead", "config": {"inner_optimizer": config}}
    assert calls_in(lambda: refused(ko.Lookahead, config["config"], "at most 32 wrappers")) < 5000
