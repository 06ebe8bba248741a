"""Time the steps of `model.fit` one by one."""

import time
from typing import Any

import keras
import numpy as np

from benchmarks.timing import Sampler

# The first steps of each run pay for setting up, and for cold caches.
UNTIMED_STEPS = 3


def durations(step_ends: list[float]) -> list[float]:
    return np.diff(step_ends)[UNTIMED_STEPS - 1 :].tolist()


class StepEnds(keras.callbacks.Callback):
    def __init__(self) -> None:
        super().__init__()
        self.times: list[float] = []

    def on_train_batch_end(self, batch: int, logs: dict) -> None:
        # Reading the loss waits for a backend that runs ahead of Python.
        float(logs["loss"])
        self.times.append(time.perf_counter())


def fit_sampler(model: keras.Model, x: Any, y: np.ndarray, batch_size: int) -> Sampler:
    def fit(samples: int) -> list[float]:
        ends = StepEnds()
        data = keras.tree.map_structure(lambda array: array[:samples], (x, y))
        model.fit(*data, batch_size, shuffle=False, verbose=0, callbacks=[ends])
        return ends.times

    fit(batch_size)  # Compiles, which must not use up the contender's allowance.
    return lambda: durations(fit(len(y)))
