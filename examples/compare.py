"""Train each example with stock Keras and with keras_opt on one backend; print the results as JSON.

`demo.py` runs this once per backend, because a process can load only one.
"""

import json
import resource
import sys
import time
from types import ModuleType

import diamonds
import keras
import numpy as np
import recommender
from tqdm import tqdm

import keras_opt as ko


class Progress(keras.callbacks.Callback):
    """Draws a progress bar and notes when each step ends."""

    def __init__(self, label: str) -> None:
        super().__init__()
        self.label = label
        self.step_ends: list[float] = []
        self.losses: list[float] = []

    def on_epoch_begin(self, epoch: int, logs: dict | None = None) -> None:
        self.total = 0.0

    def on_train_begin(self, logs: dict | None = None) -> None:
        steps = self.params["epochs"] * self.params["steps"]
        self.bar = tqdm(total=steps, desc=self.label, unit="step", mininterval=0.5)

    def on_train_batch_end(self, batch: int, logs: dict) -> None:
        # Reading the loss waits for a backend that runs ahead of Python.
        loss = float(logs["loss"])
        self.step_ends.append(time.perf_counter())
        self.losses.append(loss * (batch + 1) - self.total)  # Keras logs the epoch's running mean
        self.total += self.losses[-1]
        self.bar.set_postfix_str(f"loss {loss:.3f}", refresh=False)
        self.bar.update()

    def on_train_end(self, logs: dict | None = None) -> None:
        self.bar.close()

    def median_step_ms(self) -> float:
        return 1e3 * float(np.median(np.diff(self.step_ends)))


def path_taken(rules: tuple[str, ...]) -> str:
    """What the kernel report says of these rules: "fused", "keras.ops", or both."""
    lines = (line.strip().partition(": ") for line in ko.kernel_report().splitlines())
    paths = {rule: verdict.partition(" (")[0] for rule, _, verdict in lines}
    return " + ".join(sorted({paths[rule] for rule in rules}))


def peak_megabytes() -> float:
    """The most memory that this process has held so far."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def measure(example: ModuleType, stock: bool) -> dict[str, object]:
    backend, side = keras.backend.backend(), example.NAMES[stock]
    progress = Progress(f"{backend:<10} {example.__name__:<11} {side:<15}")
    score = example.train(stock, [progress])
    return {
        "example": example.__name__,
        "backend": backend,
        "optimizer": side,
        "held_out": f"{example.METRIC} {score:.3f}",
        "step_ms": progress.median_step_ms(),
        "peak_mb": peak_megabytes(),
        "losses": progress.losses,
        "path": "stock" if stock else path_taken(example.RULES),
    }


if __name__ == "__main__":
    # From the least memory to the most, since a process's peak can only rise.
    runs = (diamonds, True), (diamonds, False), (recommender, False), (recommender, True)
    print(json.dumps([measure(*run) for run in runs]))
