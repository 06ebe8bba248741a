"""Classify the handwritten digits that scikit-learn ships, with stock AdamW or its twin."""

from collections.abc import Sequence

import keras
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import keras_opt as ko

METRIC = "accuracy"
RULES = ("AdamW",)
EPOCHS, BATCH_SIZE = 12, 32


def make_optimizer(stock: bool, steps: int) -> keras.optimizers.Optimizer:
    rule = keras.optimizers.AdamW if stock else ko.optimizers.AdamW
    schedule = keras.optimizers.schedules.CosineDecay(1e-3, steps)
    return rule(learning_rate=schedule, weight_decay=0.01)


def train(stock: bool = False, callbacks: Sequence[keras.callbacks.Callback] = ()) -> float:
    """Train on four fifths of the images and return the accuracy on the rest."""
    pixels, labels = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(
        (pixels / 16).astype("float32"), labels, test_size=0.2, stratify=labels, random_state=0
    )

    keras.utils.set_random_seed(0)
    hidden = [keras.layers.Dense(512, activation="relu") for _ in range(3)]
    model = keras.Sequential([keras.Input((64,)), *hidden, keras.layers.Dense(10)])
    model.compile(
        optimizer=make_optimizer(stock, steps=EPOCHS * len(x) // BATCH_SIZE),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    )
    model.fit(x, y, batch_size=BATCH_SIZE, epochs=EPOCHS, verbose=0, callbacks=list(callbacks))
    return float((model.predict_on_batch(x_test).argmax(axis=1) == y_test).mean())


if __name__ == "__main__":
    print(f"Held-out {METRIC}: {train():.3f}")
