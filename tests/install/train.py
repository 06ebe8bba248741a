"""A new user's first script, which fails unless the kernels did the work.

It runs in an environment of its own, so it imports nothing from the tests.
"""

import importlib.util
import sys
from pathlib import Path

import keras
import numpy as np

import keras_opt as ko
from keras_opt._build import loader
from keras_opt._kernels import reference
from keras_opt._tools import built_in


def check_environment():
    home = Path(ko.__file__).parent
    assert home.is_relative_to(sys.prefix), f"keras_opt comes from {home}"
    assert (home / "py.typed").is_file(), "py.typed is not shipped"
    present = [name for name in ("tensorflow", "torch", "jax") if importlib.util.find_spec(name)]
    is_alone = present == [keras.backend.backend()]
    assert is_alone or "--beside-others" in sys.argv, f"these frameworks are installed: {present}"


def refuse(*args, **kwargs):
    raise AssertionError("the step fell back to keras.ops")


def train(jit_compile):
    reference.measure = reference.update = refuse
    keras.utils.set_random_seed(0)
    ids = np.random.randint(0, 20, (128,), "int32")
    targets = (ids % 2).astype("float32")
    layers = [ko.layers.SparseEmbedding(20, 4), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((), dtype="int32"), *layers])
    rules = ko.SparseDense(ko.RowwiseAdagrad(0.2), ko.FusedAdam(0.02, global_clipnorm=1.0))
    model.compile(ko.ExponentialAverage(rules, decay=0.9), "mse", jit_compile=jit_compile)
    losses = model.fit(ids, targets, epochs=8, verbose=0).history["loss"]
    assert losses[-1] < losses[0] / 10, f"it does not learn: {losses}"
    assert loader.core().ko_interpreted_chunks() == 0, "the step was interpreted"
    assert jit_compile == "auto" or model.jit_compile, "Keras turned compilation off"


def step_every_rule():
    reference.measure = reference.update = refuse
    rules = built_in.rules()
    assert {type(rule).__name__ for rule in rules} >= {"FusedAdam", "SOAP", "SparseFtrl"}
    for rule in rules:
        table, dense = ko.layers.FastSlowEmbedding(6, 4), keras.layers.Dense(3)
        model = keras.Sequential([keras.Input((), dtype="int32"), table, dense])
        model.compile(rule, "mse")
        before = model.get_weights()
        model.fit(np.arange(6), np.ones((6, 3)), batch_size=2, verbose=0)
        assert not np.array_equal(model.get_weights()[0], before[0]), f"{rule.name} did not step"
        assert loader.core().ko_interpreted_chunks() == 0, f"{rule.name} was interpreted"


if __name__ == "__main__":
    train(jit_compile=True if "--jit-compile" in sys.argv else "auto")
    if "--every-rule" in sys.argv:
        step_every_rule()
    check_environment()
