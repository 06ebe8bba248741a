"""Fine-tune a pretrained transformer with LoRA, stop halfway, and resume exactly.

    python -m examples.lora

Keras merges the adapters into their kernels when it saves. The optimizer's part of the file holds
those layers unmerged, so `save` and `load_model` are all that it takes.
"""

import tempfile
from pathlib import Path

import keras
import numpy as np

import keras_opt as ko
from examples import minilm

BATCH, RANK = 32, 8


def with_adapters(model: keras.Model, body: list[keras.Model]) -> keras.Model:
    for layer in (layer for part in body for layer in part.layers):
        if layer.name.endswith(("query", "value")):
            layer.enable_lora(RANK)
        else:
            layer.trainable = False
    return model


def make_model(blocks: int, steps: int) -> keras.Model:
    keras.utils.set_random_seed(0)
    model, body = minilm.make_classifier(blocks)
    with_adapters(model, body)
    groups = [ko.no_decay(), *ko.layerwise_decay(body[1:], 0.8)]
    rate = keras.optimizers.schedules.CosineDecay(5e-3, steps)
    optimizer = ko.FusedAdam(rate, weight_decay=0.01, state_dtype="int8", groups=groups)
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def run(folder: Path, blocks: int = 6, films: int = 960) -> dict[str, float]:
    """Returns the held-out accuracy, and the resumed run's largest distance from the unbroken."""
    (x, y), (x_test, y_test) = minilm.load_titles()
    x, y, steps = x[:films], y[:films], 2 * films // BATCH

    unbroken = make_model(blocks, steps)
    unbroken.fit(x, y, BATCH, shuffle=False, verbose=2)
    unbroken.save(folder / "stopped.keras")
    unbroken.fit(x, y, BATCH, shuffle=False, verbose=2)

    resumed = keras.saving.load_model(folder / "stopped.keras")
    resumed.fit(x, y, BATCH, shuffle=False, verbose=2)

    pairs = zip(resumed.trainable_variables, unbroken.trainable_variables, strict=True)
    return {
        "accuracy": float((resumed.predict_on_batch(x_test).argmax(axis=1) == y_test).mean()),
        "distance": max(float(np.abs(a.numpy() - b.numpy()).max()) for a, b in pairs),
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(run(Path(scratch)))
