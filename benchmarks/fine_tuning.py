"""The held-out loss of `presets.fine_tuning` and of a tuned AdamW on a pretrained model, as JSON.

    KERAS_BACKEND=torch python -m benchmarks.fine_tuning {minilm_lora,distilgpt2}

The baseline is the race's. Its rate doubles or halves until both neighbours are worse. Losses are
kept in the race's log.
"""

import functools
import statistics
from collections.abc import Callable
from typing import Any

import keras

import keras_opt as ko
from benchmarks import command
from benchmarks.race import LOG, best_rate, kept, optimizer_for
from benchmarks.workloads import CROSSENTROPY

Task = tuple[Any, Any]


def compare(
    name: str,
    make: Callable[[int], keras.Model],
    training: Task,
    held_out: Task,
    batch: int,
    first_rate: float,
    seeds: int,
    epochs: int = 1,
) -> dict[str, float]:
    steps = epochs * len(training[1]) // batch

    def run(rate: float | None, seed: int) -> float:
        model = make(seed)
        model.compile(
            optimizer_for((rate, 0.9), model, steps)
            if rate
            else ko.presets.fine_tuning(model, steps),
            CROSSENTROPY,
        )
        model.fit(*training, batch, epochs, shuffle=False, verbose=0)
        return model.evaluate(*held_out, batch, verbose=0)

    def loss(rate: float | None) -> float:
        return statistics.mean(
            kept(LOG, [name, steps, seed, rate or "preset"], functools.partial(run, rate, seed))
            for seed in range(seeds)
        )

    rate = best_rate(loss, first_rate)
    return {"preset": loss(None), "tuned": loss(rate), "rate": rate}


def minilm_lora() -> dict[str, float]:
    """Adapters of rank 8 and a new head tell a film's genre from its title, in 60 steps."""
    from examples import lora, minilm

    def make(seed: int) -> keras.Model:
        keras.utils.set_random_seed(seed)
        return lora.with_adapters(*minilm.make_classifier())

    return compare("minilm_lora", make, *minilm.load_titles(), lora.BATCH, 4e-3, seeds=3, epochs=2)


def distilgpt2() -> dict[str, float]:
    """All weights learn Python's language reference, in 100 steps."""
    from benchmarks import pretrained  # it imports keras-hub

    runs, batch = pretrained.passages(), pretrained.BATCH
    held_out, training = (
        runs[: pretrained.HELD_OUT],
        runs[pretrained.HELD_OUT :][: pretrained.STEPS * batch],
    )
    tasks = map(pretrained.next_token_task, (training, held_out))
    return compare(
        "distilgpt2",
        lambda _: pretrained.language_model(),
        next(tasks),
        next(tasks),
        batch,
        2e-4,
        1,
    )


if __name__ == "__main__":
    command.run(__doc__, minilm_lora=minilm_lora, distilgpt2=distilgpt2)
