"""tf.distribute.MultiWorkerMirroredStrategy. Two processes run this file together."""

import json
import os

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.devices import training
from tests.devices.training import (
    PATHS,
    each_case,
    on_one_device,
    stays_sparse,
)
from tests.support import snapshot

os.environ["TF_CONFIG"] = json.dumps(
    {
        "cluster": {"worker": [f"127.0.0.1:{port}" for port in os.environ["TEST_PORTS"].split()]},
        "task": {"type": "worker", "index": int(os.environ["TEST_RANK"])},
    }
)

pytestmark = stays_sparse


Strategy = training.run_from_the_manual("class Strategy", tf=tf)["Strategy"]


class Workers(training.OneDevice):
    strategy = Strategy()

    def scope(self):
        return self.strategy.scope()

    def replicas(self, variables):
        """As one vector for each worker, since TensorFlow traces every gather anew."""
        own = np.concatenate([np.ravel(value) for value in snapshot(variables)], dtype="float64")
        own = self.strategy.experimental_distribute_values_from_function(
            lambda context: tf.constant(own[None])
        )
        return [[vector] for vector in self.strategy.gather(own, axis=0).numpy()]


@each_case
def test_fit_equals_one_device(nesting, path, tmp_path):
    expected = on_one_device(nesting)
    with PATHS[path]():
        model = training.check_training(Workers(), nesting, expected)
        training.check_overflow(Workers(), model)
    if (nesting, path) == training.CASES[0]:  # once, since each new variable is a broadcast
        training.check_saving(Workers(), model, tmp_path)


def test_keras_itself_needs_the_subclass(monkeypatch):
    monkeypatch.delattr(Strategy, "reduce")
    with Workers().scope():
        model = keras.Sequential([keras.Input((training.BAG,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
    with pytest.raises(ValueError, match="PerReplica"):
        Workers().fit(model, *training.batches(1))
