"""Fine-tune a pretrained transformer with layer-wise rates and 8-bit state.

python -m examples.fine_tuning
"""

import keras

import keras_opt as ko
from examples import minilm

BATCH = 32


def run(blocks: int = 6, epochs: int = 3) -> dict[str, float]:
    """Returns the held-out accuracy, and the bytes of state for each parameter."""
    keras.utils.set_random_seed(0)
    (x, y), (x_test, y_test) = minilm.load_titles()
    model, body = minilm.make_classifier(blocks)

    steps = epochs * len(x) // BATCH
    rate = keras.optimizers.schedules.CosineDecay(
        0.0, steps - 5, warmup_target=2e-4, warmup_steps=5
    )
    groups = [
        ko.no_decay(),
        ko.Group("head", learning_rate_scale=20.0, state_dtype="float32"),
        *ko.layerwise_decay(body, 0.8),
    ]
    optimizer = ko.FusedAdam(
        rate, weight_decay=0.01, state_dtype="int8", groups=groups, skip_nonfinite=True
    )
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(x, y, BATCH, epochs, verbose=2, callbacks=[ko.callbacks.Monitor()])
    optimizer.summary()

    state = sum(variable.numpy().nbytes for variable in optimizer.variables)
    return {
        "accuracy": float((model.predict_on_batch(x_test).argmax(axis=1) == y_test).mean()),
        "bytes a parameter": state / model.count_params(),
    }


if __name__ == "__main__":
    print(run())
