"""Train on scikit-learn's digits in float16, with loss scaling, in each framework's own loop.

KERAS_BACKEND=torch python -m examples.own_loop
"""

import functools
from collections.abc import Iterable

import keras
import numpy as np
from sklearn.datasets import load_digits

import keras_opt as ko

Batches = Iterable[tuple[np.ndarray, np.ndarray]]
loss_of = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def train_in_torch(model: keras.Model, optimizer: keras.Optimizer, batches: Batches) -> None:
    for x, y in batches:
        model.zero_grad()
        optimizer.scale_loss(loss_of(y, model(x))).backward()
        optimizer.apply([variable.value.grad for variable in model.trainable_variables])


def train_in_tensorflow(model: keras.Model, optimizer: keras.Optimizer, batches: Batches) -> None:
    import tensorflow as tf

    @tf.function
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = optimizer.scale_loss(loss_of(y, model(x)))
        optimizer.apply(tape.gradient(loss, model.trainable_variables))

    for x, y in batches:
        step(x, y)


def train_in_jax(model: keras.Model, optimizer: keras.Optimizer, batches: Batches) -> None:
    import jax

    def scaled_loss(weights, state, x, y):
        logits, _ = model.stateless_call(weights, [], x)
        return optimizer.stateless_scale_loss(state, loss_of(y, logits))

    # Donated, and in the order in which they are returned, so that they are updated in place.
    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(weights, state, x, y):
        return optimizer.stateless_apply(
            state, jax.grad(scaled_loss)(weights, state, x, y), weights
        )

    variables = model.trainable_variables, optimizer.variables
    values = [[variable.value for variable in part] for part in variables]
    for x, y in batches:
        values = step(*values, x, y)
    for variable, value in zip(*map(keras.tree.flatten, (variables, values)), strict=True):
        variable.assign(value)


LOOPS = {"torch": train_in_torch, "tensorflow": train_in_tensorflow, "jax": train_in_jax}


def run(epochs: int = 8) -> dict[str, float]:
    """Returns the held-out accuracy, and what the loss scaler did."""
    keras.utils.set_random_seed(0)
    pixels, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    x, y = (pixels[order] / 16).astype("float32"), labels[order].astype("int32")
    hidden = keras.layers.Dense(64, "relu", dtype="mixed_float16")
    model = keras.Sequential([keras.Input((64,)), hidden, keras.layers.Dense(10)])

    # This scale overflows, so the first few steps are skipped while it is halved.
    optimizer = ko.FP16Optimizer(ko.FusedAdam(1e-2, global_clipnorm=1.0), init_scale=2.0**24)
    optimizer.build(model.trainable_variables)
    batches = [(x[i : i + 64], y[i : i + 64]) for i in range(0, 1472, 64)] * epochs
    LOOPS[keras.backend.backend()](model, optimizer, batches)
    optimizer.finalize_variable_values(model.trainable_variables)

    return {
        "accuracy": float((model.predict_on_batch(x[1472:]).argmax(axis=1) == y[1472:]).mean()),
        "skipped steps": int(optimizer.skipped_steps),
        "loss scale": float(optimizer.loss_scale),
    }


if __name__ == "__main__":
    print(run())
