"""The peak memory of whole `fit` steps in bytes a parameter, or a step's time. Needs Linux.

    KERAS_BACKEND=torch python -m benchmarks.whole_step {released_time,stock,adamw,...}

The model is a transformer with 101M parameters, on one sequence of 32 tokens, so that activations
hardly count. A peak is the highest resident memory, less what the process held before the model.
"""

import argparse
import ctypes
import json

import keras
import numpy as np
from keras import layers

import keras_opt as ko
from benchmarks.figures import PEAKS
from benchmarks.fit_steps import fit_sampler
from benchmarks.memory import peak_added_by, resident_bytes
from benchmarks.timing import interleave

M_MMAP_THRESHOLD = -3
LENGTH, VOCABULARY, STEPS = 32, 256, 2
TOKENS = np.random.default_rng(0).integers(VOCABULARY, size=(8, LENGTH + 1)).astype("int32")


def transformer(optimizer: keras.Optimizer, width: int, depth: int) -> keras.Model:
    tokens = keras.Input((LENGTH,), dtype="int32")
    x = layers.Embedding(VOCABULARY, width)(tokens)
    for _ in range(depth):
        y = layers.LayerNormalization()(x)
        x = x + layers.MultiHeadAttention(4, width // 4)(y, y, use_causal_mask=True)
        x = x + layers.Dense(width)(layers.Dense(4 * width, "gelu")(layers.LayerNormalization()(x)))
    model = keras.Model(tokens, layers.Dense(VOCABULARY)(layers.LayerNormalization()(x)))
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def measure_peak(name: str) -> dict[str, float]:
    *_, rule, dtype, options = PEAKS[name]
    make = keras.optimizers.AdamW if rule == "stock" else getattr(ko, rule)
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_THRESHOLD, 1 << 17)  # so that a freed tensor goes back to the system
    keras.config.set_dtype_policy(dtype)

    def fit(model: keras.Model) -> keras.Model:
        model.fit(TOKENS[:STEPS, :-1], TOKENS[:STEPS, 1:], batch_size=1, verbose=0)
        libc.malloc_trim(0)
        return model

    fit(transformer(make(weight_decay=0.01, **options), 16, 1))  # loads the libraries
    before = resident_bytes("VmRSS")
    model = fit(transformer(make(weight_decay=0.01, **options), 1024, 8))
    held = resident_bytes("VmRSS") - before
    return {"peak": (held + peak_added_by(lambda: fit(model))) / model.count_params()}


def measure_released_time() -> dict[str, float]:
    samplers = {
        name: fit_sampler(
            transformer(ko.FusedAdam(release_gradients=releases), 1024, 8),
            TOKENS[:, :-1],
            TOKENS[:, 1:],
            1,
        )
        for name, releases in (("released", True), ("plain", False))
    }
    return interleave(samplers, rounds=3, allowance=12.0)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("subject", choices=["released_time", *PEAKS])
    subject = parser.parse_args().subject
    print(json.dumps(measure_peak(subject) if subject in PEAKS else measure_released_time()))


if __name__ == "__main__":
    main()
